"""SnapKV (arXiv 2404.14469): mean attention from the last 64 queries, pooled over neighbours."""

from torch import Tensor
from torch.nn import functional

from kvpop.policy import Held, RoundPolicy

_NEIGHBOURS = 5


class SnapKV(RoundPolicy):
    queries = 64

    def rate(self, held: Held) -> Tensor:
        attention = held.attention().mean(2).sum(2) / held.now.clamp(max=self.queries)
        return functional.avg_pool1d(attention, _NEIGHBOURS, stride=1, padding=_NEIGHBOURS // 2)
