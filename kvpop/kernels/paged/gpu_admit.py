"""Who takes which slot, in Triton.

`gpu_stage` has the arrays that a chunk works in. Triton orders no access to global memory, hence the barriers.
"""

import triton
import triton.language as tl

from kvpop.kernels.draws import FIRST_MULTIPLIER, SECOND_MULTIPLIER
from kvpop.kernels.paged.gpu_pages import (
    ALL_TIER,
    COUNT,
    PAGE,
    PROTECTED,
    SEEN,
    SIZES,
    START,
    column_of,
    field_of,
    segment_of,
)
from kvpop.kernels.paged.gpu_stage import recent_index

_FIRST_MULTIPLIER = tl.constexpr(FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(SECOND_MULTIPLIER)
_LAST = tl.constexpr(2**62)


@triton.jit(do_not_specialize=SIZES)
def walk_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    priorities_at: tl.tensor,
    positions_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    sliding_window: tl.tensor,
    streams_ptr: tl.tensor,
    arriving_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    new_ends_at: tl.tensor,
    free_ptr: tl.tensor,
    delay: tl.tensor,
    largest: tl.tensor,
    tokens: tl.tensor,
    PRIORITY: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program lets one head's tokens in: all at once while they fill empty slots, and then one at a time."""
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    protected = column_of(requests_ptr, request, PROTECTED)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    priorities = field_of(pages_ptr, stride, page, priorities_at, PRIORITY) + first_slot
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    old = (request.to(tl.int64) * tl.num_programs(1) + head) * largest
    new = new_ends_at + head * tokens + start
    arriving = arriving_ptr + head * tokens + start
    if count == 0:
        return
    blank(positions, seen, size, BLOCK)
    filling = count * 0 if GATED else tl.minimum(tl.maximum(size - seen, 0), count)
    if filling > 0:
        _place(
            priorities, positions, arriving, ends_ptr, old, new, free_ptr + old, size, window, seen, filling, delay,
            False, BLOCK,
        )  # fmt: skip

    for arrived in range(filling, count):
        tl.debug_barrier()
        now = seen + arrived
        slot, loser = admit(
            priorities, positions, streams_ptr, head, size, window, sliding_window, now, protected, GATED, BLOCK
        )  # fmt: skip
        source = tl.where(loser >= seen - window, recent_index(loser, seen, window, old, new), old + slot)
        # One that is out of sight has its end already.
        tl.store(ends_ptr + source, arrived, mask=(loser >= 0) & (now - loser < sliding_window))
        tl.debug_barrier()
        judged = priorities + tl.maximum(now - delay, 0) % window
        tl.store(judged, tl.load(arriving + arrived), mask=now >= delay)


@triton.jit
def admit(
    priorities: tl.tensor,
    positions: tl.tensor,
    streams_ptr: tl.tensor,
    head: tl.tensor,
    size: tl.tensor,
    window: tl.tensor,
    sliding_window: tl.tensor,
    now: tl.tensor,
    protected: tl.tensor,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Enter the token at `now` in the ring's positions and priorities. Returns the loser's slot and position."""
    ring = now % window
    joiner = tl.load(positions + ring)
    priority = tl.load(priorities + ring)
    slot = _contest(
        priorities, positions, streams_ptr, head, size, window, sliding_window, now, protected, GATED, BLOCK
    )  # fmt: skip
    loser = tl.load(positions + slot)
    tl.debug_barrier()
    tl.store(positions + slot, joiner, mask=slot != ring)
    tl.store(priorities + slot, priority, mask=slot != ring)
    tl.store(positions + ring, now)
    tl.store(priorities + ring, 0.0)
    return slot, loser


@triton.jit
def blank(positions: tl.tensor, seen: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    for offset in range(0, tl.where(seen == 0, size, 0), BLOCK):
        slots = offset + tl.arange(0, BLOCK)
        tl.store(positions + slots, -1, mask=slots < size)
    tl.debug_barrier()


@triton.jit
def _contest(
    priorities: tl.tensor,
    positions: tl.tensor,
    streams_ptr: tl.tensor,
    head: tl.tensor,
    size: tl.tensor,
    window: tl.tensor,
    sliding_window: tl.tensor,
    now: tl.tensor,
    protected: tl.tensor,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the slot of the loser, among the token that leaves the ring and those after the ring."""
    ring = now % window
    stop = tl.minimum(size, now + 1)
    lowest = tl.full([BLOCK], float("inf"), tl.float64)
    # The position above the slot, so that one minimum breaks ties and names the slot.
    oldest = tl.full([BLOCK], _LAST, tl.int64)
    # The index just before the others stands for the ring's.
    for offset in range(window - 1, tl.maximum(stop, window), BLOCK):
        index = offset + tl.arange(0, BLOCK)
        slots = tl.where(index < window, ring, index)
        exists = index < tl.maximum(stop, window)
        position = tl.load(positions + slots, mask=exists, other=0)
        standing = tl.load(priorities + slots, mask=exists, other=0.0).to(tl.float64)
        age = position.to(tl.int64) + 1
        if streams_ptr is not None:
            standing = _draws(tl.load(streams_ptr + head), now, position).to(tl.float64)
        if GATED:
            dropped = (index < window) & (standing < 0) & (position >= protected)
            standing = tl.where(dropped, float("-inf"), standing)
            age = tl.zeros_like(age)
        standing = tl.where(position < protected, float("inf"), standing)
        standing = tl.where((position < 0) | (now - position >= sliding_window), float("-inf"), standing)
        age = tl.where(exists, (age << 30) | slots, _LAST)
        worse = exists & ((standing < lowest) | ((standing == lowest) & (age < oldest)))
        lowest = tl.where(worse, standing, lowest)
        oldest = tl.where(worse, age, oldest)
    return (tl.min(tl.where(lowest == tl.min(lowest, 0), oldest, _LAST), 0) & (2**30 - 1)).to(tl.int32)


@triton.jit
def _draws(stream: tl.tensor, now: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Compute `random_draws`."""
    round_key = _mix(_mix((now ^ stream).to(tl.uint32)) ^ (stream >> 32).to(tl.uint32))
    return _mix(round_key ^ _mix(positions.to(tl.uint32)))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 15)


@triton.jit(do_not_specialize=SIZES)
def place_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    priorities_at: tl.tensor,
    positions_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    arriving_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    new_ends_at: tl.tensor,
    free_ptr: tl.tensor,
    delay: tl.tensor,
    largest: tl.tensor,
    tokens: tl.tensor,
    PRIORITY: tl.constexpr,
    EVICTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Once the ends are known, a program gives one head's tokens their slots."""
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    priorities = field_of(pages_ptr, stride, page, priorities_at, PRIORITY) + first_slot
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    old = (request.to(tl.int64) * tl.num_programs(1) + head) * largest
    new = head * tokens + start
    if count == 0:
        return
    blank(positions, seen, size, BLOCK)
    _place(
        priorities, positions, arriving_ptr + new, ends_ptr, old, new_ends_at + new, free_ptr + old, size, window,
        seen, count, delay, EVICTS, BLOCK,
    )  # fmt: skip


@triton.jit
def _place(
    priorities: tl.tensor,
    positions: tl.tensor,
    arriving: tl.tensor,
    ends_ptr: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    free: tl.tensor,
    size: tl.tensor,
    window: tl.tensor,
    seen: tl.tensor,
    count: tl.tensor,
    delay: tl.tensor,
    EVICTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Let `count` tokens in. Those that leave the ring take the vacant slots, in order.

    If it `EVICTS`, only survivors take one, and the others' are vacant too. Otherwise all take an empty one.
    """
    lanes = tl.arange(0, BLOCK)
    listed = count * 0
    for offset in range(window, size, BLOCK):
        slots = offset + lanes
        if EVICTS:
            vacant = tl.load(ends_ptr + old + slots, mask=slots < size, other=count) < count
        else:
            vacant = tl.load(positions + slots, mask=slots < size, other=0) < 0
        tl.store(free + listed + tl.cumsum(vacant.to(tl.int32), 0) - 1, slots, mask=vacant)
        listed += tl.sum(vacant.to(tl.int32), 0)
    tl.debug_barrier()

    taken = count * 0
    for offset in range(0, count, BLOCK):
        position = tl.where(offset + lanes < count, seen - window + offset + lanes, -1)
        stays = position >= 0
        if EVICTS:
            end = tl.load(ends_ptr + recent_index(position, seen, window, old, new), mask=stays, other=0)
            stays = end == count
        ring = tl.maximum(position, 0) % window
        priority = priority_of(priorities, arriving, ring, position, seen, count, delay)
        slots = tl.load(free + taken + tl.cumsum(stays.to(tl.int32), 0) - 1, mask=stays, other=0)
        tl.store(priorities + slots, priority, mask=stays)
        tl.store(positions + slots, position, mask=stays)
        taken += tl.sum(stays.to(tl.int32), 0)
    tl.debug_barrier()

    for offset in range(0, window, BLOCK):
        position = tl.where(offset + lanes < window, seen + count - window + offset + lanes, -1)
        ring = tl.maximum(position, 0) % window
        priority = priority_of(priorities, arriving, ring, position, seen, count, delay)
        changed = (position >= 0) & (position + delay >= seen)
        tl.store(priorities + ring, priority, mask=changed)
        tl.store(positions + ring, position, mask=changed)


@triton.jit
def priority_of(
    priorities: tl.tensor,
    arriving: tl.tensor,
    slots: tl.tensor,
    position: tl.tensor,
    seen: tl.tensor,
    count: tl.tensor,
    delay: tl.tensor,
) -> tl.tensor:
    """Load tokens' priorities, from their `slots` or from those that arrive. It is 0 for one that is not judged yet."""
    arrival = position + delay - seen
    exists = position >= 0
    stored = tl.load(priorities + slots, mask=exists & (arrival < 0), other=0.0)
    arrived = tl.load(arriving + arrival, mask=exists & (arrival >= 0) & (arrival < count), other=0.0)
    return tl.where(arrival < 0, stored, arrived)
