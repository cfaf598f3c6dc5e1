"""Policies that know what no real one could, to show an evaluation's ceiling. Only `kvpop eval` can tell them that."""

import copy
from typing import Any

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.policy import Budget, Evictor, ModelShape, Tokens

_PINNED = 1e12


class Oracle(Evictor):
    """Scores by the paper's training target itself: the ceiling for a scorer of that target with the same slots."""

    _targets: list[Tensor]

    def knowing(self, targets: list[Tensor]) -> "Oracle":
        """Return a copy for one text. `targets` has `[1, kv_heads, S]` for each layer, from a dense pass."""
        informed = copy.copy(self)
        informed._targets = targets
        return informed

    def score(self, tokens: Tokens) -> Tensor:
        return self._targets[tokens.layer].to(tokens.keys.device).gather(-1, tokens.positions.long())


class Planted(Evictor):
    """Pins a probe's fact in `heads` KV heads of every layer, chosen by the seed, and evicts it first from the rest.

    Other tokens go oldest first.
    """

    _fact: tuple[int, int]

    def __init__(self, heads: int = 1) -> None:
        self.heads = heads

    def knowing(self, fact: tuple[int, int]) -> "Planted":
        """Return a copy for one probe, whose fact has this range of positions."""
        informed = copy.copy(self)
        informed._fact = fact
        return informed

    def describe(self) -> dict[str, Any]:
        return {"name": "Planted", "heads": self.heads, "seed": self._seed}

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        if not 0 <= self.heads <= shape.kv_heads:
            raise KvpopError(
                f"planted takes heads from 0 to this model's {shape.kv_heads}; got {self.heads}."
            )
        self._seed = seed
        self._chosen = [(torch.arange(count) + seed) % count < self.heads for count, _ in shape.heads]

    def score(self, tokens: Tokens) -> Tensor:
        positions = tokens.positions
        start, stop = self._fact
        in_fact = (positions >= start) & (positions < stop)
        pinned = torch.where(self._chosen[tokens.layer].to(positions.device), _PINNED, -_PINNED)[:, None]
        return torch.where(in_fact, pinned.double(), positions.double())


CONTROLS: dict[str, type[Evictor]] = {"oracle": Oracle, "planted": Planted}
