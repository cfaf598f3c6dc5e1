"""Finds the heads whose keys need `Smoothing`, from one short pass through the model.

A bias or a large channel comes from the weights and shows on any tokens. So the pass needs no text, and serves
every policy alike.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from numpy.random import RandomState
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpop.hf.layers import layer_attention, layer_devices, layer_frequencies
from kvpop.hf.routing import routed, routing_arguments
from kvpop.hf.spec import ModelSpec, model_spec
from kvpop.kernels import Attention, Rope, Smoothing
from kvpop.kernels.paged.arguments import NO_PERIOD

PROBE_TOKENS = 64
# The first tokens are attention sinks, with keys like no others.
_SKIPPED = 4
# Low ids are common pieces of words in most tokenizers, and high ones may never have been trained.
_HIGHEST_ID = 8192
# Of a head's median. It bounds the factor of a channel that hardly varies.
_FLOOR = 0.01
# Smoothing costs time, so a head gets it only if it cuts the error by more than it would in an ordinary head. In
# SmolLM2-135M and granite-4.0-350m, centres and factors divide the error by up to 45, and factors alone by up to 1.5.
_GAIN_FOR_BIAS = 64
_GAIN_FOR_CHANNELS = 2


def needs_smoothing(model: PreTrainedModel) -> bool:
    """Say whether any head of a model that is not attached has its keys smoothed."""
    decoder = model.get_decoder()
    devices = layer_devices(model)
    spec = model_spec(model.config)
    attention = layer_attention(decoder, spec, devices)
    with routed(model):
        return any(find_smoothing(decoder.forward, decoder, spec, attention, devices[0]))


class SmoothingFit:
    """Attends in the pass's place, and leaves each layer's smoothing in `found`, or None if it needs none."""

    def __init__(self, attention: Sequence[Attention], frequencies: Sequence[Tensor]) -> None:
        self.found: list[Smoothing | None] = [None] * len(attention)
        self._attention = attention
        self._frequencies = frequencies
        self._queries: list[list[Tensor]] = [[] for _ in attention]

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
        """The vectors and the result are `[1, heads, T, D]`. A borrower gives its lender's number, keys and values."""
        # A lender's keys are fitted again with each borrower, to all the queries that meet them.
        self._queries[layer].append(query[0].unflatten(0, (keys.shape[1], -1)))
        queries = torch.cat(self._queries[layer], 1).flatten(0, 1)
        self.found[layer] = fit_smoothing(queries, keys[0], self._frequencies[layer])
        return _causal_attention(query, keys, values, self._attention[layer])


def probe_tokens(spec: ModelSpec, vocab_size: int) -> Tensor:
    """Return the tokens of the pass, `[T]`."""
    # NumPy's legacy generator is frozen for good, and leaves the caller's random numbers alone.
    ids = RandomState(0).randint(min(vocab_size, _HIGHEST_ID), size=min(PROBE_TOKENS, spec.trained_length))
    return torch.tensor(ids, device="cpu")


@contextmanager
def muted(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Make recurrent `blocks` add nothing. A server has no state for them yet, and must find what `attach` finds."""

    def mute(_: nn.Module, __: Any, output: Any) -> Any:
        # vLLM's projections also return their bias.
        return (
            (torch.zeros_like(output[0]), *output[1:])
            if isinstance(output, tuple)
            else torch.zeros_like(output)
        )

    with ExitStack() as undo:
        for block in blocks:
            undo.enter_context(block.register_forward_hook(mute))
        yield


@torch.no_grad()
def find_smoothing(
    decode: Callable[..., Any],
    decoder: PreTrainedModel,
    spec: ModelSpec,
    attention: Sequence[Attention],
    device: torch.device,
) -> list[Smoothing | None]:
    """Return each layer's smoothing, or None if it needs none. `decode` runs the `decoder`, which must be routed."""
    fit = SmoothingFit(attention, layer_frequencies(decoder, spec))
    tokens = probe_tokens(spec, decoder.config.vocab_size).to(device)
    positions = torch.arange(len(tokens), device=device)
    with muted(module for module in decoder.modules() if hasattr(module, "A_log")):
        decode(input_ids=tokens[None], use_cache=False, **routing_arguments(fit.attend, positions[None]))
    return fit.found


def fit_smoothing(query: Tensor, keys: Tensor, frequencies: Tensor) -> Smoothing | None:
    """Fit it to one layer's `query` `[Hq, T, D]` and `keys` `[H, T, D]`, of the positions from 0 on."""
    device = keys.device
    frequencies = frequencies.cpu()
    pairs = len(frequencies)
    positions = torch.arange(keys.shape[1], device="cpu")
    unrotated = Rope(frequencies, NO_PERIOD).rotated(keys.cpu(), -positions)[:, _SKIPPED:]
    query = query[:, _SKIPPED:].cpu().float().unflatten(0, (len(keys), -1))

    means = unrotated.mean(1)
    key_variance = _same_in_pairs(unrotated.var(1), pairs)
    key_power = _same_in_pairs(unrotated.square().mean(1), pairs)
    query_power = _same_in_pairs(query.square().mean((1, 2)), pairs)
    factors = _best_factors(query_power, key_variance)

    error = _error(query_power, key_power, torch.ones_like(factors))
    large_bias = error > _GAIN_FOR_BIAS * _error(query_power, key_variance, factors)
    large_channels = error > _GAIN_FOR_CHANNELS * _error(
        query_power, key_power, _best_factors(query_power, key_power)
    )
    wanted = (large_bias | large_channels) & factors.log().isfinite().all(-1)
    if not wanted.any():
        return None
    wanted = wanted[:, None]
    table = Smoothing.of(factors.where(wanted, 1), means.where(wanted, 0), frequencies).table
    return Smoothing(table.to(device))


def _error(query_power: Tensor, key_power: Tensor, factors: Tensor) -> Tensor:
    """Return `[H]`: what the variance of a logit's rounding error is proportional to, from mean squares `[H, D]`."""
    return (query_power / factors**2).sum(-1) * (key_power * factors**2).sum(-1)


def _best_factors(query_power: Tensor, key_power: Tensor) -> Tensor:
    """Return those that make `_error` least, with a median of 1."""
    factors = (_floored(query_power) / _floored(key_power)) ** 0.25
    return factors / factors.median(-1, keepdim=True).values


def _same_in_pairs(statistic: Tensor, pairs: int) -> Tensor:
    """Average `[H, D]` over each pair of dimensions that RoPE mixes."""
    first, second, rest = statistic.tensor_split([pairs, 2 * pairs], -1)
    mean = (first + second) / 2
    return torch.cat([mean, mean, rest], -1)


def _floored(statistic: Tensor) -> Tensor:
    return statistic + _FLOOR * statistic.median(-1, keepdim=True).values


def _causal_attention(query: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    """The vectors and the result are `[1, heads, T, D]`."""
    group = query.shape[1] // keys.shape[1]
    products = query.float() @ keys.float().repeat_interleave(group, 1).mT
    visible = torch.ones(products.shape[-2:], dtype=torch.bool, device=query.device).tril()
    weights = attention.weights(products, visible)
    return (weights @ values.float().repeat_interleave(group, 1)).to(query.dtype)
