"""The control of the planted-fact probe: a fact is pinned in some heads, and evicted first from the rest."""

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.policy import Budget, ModelShape, Policy, Tokens

_PINNED = 1e12


class Planted(Policy):
    """Pins in `heads` KV heads of every layer, chosen by the seed. Other tokens go oldest first."""

    reads_fact = True
    fact: tuple[int, int] | None = None

    def __init__(self, heads: int = 1) -> None:
        self.heads = heads

    @property
    def identity(self) -> str:
        return f"Planted(heads={self.heads}, seed={self._seed})"

    def inform(self, targets: list[Tensor] | None, fact: tuple[int, int] | None) -> None:
        self.fact = fact

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        if self.fact is None:
            raise KvpopError(
                "planted must be told where the fact is, so it runs only in `kvpop eval` on a probe."
            )
        if not 0 <= self.heads <= shape.kv_heads:
            raise KvpopError(
                f"planted takes heads from 0 to this model's {shape.kv_heads}; got {self.heads}."
            )
        self._seed = seed
        self._chosen = (torch.arange(shape.kv_heads) + seed) % shape.kv_heads < self.heads

    def score(self, tokens: Tokens) -> Tensor:
        assert self.fact is not None
        positions = tokens.positions
        in_fact = (positions >= self.fact[0]) & (positions < self.fact[1])
        pinned = torch.where(self._chosen.to(positions.device), _PINNED, -_PINNED)[:, None]
        return torch.where(in_fact, pinned.double(), positions.double())
