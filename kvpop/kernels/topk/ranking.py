"""The running top-k's result, and the one sort that its fast paths share."""

from typing import NamedTuple

import torch
from torch import Tensor


class TopK(NamedTuple):
    """Both fields are int32 `[b, H, N]`.

    Attributes:
        ends: the first query that no longer sees each token, at most N.
        cutoffs: the index of the worst held token after each query's step; -1 while fewer than k are held.
    """

    ends: Tensor
    cutoffs: Tensor


def each_head(slots: int | tuple[int, ...], priorities: Tensor) -> tuple[int, ...]:
    """Return the slots of each head of `priorities` `[b, H, N]`."""
    return slots if isinstance(slots, tuple) else (slots,) * priorities.shape[1]


def rank_tokens(priorities: Tensor) -> tuple[Tensor, Tensor]:
    """The token at each rank and the rank of each token, int32 `[b * H, N]`. Rank 0 is the best."""
    length = priorities.shape[-1]
    # Adding zero turns -0.0 into 0.0, which a radix sort could tell apart.
    rows = priorities.detach().flatten(0, 1) + 0.0
    # Stable and ascending, then flipped: of two equals the newer comes first.
    order = rows.argsort(dim=-1, stable=True).flip(-1).contiguous()
    counting = torch.arange(length, dtype=torch.int32, device=order.device).expand_as(order)
    ranks = torch.empty_like(order, dtype=torch.int32).scatter_(-1, order, counting)
    return order.int(), ranks
