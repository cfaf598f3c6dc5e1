"""Policies that score everything they hold, each time the cache is full."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.kernels import EMPTY, Attention
from kvpop.policy.budget import Budget
from kvpop.policy.evictor import Eviction, Evictor, PolicyState
from kvpop.policy.rule import LayerRule
from kvpop.policy.shape import ModelShape


@dataclass
class CachedTokens:
    """One layer's tokens, oldest first, as the token at position `now` is about to arrive.

    `protected` and `now` are `[b, 1, 1]`; `keys` and `values` `[b, H, n, D]`; `positions` and `received` (attention
    so far) `[b, H, n]`. The `queries` `[b, Hq, m, D]` stand at `query_positions` `[b, m]`, -1 for none.
    """

    rule: LayerRule
    layer_attention: Attention
    protected: Tensor
    now: Tensor
    keys: Tensor
    values: Tensor
    received: Tensor
    positions: Tensor
    queries: Tensor
    query_positions: Tensor
    last_position: int
    """No query stands later, and nor does `now`. Unlike those, the host knows it."""

    def attention(self) -> Tensor:
        """Return each query's attention over the tokens that it can see: fp32 `[b, H, group, m, n]`."""
        heads = self.keys.shape[1]
        group = self.queries.shape[1] // heads
        queries = self.queries.reshape(len(self.keys), heads, -1, self.keys.shape[3])
        query_positions = self.query_positions.repeat(1, group)[:, None]
        attention = self.layer_attention.up_to(self.last_position)
        products = attention.products(queries, query_positions, self.keys, self.positions)
        positions = self.positions.repeat_interleave(group, dim=1)[:, :, None]
        age = self.query_positions[:, None, :, None] - positions
        visible = (positions != EMPTY) & (age >= 0)
        if self.rule.sliding_window is not None:
            visible &= age < self.rule.sliding_window
        return attention.weights(products.view(visible.shape), visible).unflatten(1, (heads, -1))

    def before_window(self) -> "CachedTokens":
        """Leave out the newest tokens, which cannot be evicted yet."""
        count = self.positions.shape[-1] - self.rule.window + 1
        fields = {
            name: getattr(self, name)[:, :, :count] for name in ("keys", "values", "received", "positions")
        }
        return replace(self, **fields)

    def unwrapped_keys(self) -> Tensor:
        """Return the keys as far behind a query that is rotated by all of `now` as attention finds them."""
        rope = self.layer_attention.up_to(self.last_position).rope
        if rope is None:
            return self.keys
        shifts = rope.shifts(self.now, rope.kinds(self.now, self.positions))
        return rope.rotated(self.keys, self.now - self.now % rope.period - shifts)

    def bounded(self, scores: Tensor) -> Tensor:
        """Return `scores` `[b, H, n]` with +inf on the tokens that must stay and -inf on those out of sight."""
        safe = (self.positions > self.now - self.rule.window) | (self.positions < self.protected)
        scores = scores.double().nan_to_num().masked_fill(safe, torch.inf)
        if self.rule.sliding_window is None:
            return scores
        return scores.masked_fill(self.positions <= self.now - self.rule.sliding_window, -torch.inf)


class RoundPolicy(Evictor):
    """Frees `interval` slots a round: by default an eighth of the budget, up to 64."""

    eviction = Eviction.ROUNDS
    queries = 0
    """How many recent queries `rate` needs. They are stored, and count in the cache's bytes."""
    sums_attention = False
    """Whether `rate` needs `CachedTokens.received`."""

    def __init__(self, interval: int | None = None) -> None:
        if interval is not None and interval < 1:
            raise KvpopError(f"interval must be 1 or more; got {interval}.")
        self.interval = interval

    def rate(self, held: CachedTokens) -> Tensor:
        """Scores `[b, H, n]`, of which the lowest go."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"interval": self.freed}

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        self.shape = shape
        self.seed = seed
        self.device = device
        self.freed = self.interval or max(1, min(64, budget.slots // 8))

    def new_state(self, batch: int) -> PolicyState:
        shape = self.shape
        size = (shape.layers, batch, shape.query_heads, self.queries, shape.head_dim)
        return {"queries": torch.zeros(size, device=self.device)} if self.queries else {}
