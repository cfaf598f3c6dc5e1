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
from kvpop.kernels.paged.gpu_smoothing import centres_at, smoothed_keys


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
    values_ptr: tl.tensor,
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
    token = start * tl.num_programs(1) + head + rows
    keys = load_rows(cached_keys, ring, rows == 0, DIM, BLOCK_D)
    values = load_rows(cached_values, ring, rows == 0, DIM, BLOCK_D)
    new_keys = load_rows(keys_ptr, token, rows == 0, DIM, BLOCK_D)
    new_values = load_rows(values_ptr, token, rows == 0, DIM, BLOCK_D)
    blank(positions, seen, size, BLOCK)
    slot, _loser = admit(
        priorities, positions, streams_ptr, head, size, window, sliding_window, seen, protected, GATED, BLOCK
    )  # fmt: skip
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
def note_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    positions_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    born_ptr: tl.tensor,
    new_codes_ptr: tl.tensor,
    new_scales_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    hadamard_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    largest: tl.tensor,
    longest: tl.tensor,
    PERIOD: tl.constexpr,
    BITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Before a chunk changes the page, note a block of its positions in `born` `[R, H, largest]`.

    `new_codes` and `new_scales` `[R, H, longest, ...]` get the token that leaves the ring at each query.
    With smoothing, `centres` `[R, H, largest + longest, D]` gets those of the old slots, and then of these tokens.
    """
    request = tl.program_id(0)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    index = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    row = request.to(tl.int64) * heads + head
    if count == 0:
        return
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    born = tl.load(positions + index, mask=index < size)
    tl.store(born_ptr + row * largest + index, born, mask=index < size)
    if smoothing_ptr is not None:
        rows = row * (largest + longest) + index
        centres = centres_at(born, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        store_rows(centres_ptr, rows, index < size, centres, DIM, BLOCK_D)
        centres = centres_at(seen + index - window, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        store_rows(centres_ptr, rows + largest, index < count, centres, DIM, BLOCK_D)
    if hadamard_ptr is not None:
        position = seen + index - window
        leaves = (index < count) & (position >= 0)
        ring_start, _ = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
        keys, values = _full_precision_pairs(
            pages_ptr, stride, page, keys_at, values_at, keys_ptr, values_ptr, ring_start,
            position, leaves, start, seen, window, DIM, BLOCK_D,
        )  # fmt: skip
        keys = smoothed_keys(keys, position, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        store_quantized(
            new_codes_ptr, new_scales_ptr, row * longest + index, leaves, keys, values, hadamard_ptr,
            BITS, DIM, BLOCK_D,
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
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    hadamard_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    RING: tl.constexpr,
    PERIOD: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Bring a block of keys and values in line with their positions. The ring goes last: the others copy from it."""
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    full_precision_start, full_precision_size = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    if count == 0:
        return
    slots = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK) + (0 if RING else window)
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    position = tl.load(positions + slots, mask=slots < (window if RING else size), other=-1)
    changed = position >= (seen if RING else tl.maximum(seen - window, 0))
    if tl.max(changed.to(tl.int32), 0) == 0:
        return
    keys, values = _full_precision_pairs(
        pages_ptr, stride, page, keys_at, values_at, keys_ptr, values_ptr, full_precision_start,
        position, changed, start, seen, window, DIM, BLOCK_D,
    )  # fmt: skip
    rows = full_precision_start + slots
    stays_unrounded = changed & (slots < full_precision_size)
    store_rows(
        field_of(pages_ptr, stride, page, keys_at, keys.dtype), rows, stays_unrounded, keys, DIM, BLOCK_D
    )
    store_rows(
        field_of(pages_ptr, stride, page, values_at, keys.dtype), rows, stays_unrounded, values, DIM, BLOCK_D
    )
    if hadamard_ptr is not None and not RING:
        keys = smoothed_keys(keys, position, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        store_quantized(
            field_of(pages_ptr, stride, page, codes_at, CODE),
            field_of(pages_ptr, stride, page, scales_at, tl.int16),
            quantized_row_zero(segments_ptr, head) + slots, changed & (slots >= full_precision_size), keys, values,
            hadamard_ptr, BITS, DIM, BLOCK_D,
        )  # fmt: skip


@triton.jit
def _full_precision_pairs(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    page: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    ring_start: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    start: tl.tensor,
    seen: tl.tensor,
    window: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load keys and values of the program's head, for tokens that are new or were in the ring before this call."""
    tokens = (start + position - seen) * tl.num_programs(1) + tl.program_id(1)
    ring = ring_start + tl.maximum(position, 0) % window
    new = position >= seen
    old = position < seen
    cached_keys = field_of(pages_ptr, stride, page, keys_at, keys_ptr.dtype.element_ty)
    cached_values = field_of(pages_ptr, stride, page, values_at, keys_ptr.dtype.element_ty)
    keys = load_rows(keys_ptr, tokens, wanted & new, DIM, BLOCK_D)
    keys = tl.where(new[:, None], keys, load_rows(cached_keys, ring, wanted & old, DIM, BLOCK_D))
    values = load_rows(values_ptr, tokens, wanted & new, DIM, BLOCK_D)
    return keys, tl.where(new[:, None], values, load_rows(cached_values, ring, wanted & old, DIM, BLOCK_D))
