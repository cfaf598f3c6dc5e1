"""A chunk's attention in Triton. Each block of queries reads only the rows of `staged` that it sees, from a list.

`gpu_stage` has the arrays. An entry of a list is a row, and the range of the block's queries that see it.
"""

import triton
import triton.language as tl

from kvpop.kernels.gpu_tiles import LOG2_E, LOWEST_PEAK, dot, fold_tile
from kvpop.kernels.paged.gpu_pages import (
    ALL_TIER,
    COUNT,
    FULL_PRECISION_TIER,
    SEEN,
    SIZES,
    START,
    block_of,
    column_of,
    load_rows,
    segment_of,
    store_rows,
)
from kvpop.kernels.paged.gpu_rope import KIND_COUNT, while_of_kind
from kvpop.kernels.paged.gpu_stage import load_staged, recent_index


@triton.jit(do_not_specialize=SIZES)
def list_kernel(
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    request_count: tl.tensor,
    window: tl.tensor,
    born_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    new_ends_at: tl.tensor,
    new_rows_at: tl.tensor,
    lists_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    largest: tl.tensor,
    slot_count: tl.tensor,
    tokens: tl.tensor,
    PERIOD: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program writes one head's list for one block, kind after kind. `listed` gets the length after each kind."""
    request, first = block_of(requests_ptr, request_count, BLOCK_Q)
    if request < 0:
        return
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    _, full_precision_size = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    stop = tl.minimum(count, first + BLOCK_Q)
    old = (request.to(tl.int64) * heads + head) * largest
    new = head * tokens + start
    rounded_from = full_precision_size - window if BITS else seen + count
    entries = list_of(lists_ptr, first_slot, head, heads, slot_count, BLOCK_Q)
    kinds = tl.where(seen + stop > PERIOD, KIND_COUNT, 1)
    # The head's slots, then its new tokens, and then those that leave the ring.
    candidates = size + stop * (2 if BITS else 1)
    listed = count * 0
    for kind in range(kinds):
        for offset in range(0, candidates, BLOCK):
            index = offset + tl.arange(0, BLOCK)
            is_old = index < size
            is_leaver = index >= size + stop
            query = tl.where(is_leaver, index - size - stop, index - size)
            born = tl.load(born_ptr + old + index, mask=is_old, other=0)
            position = tl.where(is_old, born, seen + query - tl.where(is_leaver, window, 0))
            source = tl.where(
                is_old, old + index, recent_index(position, seen, window, old, new_ends_at + new)
            )
            end = tl.load(ends_ptr + source, mask=(index < candidates) & (position >= 0), other=0)

            rounded_at = tl.where(position >= rounded_from, position + window - seen, end)
            is_rounded = is_leaver | (is_old & (index >= full_precision_size))
            since = tl.where(is_rounded, rounded_at, position - seen)
            until = tl.where(is_rounded, end, tl.minimum(end, rounded_at))
            since, until = while_of_kind(since, until, position, seen, kind, kinds, PERIOD)
            since = tl.maximum(since, first) - first
            until = tl.minimum(until, stop) - first

            alive = since < until
            new_row = new_rows_at + new + query + tl.where(is_leaver, heads * tokens, 0)
            entry = entries + 2 * (listed + tl.cumsum(alive.to(tl.int32), 0) - 1)
            tl.store(entry, tl.where(is_old, request * slot_count + first_slot + index, new_row), mask=alive)
            tl.store(entry + 1, since << 16 | until, mask=alive)
            listed += tl.sum(alive.to(tl.int32), 0)
        tl.store(listed_ptr + (tl.program_id(0) * heads + head) * KIND_COUNT + kind, listed)


@triton.jit
def list_of(
    lists_ptr: tl.tensor,
    first_slot: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    slot_count: tl.tensor,
    BLOCK_Q: tl.constexpr,
) -> tl.tensor:
    """Point to a head's list for the program's block.

    A block sees the head's slots, its own tokens, and as many that are rounded. Each may change its kind once.
    """
    earlier_blocks = tl.program_id(0).to(tl.int64) * (slot_count + 2 * BLOCK_Q * heads)
    return lists_ptr + 2 * 2 * (earlier_blocks + first_slot + 2 * BLOCK_Q * head)


@triton.jit(do_not_specialize=SIZES)
def chunk_kernel(
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    request_count: tl.tensor,
    query_ptr: tl.tensor,
    query_pitch: tl.tensor,
    rotated_ptr: tl.tensor,
    staged_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    slot_count: tl.tensor,
    PERIOD: tl.constexpr,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program owns a block of one query head. Logits are in base 2. `sinks_ptr` is None without learned sinks."""
    request, first = block_of(requests_ptr, request_count, BLOCK_Q)
    if request < 0:
        return
    query_head = tl.program_id(1)
    head = query_head // group
    heads = tl.num_programs(1) // group
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, _ = segment_of(segments_ptr, head, ALL_TIER)
    lanes = tl.arange(0, BLOCK_Q)
    token = start + first + lanes
    exists = first + lanes < count
    rows = token * tl.num_programs(1) + query_head
    entries = list_of(lists_ptr, first_slot, head, heads, slot_count, BLOCK_Q)

    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak = tl.full([BLOCK_Q], LOWEST_PEAK, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    if sinks_ptr is not None:
        peak = total + tl.load(sinks_ptr + query_head) * LOG2_E
        total = total + 1
    begin = count * 0
    for kind in range(tl.where(seen + tl.minimum(count, first + BLOCK_Q) > PERIOD, KIND_COUNT, 1)):
        if kind == 0:
            query = load_rows(query_ptr, token * query_pitch + query_head, exists, DIM, BLOCK_D)
        else:
            query = load_rows(rotated_ptr, rows * (KIND_COUNT - 1) + kind - 1, exists, DIM, BLOCK_D)
        listed = tl.load(listed_ptr + (tl.program_id(0) * heads + head) * KIND_COUNT + kind)
        for offset in range(begin, listed, BLOCK_K):
            index = offset + tl.arange(0, BLOCK_K)
            staged_rows = tl.load(entries + 2 * index, mask=index < listed, other=0)
            keys, values = load_staged(staged_ptr, staged_rows, index < listed, DIM, BLOCK_D)
            span = tl.load(entries + 2 * index + 1, mask=index < listed, other=0)[None, :]
            visible = (span >> 16 <= lanes[:, None]) & (lanes[:, None] < span & 0xFFFF)
            products = dot(query, tl.trans(keys))
            out, peak, total = fold_tile(products, values, visible, out, peak, total, scale, SOFTCAP)
        begin = listed
    # A query that sees anything has a total of at least 1, its peak's own weight.
    store_rows(out_ptr, rows, exists, out / tl.maximum(total, 1.0)[:, None], DIM, BLOCK_D)
