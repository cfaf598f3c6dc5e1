"""A chunk's evictions with no walk, in Triton, where priorities last and nothing expires. `gpu_stage` has the arrays.

A head's *contestants* are its slots by age, empty ones first, and then its new tokens. The first `kept` of them hold
the slots after the ring, and one more joins at each query. A token is evicted once `kept` better ones have joined.
"""

import triton
import triton.language as tl

from kvpop.kernels.paged.gpu_admit import priority_of
from kvpop.kernels.paged.gpu_pages import (
    ALL_TIER,
    COUNT,
    PAGE,
    PROTECTED,
    SEEN,
    SIZES,
    START,
    block_of,
    column_of,
    field_of,
    segment_of,
)


@triton.jit(do_not_specialize=SIZES)
def standings_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    priorities_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    arriving_ptr: tl.tensor,
    born_ptr: tl.tensor,
    by_age_ptr: tl.tensor,
    standings_ptr: tl.tensor,
    delay: tl.tensor,
    largest: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    PRIORITY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill in a block of `standings` `[R, H, width]`, by which the contestants are sorted. The filler sorts last."""
    head = tl.program_id(1)
    request = tl.program_id(2)
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    protected = column_of(requests_ptr, request, PROTECTED)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    row = request.to(tl.int64) * tl.num_programs(1) + head
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    joins = (index < size - window + count) & (count > 0)
    is_old = joins & (index < size)
    slot = tl.load(by_age_ptr + row * largest + index, mask=is_old, other=0)
    position = tl.where(is_old, tl.load(born_ptr + row * largest + slot, mask=is_old), seen + index - size)
    priorities = field_of(pages_ptr, stride, page, priorities_at, PRIORITY) + first_slot
    arriving = arriving_ptr + head * tokens + start
    standing = priority_of(priorities, arriving, slot, tl.where(joins, position, -1), seen, count, delay)
    # A radix sort could tell -0.0 from 0.0.
    standing = tl.where(standing == 0, 0.0, standing)
    standing = tl.where(position < protected, float("inf"), standing)
    standing = tl.where(position < 0, float("-inf"), standing)
    tl.store(standings_ptr + row * width + index, tl.where(joins, standing, float("inf")), mask=index < width)


@triton.jit(do_not_specialize=SIZES)
def evict_kernel(
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    request_count: tl.tensor,
    window: tl.tensor,
    by_age_ptr: tl.tensor,
    order_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    new_ends_at: tl.tensor,
    largest: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    SCANNED: tl.constexpr,
) -> None:
    """A program finds who is evicted at a block of one head's queries. `order` lists the contestants, worst first.

    Only the block's joiners and as many of the worst held tokens can lose in it. One scan finds the ranks of both.
    """
    request, first = block_of(requests_ptr, request_count, BLOCK)
    if request < 0:
        return
    head = tl.program_id(1)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    _, size = segment_of(segments_ptr, head, ALL_TIER)
    if seen + tl.minimum(count, first + BLOCK) <= size:
        return
    row = request.to(tl.int64) * tl.num_programs(1) + head
    order = order_ptr + row * width
    held_ranks = ranks_ptr + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head) * 2 * BLOCK
    joiner_ranks = held_ranks + BLOCK
    kept = size - window
    contestants = kept + count
    better = count * 0
    for offset in range(0, contestants, SCANNED):
        rank = contestants - 1 - offset - tl.arange(0, SCANNED)
        turn = tl.load(order + rank, mask=rank >= 0, other=0).to(tl.int32) - kept - first
        has_joined = ((rank >= 0) & (turn < 0)).to(tl.int32)
        worse_held = kept - better - tl.cumsum(has_joined, 0)
        tl.store(
            held_ranks + worse_held, rank, mask=(has_joined > 0) & (worse_held >= 0) & (worse_held < BLOCK)
        )
        tl.store(joiner_ranks + turn, rank, mask=(rank >= 0) & (turn >= 0) & (turn < BLOCK))
        better += tl.sum(has_joined, 0)
    tl.debug_barrier()

    lanes = tl.arange(0, BLOCK)
    held = tl.load(held_ranks + lanes, mask=lanes < kept, other=contestants)
    joiners = tl.load(joiner_ranks + lanes, mask=first + lanes < count, other=-1)
    held_turn = _losing_turn(held, lanes + 1, joiners)
    worse_than_joiner = tl.sum((held[None, :] < joiners[:, None]).to(tl.int32), 1)
    joiner_turn = tl.maximum(_losing_turn(joiners, worse_than_joiner, joiners), lanes)
    by_age = by_age_ptr + row * largest
    old = row * largest
    new = new_ends_at + head * tokens + start
    _lower_ends(ends_ptr, old, new, by_age, order, size, held, first + held_turn, held_turn < BLOCK)
    joiner_loses = (joiners >= 0) & (joiner_turn < BLOCK)
    _lower_ends(ends_ptr, old, new, by_age, order, size, joiners, first + joiner_turn, joiner_loses)


@triton.jit
def _losing_turn(ranks: tl.tensor, needed: tl.tensor, joiners: tl.tensor) -> tl.tensor:
    """Return the turn at which each of `ranks` has met the `needed` count of better `joiners`, or their length."""
    met = tl.cumsum((joiners[None, :] > ranks[:, None]).to(tl.int32), 1)
    return tl.sum((met < needed[:, None]).to(tl.int32), 1)


@triton.jit
def _lower_ends(
    ends_ptr: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    by_age: tl.tensor,
    order: tl.tensor,
    size: tl.tensor,
    ranks: tl.tensor,
    end: tl.tensor,
    loses: tl.tensor,
) -> None:
    """An empty slot's end stays 0."""
    index = tl.load(order + ranks, mask=loses, other=0)
    slot = tl.load(by_age + index, mask=loses & (index < size), other=0)
    ends = ends_ptr + tl.where(index < size, old + slot, new + index - size)
    tl.store(ends, tl.minimum(end, tl.load(ends, mask=loses, other=0)), mask=loses)
