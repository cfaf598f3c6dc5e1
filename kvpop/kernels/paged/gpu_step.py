"""A decoding step's attention in Triton. Logits are in base 2; without `sinks_ptr` there are no learned sinks."""

import triton
import triton.language as tl

from kvpop.kernels.gpu_tiles import LOG2_E, LOWEST_PEAK, dot, fold_tile
from kvpop.kernels.paged.gpu_pages import (
    ALL_TIER,
    COUNT,
    FULL_PRECISION_TIER,
    PAGE,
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
from kvpop.kernels.paged.gpu_quantizer import decoded, hadamard_transform, load_codes
from kvpop.kernels.paged.gpu_rope import KIND_COUNT, kind_of, load_rotated
from kvpop.kernels.paged.gpu_smoothing import centres_at, smoothed_query


@triton.jit(do_not_specialize=SIZES)
def split_kernel(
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
    query_ptr: tl.tensor,
    query_pitch: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    hadamard_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    share: tl.tensor,
    SOFTCAP: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
    PERIOD: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A decoding step: a program owns `share` of one KV head's slots, and serves its whole group from one load.

    A tile has a row for each member of the group and each kind of key, so one pass serves all the kinds.
    """
    request = tl.program_id(0)
    head = tl.program_id(1)
    split = tl.program_id(2)
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    first_slot, size = segment_of(segments_ptr, head, ALL_TIER)
    low = split * share
    high = tl.minimum(tl.minimum(size, seen + 1), (split + 1) * share)
    if (count == 0) | (low >= high):
        return
    full_precision_start, full_precision_size = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    MEMBERS: tl.constexpr = BLOCK_Q // KIND_COUNT
    kinds = tl.arange(0, BLOCK_Q) // MEMBERS
    members = tl.arange(0, BLOCK_Q) % MEMBERS
    rows = start * query_pitch + head * group + members
    query = load_rotated(
        query_ptr, rows, members < group, seen + 0 * rows, kinds, seen >= PERIOD, frequencies_ptr, PERIOD, PAIRS,
        DIM, BLOCK_D,
    )  # fmt: skip
    positions = field_of(pages_ptr, stride, page, positions_at, tl.int32) + first_slot
    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak = tl.full([BLOCK_Q], LOWEST_PEAK, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    for quantized in tl.static_range(0 if hadamard_ptr is None else 1, -1, -1):
        begin, end = (
            (tl.maximum(low, full_precision_size), high)
            if quantized
            else (low, tl.minimum(high, full_precision_size))
        )
        tier_query = query
        if quantized:
            row_zero = quantized_row_zero(segments_ptr, head)
            tier_query = smoothed_query(query, smoothing_ptr, head, DIM, BLOCK_D)
            tier_query = hadamard_transform(tier_query, hadamard_ptr, DIM, BLOCK_D).to(query.dtype)
        # Unasked, Triton loads ahead only what goes straight into a product, and codes do not.
        for offset in tl.range(begin, end, BLOCK_K, num_stages=STAGES if quantized else None):
            slots = offset + tl.arange(0, BLOCK_K)
            position = tl.load(positions + slots, mask=slots < end, other=-1)
            alive = position > tl.maximum(seen - sliding_window, -1)
            if quantized:
                codes, key_scales, value_scales = load_codes(
                    field_of(pages_ptr, stride, page, codes_at, CODE),
                    field_of(pages_ptr, stride, page, scales_at, tl.int16),
                    row_zero + slots, slots < end, DIM, BLOCK_D,
                )  # fmt: skip
                # An empty slot's codes are harmless, so their load need not wait for its position.
                key_scales = tl.where(alive, key_scales, 0)
                value_scales = tl.where(alive, value_scales, 0)
                keys, values = decoded(codes, key_scales, value_scales, query.dtype, BITS)
            else:
                cached_keys = field_of(pages_ptr, stride, page, keys_at, query.dtype)
                cached_values = field_of(pages_ptr, stride, page, values_at, query.dtype)
                keys = load_rows(cached_keys, full_precision_start + slots, alive, DIM, BLOCK_D)
                values = load_rows(cached_values, full_precision_start + slots, alive, DIM, BLOCK_D)
            visible = tl.where(alive, kind_of(position, seen, PERIOD), -1)[None, :] == kinds[:, None]
            products = dot(tier_query, tl.trans(keys))
            if quantized and smoothing_ptr is not None:
                centres = centres_at(position, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
                products += dot(query, tl.trans(centres.to(query.dtype)))
            out, peak, total = fold_tile(products, values, visible, out, peak, total, scale, SOFTCAP)
        if quantized:
            out = _transformed_sum(out, total, hadamard_ptr, DIM, BLOCK_D)
    peaks = tl.reshape(peak, [KIND_COUNT, MEMBERS])
    peak = tl.max(peaks, 0)
    weights = tl.exp2(peaks - peak[None, :])
    total = tl.maximum(tl.sum(tl.reshape(total, [KIND_COUNT, MEMBERS]) * weights, 0), 1.0)
    out = tl.sum(tl.reshape(out, [KIND_COUNT, MEMBERS, BLOCK_D]) * weights[:, :, None], 0)
    members = tl.arange(0, MEMBERS)
    parts = ((request * tl.num_programs(1) + head) * group + members) * tl.num_programs(2) + split
    store_rows(parts_ptr, parts, members < group, out / total[:, None], DIM, BLOCK_D)
    tl.store(lse_ptr + parts, peak + tl.log2(total), mask=members < group)


@triton.jit(do_not_specialize=SIZES)
def join_kernel(
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    group: tl.tensor,
    share: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """A program weighs one query head's parts by their LSEs."""
    request = tl.program_id(0)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    _, size = segment_of(segments_ptr, head // group, ALL_TIER)
    if count == 0:
        return
    split = tl.arange(0, BLOCK_S)
    dims = tl.arange(0, BLOCK_D)
    parts = (request * heads + head) * splits + split
    written = split * share < tl.minimum(size, seen + 1)
    lse = tl.load(lse_ptr + parts, mask=written, other=LOWEST_PEAK)
    peak = tl.max(lse, 0)
    weights = tl.exp2(lse - peak)
    total = tl.sum(weights, 0)
    if sinks_ptr is not None:
        total += tl.exp2(tl.load(sinks_ptr + head) * LOG2_E - peak)
    out = tl.sum(load_rows(parts_ptr, parts, written, DIM, BLOCK_D) * weights[:, None], 0) / total
    pointers = out_ptr + (start.to(tl.int64) * heads + head) * DIM + dims
    tl.store(pointers, out.to(out_ptr.dtype.element_ty), mask=dims < DIM)


@triton.jit
def _transformed_sum(
    out: tl.tensor, total: tl.tensor, hadamard_ptr: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Apply the Hadamard transform to a sum by way of the mean, since the sum could overflow fp16."""
    total = tl.maximum(total, 1.0)[:, None]
    return hadamard_transform(out / total, hadamard_ptr, DIM, BLOCK_D) * total
