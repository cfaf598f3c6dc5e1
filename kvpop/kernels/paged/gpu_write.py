"""Moving keys and values into their slots, in Triton."""

import triton
import triton.language as tl

from kvpop.kernels.paged.gpu_admit import admit, blank
from kvpop.kernels.paged.gpu_pages import (
    ALL_TIER,
    COUNT,
    FULL_PRECISION_TIER,
    PAGE,
    PROTECTED,
    SEEN,
    SIZES,
    START,
    column_of,
    field_of,
    load_rows,
    quantized_row_zero,
    segment_of,
    store_rows,
)
from kvpop.kernels.paged.gpu_quantizer import store_quantized
from kvpop.kernels.paged.gpu_smoothing import smoothed_keys
from kvpop.kernels.paged.gpu_stage import load_staged, recent_index


@triton.jit(do_not_specialize=SIZES)
def enter_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    priorities_at: tl.tensor,
    positions_at: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    sliding_window: tl.tensor,
    streams_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    keys_pitch: tl.tensor,
    values_ptr: tl.tensor,
    values_pitch: tl.tensor,
    arriving_ptr: tl.tensor,
    delay: tl.tensor,
    tokens: tl.tensor,
    hadamard_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    PRIORITY: tl.constexpr,
    GATED: tl.constexpr,
    PERIOD: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A decoding step: a program evicts one head's loser, moves the ring's oldest to its slot, and writes the new."""
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    protected = column_of(requests_ptr, request, PROTECTED)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    full_precision_start, full_precision_size = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    if count == 0:
        return
    priorities = field_of(pages_ptr, stride, page, priorities_at, PRIORITY) + first_slot
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    cached_keys = field_of(pages_ptr, stride, page, keys_at, keys_ptr.dtype.element_ty)
    cached_values = field_of(pages_ptr, stride, page, values_at, keys_ptr.dtype.element_ty)
    # Only the first row is real. Quantizing multiplies by a matrix, which takes 16.
    rows = tl.arange(0, 1 if hadamard_ptr is None else 16)
    ring = full_precision_start + seen % window + rows
    keys = load_rows(cached_keys, ring, rows == 0, DIM, BLOCK_D)
    values = load_rows(cached_values, ring, rows == 0, DIM, BLOCK_D)
    new_keys = load_rows(keys_ptr, start * keys_pitch + head + rows, rows == 0, DIM, BLOCK_D)
    new_values = load_rows(values_ptr, start * values_pitch + head + rows, rows == 0, DIM, BLOCK_D)
    blank(positions, seen, size, BLOCK)
    slot, _loser = admit(
        priorities, positions, streams_ptr, head, size, window, sliding_window, seen, protected, GATED, BLOCK
    )  # fmt: skip
    if arriving_ptr is not None:
        tl.debug_barrier()
        judged = priorities + tl.maximum(seen - delay, 0) % window
        tl.store(judged, tl.load(arriving_ptr + head * tokens + start), mask=seen >= delay)
    store_rows(cached_keys, ring, rows == 0, new_keys, DIM, BLOCK_D)
    store_rows(cached_values, ring, rows == 0, new_values, DIM, BLOCK_D)
    slots = slot + rows
    stays_unrounded = (rows == 0) & (slots >= window) & (slots < full_precision_size)
    store_rows(cached_keys, full_precision_start + slots, stays_unrounded, keys, DIM, BLOCK_D)
    store_rows(cached_values, full_precision_start + slots, stays_unrounded, values, DIM, BLOCK_D)
    if hadamard_ptr is not None:
        keys = smoothed_keys(keys, seen - window + rows, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        store_quantized(
            field_of(pages_ptr, stride, page, codes_at, CODE),
            field_of(pages_ptr, stride, page, scales_at, tl.int16),
            quantized_row_zero(segments_ptr, head) + slots, (rows == 0) & (slots >= full_precision_size), keys, values,
            hadamard_ptr, BITS, DIM, BLOCK_D,
        )  # fmt: skip


@triton.jit(do_not_specialize=SIZES)
def write_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    positions_at: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    staged_ptr: tl.tensor,
    new_rows_at: tl.tensor,
    hadamard_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    slot_count: tl.tensor,
    tokens: tl.tensor,
    PERIOD: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Bring a block of keys and values in line with their positions."""
    head = tl.program_id(1)
    request = tl.program_id(2)
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    full_precision_start, full_precision_size = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    if count == 0:
        return
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    position = tl.load(positions + slots, mask=slots < size, other=-1)
    changed = position >= tl.where(slots < window, seen, tl.maximum(seen - window, 0))
    if tl.max(changed.to(tl.int32), 0) == 0:
        return
    old = request * slot_count + first_slot
    new = new_rows_at + head * tokens + start
    keys, values = load_staged(
        staged_ptr, recent_index(position, seen, window, old, new), changed, DIM, BLOCK_D
    )
    rows = full_precision_start + slots
    stays_unrounded = changed & (slots < full_precision_size)
    store_rows(
        field_of(pages_ptr, stride, page, keys_at, keys.dtype), rows, stays_unrounded, keys, DIM, BLOCK_D
    )
    store_rows(
        field_of(pages_ptr, stride, page, values_at, keys.dtype), rows, stays_unrounded, values, DIM, BLOCK_D
    )
    if hadamard_ptr is not None:
        keys = smoothed_keys(keys, position, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        store_quantized(
            field_of(pages_ptr, stride, page, codes_at, CODE),
            field_of(pages_ptr, stride, page, scales_at, tl.int16),
            quantized_row_zero(segments_ptr, head) + slots, changed & (slots >= full_precision_size), keys, values,
            hadamard_ptr, BITS, DIM, BLOCK_D,
        )  # fmt: skip
