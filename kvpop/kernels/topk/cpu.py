"""The running top-k on CPU: a Fenwick tree counts the held tokens by rank."""

import numpy as np
import torch
from torch import Tensor

from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.topk.ranking import TopK, each_head, rank_tokens
from kvpop.kernels.topk.unevicted import ends_without_eviction


def running_topk(
    priorities: Tensor, slots: int | tuple[int, ...], window: int, expiry: Tensor | None = None
) -> TopK:
    """The CPU path of `kvpop.kernels.running_topk`."""
    order, ranks = rank_tokens(priorities)
    ends = ends_without_eviction(priorities, expiry)
    cutoffs = torch.full_like(ends, -1)
    arrays = [tensor.numpy() for tensor in (order, ranks, ends.flatten(0, 1), cutoffs.flatten(0, 1))]
    row_slots = each_head(slots, priorities) * len(priorities)
    for row_order, row_ranks, row_ends, row_cutoffs, own in zip(*arrays, row_slots, strict=True):
        _walk(row_order, row_ranks, row_ends, row_cutoffs, own - window, window)
    return TopK(ends, cutoffs)


@compiled
def _walk(
    order: np.ndarray, ranks: np.ndarray, ends: np.ndarray, cutoffs: np.ndarray, capacity: int, window: int
) -> None:
    """Fill one head's `ends` and `cutoffs` `[N]`."""
    length = len(order)
    size = 1
    while size < length:
        size *= 2
    tree = np.zeros(size + 1, np.int32)
    held = oldest = worst = 0
    for now in range(window, length):
        while ends[oldest] < now:
            oldest += 1
        # Expiry increases along the tokens, so only the oldest one alive can be due.
        if ends[oldest] == now:
            _add(tree, ranks[oldest], -1)
            held -= 1
        newcomer = now - window
        if held < capacity:
            _add(tree, ranks[newcomer], 1)
            held += 1
            if held < capacity:
                continue
            worst = _select(tree, capacity)
        elif ranks[newcomer] > worst:
            ends[newcomer] = now
        else:
            ends[order[worst]] = now
            _add(tree, worst, -1)
            _add(tree, ranks[newcomer], 1)
            worst = _select(tree, capacity)
        cutoffs[now] = order[worst]


@compiled
def _add(tree: np.ndarray, rank: int, change: int) -> None:
    node = rank + 1
    while node < len(tree):
        tree[node] += change
        node += node & -node


@compiled
def _select(tree: np.ndarray, count: int) -> int:
    """The rank of the `count`-th best held token."""
    rank = 0
    step = len(tree) // 2
    while step:
        below = tree[rank + step]
        if below < count:
            rank += step
            count -= below
        step //= 2
    return rank
