"""Attention over pages in Triton. Logits are in base 2; without `sinks_ptr` there are no learned sinks."""

import triton
import triton.language as tl

from kvpop.kernels.gpu_tiles import LOG2_E, LOWEST_PEAK, advance_softmax, dot, logits_of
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
from kvpop.kernels.paged.gpu_quantizer import hadamard_transform, load_quantized
from kvpop.kernels.paged.gpu_rope import KIND_COUNT, kind_of, load_rotated, while_of_kind
from kvpop.kernels.paged.gpu_smoothing import centres_at, smoothed_query


@triton.jit(do_not_specialize=SIZES)
def chunk_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    born_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    new_codes_ptr: tl.tensor,
    new_scales_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    hadamard_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    rotated_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    largest: tl.tensor,
    longest: tl.tensor,
    PERIOD: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program owns a block of one head's queries. It streams the page's old tokens, and then the new ones.

    Quantized tokens come first, so that their sum is multiplied by the Hadamard matrix once, and alone.
    """
    block = tl.program_id(0) * BLOCK_Q
    query_head = tl.program_id(1)
    request = tl.program_id(2)
    head = query_head // group
    heads = tl.num_programs(1) // group
    page = column_of(requests_ptr, request, PAGE)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    _, size = segment_of(segments_ptr, head, ALL_TIER)
    if block >= count:
        return
    full_precision_start, full_precision_size = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    query_index = block + tl.arange(0, BLOCK_Q)
    stop = tl.minimum(count, block + BLOCK_Q)
    rows = (start + query_index) * tl.num_programs(1) + query_head
    row = request.to(tl.int64) * heads + head
    born = born_ptr + row * largest
    ends = ends_ptr + row * (largest + longest)
    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak = tl.full([BLOCK_Q], LOWEST_PEAK, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    if sinks_ptr is not None:
        peak = total + tl.load(sinks_ptr + query_head) * LOG2_E
        total = total + 1
    kinds = tl.where(seen + stop > PERIOD, KIND_COUNT, 1)
    quantized_from = seen + count if hadamard_ptr is None else full_precision_size - window

    if hadamard_ptr is not None:
        codes = field_of(pages_ptr, stride, page, codes_at, CODE)
        scales = field_of(pages_ptr, stride, page, scales_at, tl.int16)
        row_zero = quantized_row_zero(segments_ptr, head)
        first_centre = row * (largest + longest)
        for kind in range(kinds):
            query = _load_query(query_ptr, rotated_ptr, rows, query_index < count, kind, DIM, BLOCK_D)
            smoothed = smoothed_query(query, smoothing_ptr, head, DIM, BLOCK_D)
            transformed_query = hadamard_transform(smoothed, hadamard_ptr, DIM, BLOCK_D).to(query.dtype)
            for offset in range(full_precision_size, tl.minimum(size, seen), BLOCK_K):
                slots = offset + tl.arange(0, BLOCK_K)
                end = tl.load(ends + slots, mask=slots < size, other=0)
                keys, values = load_quantized(
                    codes, scales, row_zero + slots, end > block, query.dtype, BITS, DIM, BLOCK_D
                )  # fmt: skip
                position = tl.load(born + slots, mask=end > block, other=0)
                visible = _within(
                    query_index, *while_of_kind(0 * end, end, position, seen, kind, kinds, PERIOD)
                )
                products = dot(transformed_query, tl.trans(keys))
                if smoothing_ptr is not None:
                    centres = load_rows(centres_ptr, first_centre + slots, end > block, DIM, BLOCK_D)
                    products += dot(query, tl.trans(centres))
                out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
            for offset in range(tl.maximum(full_precision_size - seen, 0), stop, BLOCK_K):
                leaves = offset + tl.arange(0, BLOCK_K)
                position = seen + leaves - window
                source = tl.where(position < seen, position % window, largest + position - seen)
                end = tl.load(ends + source, mask=leaves < count, other=0)
                keys, values = load_quantized(
                    new_codes_ptr, new_scales_ptr, row * longest + leaves, end > block, query.dtype, BITS, DIM, BLOCK_D
                )  # fmt: skip
                visible = _within(
                    query_index, *while_of_kind(leaves, end, position, seen, kind, kinds, PERIOD)
                )
                products = dot(transformed_query, tl.trans(keys))
                if smoothing_ptr is not None:
                    centres = load_rows(
                        centres_ptr, first_centre + largest + leaves, end > block, DIM, BLOCK_D
                    )
                    products += dot(query, tl.trans(centres))
                out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
        out = _transformed_sum(out, total, hadamard_ptr, DIM, BLOCK_D)

    cached_keys = field_of(pages_ptr, stride, page, keys_at, query_ptr.dtype.element_ty)
    cached_values = field_of(pages_ptr, stride, page, values_at, query_ptr.dtype.element_ty)
    # Beside quantized slots, the new tokens between the sinks and the block's window are in full precision
    # for none of its queries.
    gap = tl.cdiv(tl.maximum(quantized_from - seen, 0), BLOCK_K) * BLOCK_K
    skipped = tl.maximum(block - window - gap, 0)
    for kind in range(kinds):
        query = _load_query(query_ptr, rotated_ptr, rows, query_index < count, kind, DIM, BLOCK_D)
        for offset in range(0, tl.minimum(full_precision_size, seen), BLOCK_K):
            slots = offset + tl.arange(0, BLOCK_K)
            end = tl.load(ends + slots, mask=slots < full_precision_size, other=0)
            position = tl.load(born + slots, mask=end > block, other=0)
            end = tl.where(position >= quantized_from, tl.minimum(end, position + window - seen), end)
            keys = load_rows(cached_keys, full_precision_start + slots, end > block, DIM, BLOCK_D)
            values = load_rows(cached_values, full_precision_start + slots, end > block, DIM, BLOCK_D)
            visible = _within(query_index, *while_of_kind(0 * end, end, position, seen, kind, kinds, PERIOD))
            products = dot(query, tl.trans(keys))
            out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
        for offset in range(0, stop - skipped, BLOCK_K):
            tokens = offset + tl.where(offset < gap, 0, skipped) + tl.arange(0, BLOCK_K)
            end = tl.load(ends + largest + tokens, mask=tokens < count, other=0)
            end = tl.where(seen + tokens >= quantized_from, tl.minimum(end, tokens + window), end)
            keys = load_rows(keys_ptr, (start + tokens) * heads + head, end > block, DIM, BLOCK_D)
            values = load_rows(values_ptr, (start + tokens) * heads + head, end > block, DIM, BLOCK_D)
            visible = _within(
                query_index, *while_of_kind(tokens, end, seen + tokens, seen, kind, kinds, PERIOD)
            )
            products = dot(query, tl.trans(keys))
            out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
    # A query that sees anything has a total of at least 1, its peak's own weight.
    store_rows(out_ptr, rows, query_index < count, out / tl.maximum(total, 1.0)[:, None], DIM, BLOCK_D)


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
    rows = (start * tl.num_programs(1) + head) * group + members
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
        for offset in range(begin, end, BLOCK_K):
            slots = offset + tl.arange(0, BLOCK_K)
            position = tl.load(positions + slots, mask=slots < end, other=-1)
            alive = position > tl.maximum(seen - sliding_window, -1)
            if quantized:
                keys, values = load_quantized(
                    field_of(pages_ptr, stride, page, codes_at, CODE),
                    field_of(pages_ptr, stride, page, scales_at, tl.int16),
                    row_zero + slots, alive, query.dtype, BITS, DIM, BLOCK_D,
                )  # fmt: skip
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
            out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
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
def _within(query_index: tl.tensor, since: tl.tensor, until: tl.tensor) -> tl.tensor:
    """Say whether each query is in each key's range: `[queries, keys]`."""
    return (since[None, :] <= query_index[:, None]) & (query_index[:, None] < until[None, :])


@triton.jit
def _load_query(
    query_ptr: tl.tensor,
    rotated_ptr: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    kind: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    if kind == 0:
        query = load_rows(query_ptr, rows, wanted, DIM, BLOCK_D)
    else:
        query = load_rows(rotated_ptr, rows * (KIND_COUNT - 1) + kind - 1, wanted, DIM, BLOCK_D)
    return query


@triton.jit
def _transformed_sum(
    out: tl.tensor, total: tl.tensor, hadamard_ptr: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Apply the Hadamard transform to a sum by way of the mean, since the sum could overflow fp16."""
    total = tl.maximum(total, 1.0)[:, None]
    return hadamard_transform(out / total, hadamard_ptr, DIM, BLOCK_D) * total


@triton.jit
def _fold(
    products: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a tile of `values`, and their keys' `products` with the queries, to the running sums."""
    logits = logits_of(products, scale, SOFTCAP)
    weights, shrink, peak, total = advance_softmax(tl.where(visible, logits, float("-inf")), peak, total)
    return out * shrink[:, None] + dot(weights, values), peak, total
