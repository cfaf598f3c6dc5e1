"""A chunk's first kernels, in Triton. They copy out all that its queries may see, so that attention reads one array.

They fill in three arrays, which the later kernels share:

- `born` `[R, H, largest]`: each slot's position before the call.
- `ends`: the first of the call's queries that no longer sees a token. It is `[R, H, largest]` for the slots' old
  tokens, and from `new_ends_at` on `[H, T]` for the new ones. Here it allows only for the sliding window.
- `staged` `[rows, 2, D]`: keys and values in the query's dtype. Its rows are `[R, slot_count]` for the old tokens,
  and from `new_rows_at` on `[H, T]` for the new. With a quantizer, `[H, T]` more hold the token that leaves the ring at
  each query, as it is after rounding. So a token is decoded once, however many queries see it.
"""

import triton
import triton.language as tl

from kvpop.kernels.paged.gpu_pages import (
    ALL_TIER,
    COUNT,
    FULL_PRECISION_TIER,
    PAGE,
    SEEN,
    SIZES,
    START,
    block_of,
    column_of,
    field_of,
    load_rows,
    quantized_row_zero,
    segment_of,
    store_rows,
)
from kvpop.kernels.paged.gpu_quantizer import load_codes, quantized, restored
from kvpop.kernels.paged.gpu_rope import store_rotated
from kvpop.kernels.paged.gpu_smoothing import smoothed_keys, unsmoothed_keys

# In `born`, past a head's last slot. It sorts after every token.
_NO_SLOT = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=SIZES)
def stage_old_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    positions_at: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    sliding_window: tl.tensor,
    born_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    staged_ptr: tl.tensor,
    hadamard_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    largest: tl.tensor,
    slot_count: tl.tensor,
    PERIOD: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program copies out a block of one head's slots."""
    head = tl.program_id(1)
    request = tl.program_id(2)
    page = column_of(requests_ptr, request, PAGE)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    full_precision_start, full_precision_size = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    if count == 0:
        return
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    born = tl.load(positions + slots, mask=slots < tl.minimum(size, seen), other=-1)
    alive = born >= 0
    end = tl.minimum(tl.maximum(sliding_window - (seen - born), 0), count)
    index = (request.to(tl.int64) * tl.num_programs(1) + head) * largest + slots
    tl.store(born_ptr + index, tl.where(slots < size, born, _NO_SLOT), mask=slots < largest)
    tl.store(ends_ptr + index, tl.where(alive, end, 0), mask=slots < largest)
    if tl.program_id(0) * BLOCK >= tl.minimum(size, seen):
        return

    DTYPE: tl.constexpr = staged_ptr.dtype.element_ty
    rows = request * slot_count + first_slot + slots
    exact = alive & (slots < full_precision_size)
    cached_keys = field_of(pages_ptr, stride, page, keys_at, DTYPE)
    cached_values = field_of(pages_ptr, stride, page, values_at, DTYPE)
    keys = load_rows(cached_keys, full_precision_start + slots, exact, DIM, BLOCK_D)
    values = load_rows(cached_values, full_precision_start + slots, exact, DIM, BLOCK_D)
    _store_staged(staged_ptr, rows, exact, keys, values, DIM, BLOCK_D)
    if hadamard_ptr is not None:
        rounded = alive & (slots >= full_precision_size)
        codes, key_scales, value_scales = load_codes(
            field_of(pages_ptr, stride, page, codes_at, CODE),
            field_of(pages_ptr, stride, page, scales_at, tl.int16),
            quantized_row_zero(segments_ptr, head) + slots, rounded, DIM, BLOCK_D,
        )  # fmt: skip
        wide_keys, wide_values = restored(codes, key_scales, value_scales, hadamard_ptr, BITS, DIM, BLOCK_D)
        wide_keys = unsmoothed_keys(wide_keys, born, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        _store_staged(staged_ptr, rows, rounded, wide_keys, wide_values, DIM, BLOCK_D)


@triton.jit(do_not_specialize=SIZES)
def stage_new_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    request_count: tl.tensor,
    window: tl.tensor,
    sliding_window: tl.tensor,
    query_ptr: tl.tensor,
    query_pitch: tl.tensor,
    keys_ptr: tl.tensor,
    keys_pitch: tl.tensor,
    values_ptr: tl.tensor,
    values_pitch: tl.tensor,
    ends_ptr: tl.tensor,
    new_ends_at: tl.tensor,
    staged_ptr: tl.tensor,
    new_rows_at: tl.tensor,
    rotated_ptr: tl.tensor,
    hadamard_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    PERIOD: tl.constexpr,
    PAIRS: tl.constexpr,
    BITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program copies a block of one head's new tokens. Past the period, it also rotates their queries."""
    request, first = block_of(requests_ptr, request_count, BLOCK)
    if request < 0:
        return
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    index = first + tl.arange(0, BLOCK)
    token = start + index
    exists = index < count
    end = index + tl.minimum(sliding_window, count - index)
    tl.store(ends_ptr + new_ends_at + head * tokens + token, end, mask=exists)
    rows = new_rows_at + head * tokens + token
    keys = load_rows(keys_ptr, token * keys_pitch + head, exists, DIM, BLOCK_D)
    values = load_rows(values_ptr, token * values_pitch + head, exists, DIM, BLOCK_D)
    _store_staged(staged_ptr, rows, exists, keys, values, DIM, BLOCK_D)

    if hadamard_ptr is not None:
        page = column_of(requests_ptr, request, PAGE)
        ring_start, _ = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
        position = seen + index - window
        is_new = exists & (index >= window)
        is_old = exists & (index < window) & (position >= 0)
        ring = ring_start + tl.maximum(position, 0) % window
        cached_keys = field_of(pages_ptr, stride, page, keys_at, keys.dtype)
        cached_values = field_of(pages_ptr, stride, page, values_at, keys.dtype)
        keys = tl.where(
            is_new[:, None],
            load_rows(keys_ptr, (token - window) * keys_pitch + head, is_new, DIM, BLOCK_D),
            load_rows(cached_keys, ring, is_old, DIM, BLOCK_D),
        )
        values = tl.where(
            is_new[:, None],
            load_rows(values_ptr, (token - window) * values_pitch + head, is_new, DIM, BLOCK_D),
            load_rows(cached_values, ring, is_old, DIM, BLOCK_D),
        )
        keys = smoothed_keys(keys, position, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        codes, key_scales, value_scales = quantized(keys, values, hadamard_ptr, BITS, DIM, BLOCK_D)
        wide_keys, wide_values = restored(codes, key_scales, value_scales, hadamard_ptr, BITS, DIM, BLOCK_D)
        wide_keys = unsmoothed_keys(wide_keys, position, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        _store_staged(staged_ptr, rows + heads * tokens, exists, wide_keys, wide_values, DIM, BLOCK_D)

    for member in range(tl.where(seen + count > PERIOD, group, 0)):
        query_head = head * group + member
        store_rotated(
            rotated_ptr, token * heads * group + query_head, query_ptr, token * query_pitch + query_head, exists,
            seen + index, frequencies_ptr, PERIOD, PAIRS, DIM, BLOCK_D,
        )  # fmt: skip


@triton.jit
def load_staged(
    staged_ptr: tl.tensor, rows: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    keys = load_rows(staged_ptr, 2 * rows, wanted, DIM, BLOCK_D)
    return keys, load_rows(staged_ptr, 2 * rows + 1, wanted, DIM, BLOCK_D)


@triton.jit
def _store_staged(
    staged_ptr: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    store_rows(staged_ptr, 2 * rows, wanted, keys, DIM, BLOCK_D)
    store_rows(staged_ptr, 2 * rows + 1, wanted, values, DIM, BLOCK_D)


@triton.jit
def recent_index(
    position: tl.tensor, seen: tl.tensor, window: tl.tensor, old: tl.tensor, new: tl.tensor
) -> tl.tensor:
    """Find tokens that are new or were in the ring, in an array where a head's `old` and `new` entries begin."""
    return tl.where(position < seen, old + tl.maximum(position, 0) % window, new + position - seen)
