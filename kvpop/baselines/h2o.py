"""H2O (arXiv 2306.14048): half of the budget for the newest tokens, and half for the most attended so far."""

from typing import Any

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.policy import CachedTokens, RoundPolicy

_ABOVE_ANY_SUM = 2.0**40


class H2O(RoundPolicy):
    """`recent` is the newest tokens' share of the budget. At 0 only the window is safe."""

    sums_attention = True

    def __init__(self, interval: int | None = None, recent: float = 0.5) -> None:
        super().__init__(interval)
        if not 0 <= recent <= 1:
            raise KvpopError(f"h2o's recent is a share of the budget, from 0 to 1; got {recent}.")
        self.recent = recent

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"recent": self.recent or None}

    def rate(self, held: CachedTokens) -> Tensor:
        newest = held.positions > held.now - int(self.recent * held.rule.slots)
        # Finite: where a protected prompt leaves too little room, the oldest of them go.
        return torch.where(newest, _ABOVE_ANY_SUM + held.positions.double(), held.received.double())
