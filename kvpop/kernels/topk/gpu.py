"""The running top-k in Triton: the CPU path's walk, cut into segments that run side by side."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kvpop.kernels.topk.ranking import TopK, each_head, rank_tokens
from kvpop.kernels.topk.unevicted import ends_without_eviction

_MOST_SEGMENTS = 32
_SHORTEST_SEGMENT = 16


def running_topk(
    priorities: Tensor, slots: int | tuple[int, ...], window: int, expiry: Tensor | None = None
) -> TopK:
    """The CUDA path of `kvpop.kernels.running_topk`."""
    ends = ends_without_eviction(priorities, expiry)
    cutoffs = torch.full_like(ends, -1)
    length = ends.shape[-1]
    head_slots = each_head(slots, priorities)
    if length < min(head_slots):
        return TopK(ends, cutoffs)

    order, ranks = rank_tokens(priorities)
    steps = length - window
    capacities = torch.tensor(head_slots * len(priorities), dtype=torch.int32) - window
    capacities = capacities.to(order.device, non_blocking=True)
    depth = (length - 1).bit_length()
    # With expiry, what is held depends on the whole walk so far, and not on the ranks alone.
    span = max(_SHORTEST_SEGMENT, triton.cdiv(steps, _MOST_SEGMENTS)) if expiry is None else steps
    trees = _starting_trees(order, torch.arange(0, steps, span, device=order.device), capacities, depth)
    with torch.cuda.device_of(ends):
        _walk_kernel[trees.shape[:2]](
            *(order, ranks, trees, ends, cutoffs, capacities),
            *(length, window, span, depth),
            EXPIRES=expiry is not None,
            num_warps=1,
        )
    return TopK(ends, cutoffs)


def _starting_trees(order: Tensor, joined: Tensor, capacities: Tensor, depth: int) -> Tensor:
    """Trees of each row's `capacities` best among the first `joined` tokens: `[rows, segments, 2**depth + 1]`."""
    present = F.pad(order[:, None] < joined[:, None], (1, 2**depth - order.shape[1]))
    prefix = present.cumsum(-1, dtype=torch.int32).clamp_(max=capacities[:, None, None])
    nodes = torch.arange(2**depth + 1, device=order.device)
    return (prefix - prefix[..., nodes - (nodes & -nodes)]).contiguous()


@triton.jit(do_not_specialize=["length", "window", "span", "depth"])
def _walk_kernel(
    order_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    trees_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    capacities_ptr: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    span: tl.tensor,
    depth: tl.tensor,
    EXPIRES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    segment = tl.program_id(1)
    order = order_ptr + row * length
    ranks = ranks_ptr + row * length
    ends = ends_ptr + row * length
    cutoffs = cutoffs_ptr + row * length
    tree = trees_ptr + (row * tl.num_programs(1) + segment) * ((1 << depth) + 1)

    capacity = tl.load(capacities_ptr + row)
    first = segment * span
    held = tl.minimum(first, capacity)
    worst = _select(tree, capacity, depth)
    oldest = first
    for newcomer in range(first, tl.minimum(first + span, length - window)):
        now = newcomer + window
        if EXPIRES:
            # The previous step's store to `ends` must land before this step reads it.
            tl.debug_barrier()
            end = tl.load(ends + oldest)
            while end < now:
                oldest += 1
                end = tl.load(ends + oldest)
            if end == now:
                _add(tree, tl.load(ranks + oldest), -1, depth)
                held -= 1
        rank = tl.load(ranks + newcomer)
        if (held == capacity) & (rank > worst):
            tl.store(ends + newcomer, now)
        else:
            if held == capacity:
                tl.store(ends + tl.load(order + worst), now)
                _add(tree, worst, -1, depth)
            _add(tree, rank, 1, depth)
            held = tl.minimum(held + 1, capacity)
            if held == capacity:
                worst = _select(tree, capacity, depth)
        if held == capacity:
            tl.store(cutoffs + now, tl.load(order + worst))


@triton.jit
def _add(tree: tl.tensor, rank: tl.tensor, CHANGE: tl.constexpr, depth: tl.tensor) -> None:
    """One lane a level: a node of that level covers the rank exactly when the rank's bit there is clear."""
    lanes = tl.arange(0, 32)
    levels = tl.minimum(lanes, depth)
    nodes = tree + (((rank >> levels) + 1) << levels)
    covers = (lanes <= depth) & (((rank >> levels) & 1) == 0)
    counts = tl.load(nodes, mask=covers, other=0)
    # Other lanes read these nodes before and after, and Triton orders no access to global memory.
    tl.debug_barrier()
    tl.store(nodes, counts + CHANGE, mask=covers)
    tl.debug_barrier()


@triton.jit
def _select(tree: tl.tensor, count: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """The rank of the `count`-th best held token; meaningless if fewer are held."""
    rank = count * 0
    for level in range(depth):
        node = rank + (1 << (depth - 1 - level))
        below = tl.load(tree + node)
        rank = tl.where(below < count, node, rank)
        count = tl.where(below < count, count - below, count)
    return rank
