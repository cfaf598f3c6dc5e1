"""Policies that score everything they hold, each time the cache is full."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.policy.base import Eviction, Policy, PolicyState
from kvpop.policy.budget import Budget
from kvpop.policy.lifetimes import LayerRule
from kvpop.policy.shape import ModelShape


@dataclass
class Held:
    """One layer's tokens, oldest first, as the token at position `now` is about to arrive.

    `keys` and `values` are `[b, H, n, D]`; `positions` and `received` (attention so far) `[b, H, n]`;
    `queries` `[b, Hq, m, D]` are those of the `m` positions before `now`.
    """

    rule: LayerRule
    protected: int
    now: int
    keys: Tensor
    values: Tensor
    positions: Tensor
    received: Tensor
    queries: Tensor
    scale: float

    def attention(self) -> Tensor:
        """Each query's attention over the held tokens that it can see: fp32 `[b, H, group, m, n]`."""
        queries = self.queries.unflatten(1, (self.keys.shape[1], -1)).float()
        logits = queries @ self.keys[:, :, None].float().mT * self.scale
        asked_at = torch.arange(self.now - queries.shape[3], self.now, device=logits.device)
        age = asked_at[:, None] - self.positions[:, :, None, None]
        hidden = age < 0 if self.rule.horizon is None else (age < 0) | (age >= self.rule.horizon)
        return logits.masked_fill_(hidden, -torch.inf).softmax(-1).nan_to_num_(0)

    def bounded(self, scores: Tensor) -> Tensor:
        """`scores` `[b, H, n]`, with +inf on the tokens that must stay and -inf on those out of sight."""
        safe = (self.positions > self.now - self.rule.window) | (self.positions < self.protected)
        scores = scores.double().nan_to_num().masked_fill(safe, torch.inf)
        if self.rule.horizon is None:
            return scores
        return scores.masked_fill(self.positions <= self.now - self.rule.horizon, -torch.inf)


class RoundPolicy(Policy):
    """Frees `interval` slots a round: by default an eighth of the budget, up to 64."""

    eviction: Eviction = "rounds"
    queries = 0
    """How many recent queries `rate` needs. They are stored, and count in the cache's bytes."""
    sums_attention = False
    """Whether `rate` needs `Held.received`."""

    def __init__(self, interval: int | None = None) -> None:
        if interval is not None and interval < 1:
            raise KvpopError(f"interval must be 1 or more; got {interval}.")
        self.interval = interval

    def rate(self, held: Held) -> Tensor:
        """Scores `[b, H, n]`, of which the lowest go."""
        raise NotImplementedError

    @property
    def identity(self) -> str:
        return f"{type(self).__name__}(interval={self.freed})"

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        self.shape, self.seed, self.device = shape, seed, device
        self.freed = self.interval or max(1, min(64, budget.slots // 8))

    def new_state(self, batch: int) -> PolicyState:
        shape = self.shape
        size = (shape.layers, batch, shape.query_heads, self.queries, shape.head_dim)
        return {"queries": torch.zeros(size, device=self.device)} if self.queries else {}
