"""SnapKV (arXiv 2404.14469): mean attention from the last 64 queries, pooled over neighbours."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from kvpop.policy import CachedTokens, RoundPolicy

_NEIGHBOURS = 5


class SnapKV(RoundPolicy):
    """With `candidates`, scores are worked out as if the window were not there, as in Random Attention's protocol."""

    queries = 64

    def __init__(self, interval: int | None = None, candidates: bool = False) -> None:
        super().__init__(interval)
        self.candidates = candidates

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"candidates": self.candidates or None}

    def rate(self, held: CachedTokens) -> Tensor:
        scores = self.rate_among(held.before_window() if self.candidates else held)
        return functional.pad(scores, (0, held.positions.shape[-1] - scores.shape[-1]))

    def rate_among(self, held: CachedTokens) -> Tensor:
        attention = held.attention().mean(2).sum(2) / held.now.clamp(max=self.queries)
        return functional.avg_pool1d(attention, _NEIGHBOURS, stride=1, padding=_NEIGHBOURS // 2)
