"""Soft gates, through which a loss on attention's output reaches the priorities."""

from typing import NamedTuple

from torch import Tensor


class Gates(NamedTuple):
    """Adds `logsigmoid(priorities[t] - cutoffs[q])` to the logits where `t <= q - window`.

    Attributes:
        priorities: fp32 `[b, H, N]`, already divided by the temperature; 1e9 leaves a token ungated.
        cutoffs: fp32 `[b, H, T]`, likewise; -1e9 leaves a query ungated.
    """

    priorities: Tensor
    cutoffs: Tensor
    window: int
