"""Who takes which slot, in Triton.

`ends` is `[R, H, largest + longest]`: for each slot's old token and then each new one, the first of the call's
queries that no longer sees it. Triton orders no access to global memory, hence the barriers.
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
    column_of,
    field_of,
    segment_of,
)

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
    delay: tl.tensor,
    largest: tl.tensor,
    longest: tl.tensor,
    PRIORITY: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program lets one head's tokens in, one at a time."""
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    protected = column_of(requests_ptr, request, PROTECTED)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    priorities = field_of(pages_ptr, stride, page, priorities_at, PRIORITY) + first_slot
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    row = request.to(tl.int64) * tl.num_programs(1) + head
    if count == 0:
        return
    blank(positions, seen, size, BLOCK)
    ends = ends_ptr + row * (largest + longest)
    for offset in range(0, largest + count, BLOCK):
        index = offset + tl.arange(0, BLOCK)
        position = tl.load(positions + index, mask=index < size, other=-1)
        age = tl.where(index < largest, seen - position, largest - index).to(tl.int64)
        end = tl.where(
            (index < largest) & (position < 0), 0, tl.maximum(tl.minimum(sliding_window - age, count), 0)
        )
        tl.store(ends + index, end.to(tl.int32), mask=index < largest + count)

    for arrived in range(count):
        tl.debug_barrier()
        now = seen + arrived
        slot, loser = admit(
            priorities, positions, streams_ptr, head, size, window, sliding_window, now, protected, GATED, BLOCK
        )  # fmt: skip
        source = tl.where(loser >= seen - window, tl.maximum(loser, 0) % window, slot)
        source = tl.where(loser >= seen, largest + loser - seen, source)
        # One that is out of sight has its end already.
        tl.store(ends + source, arrived, mask=(loser >= 0) & (now - loser < sliding_window))
        tl.debug_barrier()
        judged = priorities + tl.maximum(now - delay, 0) % window
        tl.store(judged, tl.load(arriving_ptr + row * longest + arrived), mask=now >= delay)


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
def rank_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    priorities_at: tl.tensor,
    positions_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    arriving_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    delay: tl.tensor,
    largest: tl.tensor,
    longest: tl.tensor,
    PRIORITY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find the ends without a walk, where priorities last and nothing expires. A program finds a block of them.

    A token is evicted once as many better ones have left the ring as the head has other slots.
    """
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    protected = column_of(requests_ptr, request, PROTECTED)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    priorities = field_of(pages_ptr, stride, page, priorities_at, PRIORITY) + first_slot
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    row = request.to(tl.int64) * tl.num_programs(1) + head
    arriving = arriving_ptr + row * longest
    kept = size - window
    if (count == 0) | (tl.program_id(2) * BLOCK >= size + count):
        return
    own = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    priority, position = _contestants(priorities, positions, arriving, own, kept, window, seen, count, delay)
    priority = tl.where(position < protected, float("inf"), priority)
    outranked = tl.zeros([BLOCK], tl.int32)
    end = tl.zeros([BLOCK], tl.int32) + count
    for offset in range(0, tl.where(seen + count > size, kept + count, 0), BLOCK):
        others = offset + tl.arange(0, BLOCK)
        rival, born = _contestants(priorities, positions, arriving, others, kept, window, seen, count, delay)
        rival = tl.where(born < protected, float("inf"), rival)[None, :]
        newer = born[None, :] > position[:, None]
        better = (born >= 0)[None, :] & ((rival > priority[:, None]) | ((rival == priority[:, None]) & newer))
        before = outranked
        outranked += tl.sum(better.to(tl.int32), 1)
        # The running sum is dear, and a token needs it in only one tile.
        if tl.max(((before < kept) & (outranked >= kept)).to(tl.int32), 0) > 0:
            so_far = before[:, None] + tl.cumsum(better.to(tl.int32), 1)
            end = tl.minimum(end, tl.min(tl.where(so_far >= kept, (others - kept)[None, :], count), 1))
    end = tl.where(position < 0, 0, tl.minimum(tl.maximum(end, own - kept), count))
    source = _source(own, kept, window, seen, largest)
    tl.store(ends_ptr + row * (largest + longest) + source, end, mask=(position >= 0) & (own < size + count))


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
    free_ptr: tl.tensor,
    delay: tl.tensor,
    largest: tl.tensor,
    longest: tl.tensor,
    PRIORITY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """After `rank_kernel`: a program gives one head's survivors the slots of the evicted, in order."""
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    priorities = field_of(pages_ptr, stride, page, priorities_at, PRIORITY) + first_slot
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    row = request.to(tl.int64) * tl.num_programs(1) + head
    arriving = arriving_ptr + row * longest
    ends = ends_ptr + row * (largest + longest)
    free = free_ptr + row * largest
    kept = size - window
    lanes = tl.arange(0, BLOCK)
    if count == 0:
        return
    blank(positions, seen, size, BLOCK)
    listed = count * 0
    for offset in range(window, size, BLOCK):
        vacant = tl.load(ends + offset + lanes, mask=offset + lanes < size, other=count) < count
        tl.store(free + listed + tl.cumsum(vacant.to(tl.int32), 0) - 1, offset + lanes, mask=vacant)
        listed += tl.sum(vacant.to(tl.int32), 0)
    tl.debug_barrier()
    taken = count * 0
    for offset in range(kept, kept + count, BLOCK):
        index = offset + lanes
        priority, position = _contestants(
            priorities, positions, arriving, index, kept, window, seen, count, delay
        )
        joined = (index < kept + count) & (position >= 0)
        stays = tl.load(ends + _source(index, kept, window, seen, largest), mask=joined, other=0) == count
        slots = tl.load(free + taken + tl.cumsum(stays.to(tl.int32), 0) - 1, mask=stays, other=0)
        tl.store(priorities + slots, priority, mask=stays)
        tl.store(positions + slots, position, mask=stays)
        taken += tl.sum(stays.to(tl.int32), 0)
    tl.debug_barrier()
    for offset in range(kept + count, size + count, BLOCK):
        index = offset + lanes
        priority, position = _contestants(
            priorities, positions, arriving, index, kept, window, seen, count, delay
        )
        changed = (index < size + count) & (position >= 0) & (position + delay >= seen)
        tl.store(priorities + tl.maximum(position, 0) % window, priority, mask=changed)
        tl.store(positions + tl.maximum(position, 0) % window, position, mask=changed)


@triton.jit
def _contestants(
    priorities: tl.tensor,
    positions: tl.tensor,
    arriving: tl.tensor,
    index: tl.tensor,
    kept: tl.tensor,
    window: tl.tensor,
    seen: tl.tensor,
    count: tl.tensor,
    delay: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Load priorities and positions of a head's tokens in this order: the `kept`, the ring by age, the new."""
    is_kept = index < kept
    position = tl.load(positions + window + index, mask=is_kept & (window + index < seen), other=-1)
    position = tl.where(is_kept, position, tl.maximum(seen - window + index - kept, -1))
    arrival = position + delay - seen
    slot = tl.where(is_kept, window + index, tl.maximum(position, 0) % window)
    stored = tl.load(priorities + slot, mask=(position >= 0) & (arrival < 0), other=0.0)
    arrived = tl.load(arriving + arrival, mask=(arrival >= 0) & (arrival < count), other=0.0)
    return tl.where(arrival < 0, stored, arrived), position


@triton.jit
def _source(
    index: tl.tensor, kept: tl.tensor, window: tl.tensor, seen: tl.tensor, largest: tl.tensor
) -> tl.tensor:
    """Return where `ends` has each of `_contestants`."""
    position = tl.maximum(seen - window + index - kept, 0)
    return tl.where(
        index < kept, window + index, tl.where(position < seen, position % window, largest + position - seen)
    )
