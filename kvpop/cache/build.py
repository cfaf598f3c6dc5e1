"""From a budget and a policy to a page, and to the engine that works in it. Both runtimes come through here."""

from collections.abc import Sequence

import torch

from kvpop.cache.engine import Engine, Observer
from kvpop.cache.growing import GrowingEngine
from kvpop.cache.pool import Pool
from kvpop.cache.rounds import RoundsEngine
from kvpop.kernels import FULL_PRECISION, Attention, LayerSlots, PageSpec, Quantizer
from kvpop.policy import Budget, Eviction, Evictor, LayerRule, ModelShape

_ENGINES = {Eviction.RANKED: Engine, Eviction.ROUNDS: RoundsEngine, Eviction.GATED: GrowingEngine}
_ALL_HEADS = slice(None)


def page_spec(
    policy: Evictor,
    budget: Budget,
    rules: Sequence[LayerRule],
    shape: ModelShape,
    dtype: torch.dtype,
    heads: slice | Sequence[slice] = _ALL_HEADS,
) -> PageSpec:
    """Lay out a page for the layers of `rules`. The `policy` must be bound.

    Args:
        heads: Which KV heads it holds: the same of every layer, or a slice for each of `rules`.
    """
    slices = [heads] * len(rules) if isinstance(heads, slice) else heads
    layers = [_layer_slots(budget, rule, shape, dtype, own) for rule, own in zip(rules, slices, strict=True)]
    # A policy's tensors are [layers, batch, ...].
    policy_state = {name: tensor[0, 0] for name, tensor in policy.new_state(1).items()}
    return PageSpec(layers, policy_state | _ENGINES[policy.eviction].own_state())


def slot_bytes(budget: Budget, shape: ModelShape, dtype: torch.dtype) -> int:
    """Return the bytes that one more slot in every head of every layer takes."""
    layers = (_layer_slots(budget, rule, shape, dtype, _ALL_HEADS) for rule in budget.rules(shape))
    return sum(len(layer.sizes) * layer.slot_bytes for layer in layers)


def build_engine(
    pool: Pool,
    policy: Evictor,
    rules: Sequence[LayerRule],
    attention: Sequence[Attention],
    observer: Observer | None = None,
) -> Engine:
    """Build the engine that evicts as `policy` needs, for a `pool` that `page_spec` laid out from the same `rules`.

    Args:
        attention: That of each of the model's layers, from layer 0.
    """
    own_attention = [attention[rule.layer] for rule in rules]
    return _ENGINES[policy.eviction](pool, policy, rules, own_attention, observer)


def _layer_slots(
    budget: Budget, rule: LayerRule, shape: ModelShape, dtype: torch.dtype, heads: slice
) -> LayerSlots:
    # A sliding layer loses sight of its sinks, so it keeps none in full precision.
    sinks = 0 if rule.sliding_window else budget.sinks
    kv_heads, head_dim = shape.heads[rule.layer]
    return LayerSlots(
        sizes=rule.sizes(kv_heads)[heads],
        window=min(rule.window, rule.capacity),
        head_dim=head_dim,
        dtype=dtype,
        quantizer=None if budget.bits == FULL_PRECISION else Quantizer(budget.bits, sinks),
    )
