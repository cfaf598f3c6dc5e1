"""TOVA (arXiv 2401.06104): the latest query's attention, averaged over the layer's heads."""

from torch import Tensor

from kvpop.policy import CachedTokens, RoundPolicy


class Tova(RoundPolicy):
    queries = 1

    def rate(self, held: CachedTokens) -> Tensor:
        # All heads get the same scores, so they always hold the same tokens in the same order.
        return held.attention().mean((1, 2, 3))[:, None].expand_as(held.positions)
