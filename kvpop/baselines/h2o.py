"""H2O (arXiv 2306.14048): the attention that a token has received so far."""

from torch import Tensor

from kvpop.policy import Held, RoundPolicy


class H2O(RoundPolicy):
    sums_attention = True

    def rate(self, held: Held) -> Tensor:
        return held.received
