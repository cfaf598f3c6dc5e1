"""Measuring a model's queries before RoPE, for the `triattention` baseline."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from kvpop.baselines.triattention import QueryStatistics, bands
from kvpop.hf.identity import describe
from kvpop.hf.layers import layer_frequencies
from kvpop.hf.overflow import check_finite
from kvpop.hf.routing import routed, routing_arguments
from kvpop.hf.spec import model_spec
from kvpop.kernels import Attention
from kvpop.policy import LayerRule


@torch.no_grad()
def measure_queries(model: PreTrainedModel, documents: Iterable[Tensor]) -> QueryStatistics:
    """Measure the mean and the mean magnitude of the queries. `documents` are token ids `[S]`, with S of 2 or more."""
    identity = describe(model)
    decoder = model.get_decoder()
    sliding_windows = identity.shape.sliding_windows
    frequencies = [each.cpu() for each in layer_frequencies(decoder, model_spec(model.config))]
    sums: list[Any] = [0] * len(sliding_windows)
    magnitudes: list[Any] = [0] * len(sliding_windows)

    def attend(
        layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor | None, attention: Attention
    ) -> Tensor:
        rule = LayerRule(layer, keys.shape[2], 1, sliding_windows[layer])
        output = rule.attend_densely(query, keys, values, attention)[0]
        if hidden is None:
            return output
        angles = torch.arange(keys.shape[2])[:, None] * frequencies[layer]
        # Only the angle is undone: some RoPE variants also scale, and that belongs to the query.
        inverse_rotation = torch.polar(torch.ones_like(angles), -angles)
        unrotated = bands(query[0].cpu(), angles.shape[-1]) * inverse_rotation
        sums[layer] += unrotated.sum(1)
        magnitudes[layer] += unrotated.abs().sum(1)
        return output

    count = 0
    with routed(model):
        for tokens in documents:
            positions = torch.arange(len(tokens), device=model.device)[None]
            decoder(tokens[None].to(model.device), use_cache=False, **routing_arguments(attend, positions))
            count += len(tokens)
    mean = _stacked(sums) / count
    magnitude = _stacked(magnitudes) / count
    check_finite(magnitude, model.dtype)
    origin = {
        "model": identity.name,
        "fingerprint": identity.fingerprint,
        "identity": identity.model_dump_json(),
    }
    return QueryStatistics(mean, magnitude, _stacked(frequencies), origin)


def _stacked(layers: list[Tensor]) -> Tensor:
    """Stack each layer's `[..., bands]`, with zeros for the bands that it has fewer than others."""
    most = max(each.shape[-1] for each in layers)
    return torch.stack([functional.pad(each, (0, most - each.shape[-1])) for each in layers])
