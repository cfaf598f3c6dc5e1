"""Attention over pages in Triton. Logits are in base 2; without `sinks_ptr` there are no learned sinks."""

import triton
import triton.language as tl

from kvpop.kernels.gpu_tiles import LOG2_E, LOWEST_PEAK, advance_softmax, dot, logits_of
from kvpop.kernels.paged.gpu_pages import SIZES, field_of, load_rows, plain_of, request_of, store_rows
from kvpop.kernels.paged.gpu_quantizer import load_quantized, spread
from kvpop.kernels.paged.gpu_rope import KIND_COUNT, kind_of, load_rotated, while_of_kind
from kvpop.kernels.paged.gpu_smoothing import centres_at, smoothed_query


@triton.jit(do_not_specialize=SIZES)
def chunk_kernel(
    memory_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    bounds_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    plain: tl.tensor,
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
    page, first, count, seen, _protected, start, size = request_of(requests_ptr, bounds_ptr, request, head)
    if block >= count:
        return
    plain_start, plain_size = plain_of(head, start, size, plain)
    asking = block + tl.arange(0, BLOCK_Q)
    stop = tl.minimum(count, block + BLOCK_Q)
    rows = (first + asking) * tl.num_programs(1) + query_head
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
    quantized_from = tl.where(plain > 0, plain - window, seen + count)

    if hadamard_ptr is not None:
        codes = field_of(memory_ptr, stride, page, codes_at, CODE)
        scales = field_of(memory_ptr, stride, page, scales_at, tl.int16)
        first_centre = row * (largest + longest)
        for kind in range(kinds):
            query = _load_query(query_ptr, rotated_ptr, rows, asking < count, kind, DIM, BLOCK_D)
            smoothed = smoothed_query(query, smoothing_ptr, head, DIM, BLOCK_D)
            spread_query = spread(smoothed, hadamard_ptr, DIM, BLOCK_D).to(query.dtype)
            for offset in range(plain, tl.minimum(size, seen), BLOCK_K):
                slots = offset + tl.arange(0, BLOCK_K)
                end = tl.load(ends + slots, mask=slots < size, other=0)
                keys, values = load_quantized(
                    codes, scales, start - plain_start - plain + slots, end > block, query.dtype, BITS, DIM, BLOCK_D
                )  # fmt: skip
                position = tl.load(born + slots, mask=end > block, other=0)
                visible = _within(asking, *while_of_kind(0 * end, end, position, seen, kind, kinds, PERIOD))
                products = dot(spread_query, tl.trans(keys))
                if smoothing_ptr is not None:
                    centres = load_rows(centres_ptr, first_centre + slots, end > block, DIM, BLOCK_D)
                    products += dot(query, tl.trans(centres))
                out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
            for offset in range(tl.maximum(plain - seen, 0), stop, BLOCK_K):
                leaves = offset + tl.arange(0, BLOCK_K)
                position = seen + leaves - window
                source = tl.where(position < seen, position % window, largest + position - seen)
                end = tl.load(ends + source, mask=leaves < count, other=0)
                keys, values = load_quantized(
                    new_codes_ptr, new_scales_ptr, row * longest + leaves, end > block, query.dtype, BITS, DIM, BLOCK_D
                )  # fmt: skip
                visible = _within(asking, *while_of_kind(leaves, end, position, seen, kind, kinds, PERIOD))
                products = dot(spread_query, tl.trans(keys))
                if smoothing_ptr is not None:
                    centres = load_rows(
                        centres_ptr, first_centre + largest + leaves, end > block, DIM, BLOCK_D
                    )
                    products += dot(query, tl.trans(centres))
                out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
        out = _spread_sum(out, total, hadamard_ptr, DIM, BLOCK_D)

    held_keys = field_of(memory_ptr, stride, page, keys_at, query_ptr.dtype.element_ty)
    held_values = field_of(memory_ptr, stride, page, values_at, query_ptr.dtype.element_ty)
    # Beside quantized slots, the new tokens between the sinks and the block's window are plain for none of its queries.
    gap = tl.cdiv(tl.maximum(quantized_from - seen, 0), BLOCK_K) * BLOCK_K
    skipped = tl.maximum(block - window - gap, 0)
    for kind in range(kinds):
        query = _load_query(query_ptr, rotated_ptr, rows, asking < count, kind, DIM, BLOCK_D)
        for offset in range(0, tl.minimum(plain_size, seen), BLOCK_K):
            slots = offset + tl.arange(0, BLOCK_K)
            end = tl.load(ends + slots, mask=slots < plain_size, other=0)
            position = tl.load(born + slots, mask=end > block, other=0)
            end = tl.where(position >= quantized_from, tl.minimum(end, position + window - seen), end)
            keys = load_rows(held_keys, plain_start + slots, end > block, DIM, BLOCK_D)
            values = load_rows(held_values, plain_start + slots, end > block, DIM, BLOCK_D)
            visible = _within(asking, *while_of_kind(0 * end, end, position, seen, kind, kinds, PERIOD))
            products = dot(query, tl.trans(keys))
            out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
        for offset in range(0, stop - skipped, BLOCK_K):
            tokens = offset + tl.where(offset < gap, 0, skipped) + tl.arange(0, BLOCK_K)
            end = tl.load(ends + largest + tokens, mask=tokens < count, other=0)
            end = tl.where(seen + tokens >= quantized_from, tl.minimum(end, tokens + window), end)
            keys = load_rows(keys_ptr, (first + tokens) * heads + head, end > block, DIM, BLOCK_D)
            values = load_rows(values_ptr, (first + tokens) * heads + head, end > block, DIM, BLOCK_D)
            visible = _within(asking, *while_of_kind(tokens, end, seen + tokens, seen, kind, kinds, PERIOD))
            products = dot(query, tl.trans(keys))
            out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
    # A query that sees anything has a total of at least 1, its peak's own weight.
    store_rows(out_ptr, rows, asking < count, out / tl.maximum(total, 1.0)[:, None], DIM, BLOCK_D)


@triton.jit(do_not_specialize=SIZES)
def split_kernel(
    memory_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    positions_at: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    bounds_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    plain: tl.tensor,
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
    page, first, count, seen, _protected, start, size = request_of(requests_ptr, bounds_ptr, request, head)
    low = split * share
    high = tl.minimum(tl.minimum(size, seen + 1), (split + 1) * share)
    if (count == 0) | (low >= high):
        return
    plain_start, plain_size = plain_of(head, start, size, plain)
    MEMBERS: tl.constexpr = BLOCK_Q // KIND_COUNT
    kinds = tl.arange(0, BLOCK_Q) // MEMBERS
    members = tl.arange(0, BLOCK_Q) % MEMBERS
    rows = (first * tl.num_programs(1) + head) * group + members
    query = load_rotated(
        query_ptr, rows, members < group, seen + 0 * rows, kinds, seen >= PERIOD, frequencies_ptr, PERIOD, PAIRS,
        DIM, BLOCK_D,
    )  # fmt: skip
    positions = field_of(memory_ptr, stride, page, positions_at, tl.int32) + start
    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak = tl.full([BLOCK_Q], LOWEST_PEAK, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    for quantized in tl.static_range(0 if hadamard_ptr is None else 1, -1, -1):
        begin, end = (tl.maximum(low, plain_size), high) if quantized else (low, tl.minimum(high, plain_size))
        asking = query
        if quantized:
            asking = smoothed_query(query, smoothing_ptr, head, DIM, BLOCK_D)
            asking = spread(asking, hadamard_ptr, DIM, BLOCK_D).to(query.dtype)
        for offset in range(begin, end, BLOCK_K):
            slots = offset + tl.arange(0, BLOCK_K)
            position = tl.load(positions + slots, mask=slots < end, other=-1)
            alive = position > tl.maximum(seen - sliding_window, -1)
            if quantized:
                keys, values = load_quantized(
                    field_of(memory_ptr, stride, page, codes_at, CODE),
                    field_of(memory_ptr, stride, page, scales_at, tl.int16),
                    start - plain_start - plain + slots, alive, query.dtype, BITS, DIM, BLOCK_D,
                )  # fmt: skip
            else:
                held_keys = field_of(memory_ptr, stride, page, keys_at, query.dtype)
                held_values = field_of(memory_ptr, stride, page, values_at, query.dtype)
                keys = load_rows(held_keys, plain_start + slots, alive, DIM, BLOCK_D)
                values = load_rows(held_values, plain_start + slots, alive, DIM, BLOCK_D)
            visible = tl.where(alive, kind_of(position, seen, PERIOD), -1)[None, :] == kinds[:, None]
            products = dot(asking, tl.trans(keys))
            if quantized and smoothing_ptr is not None:
                centres = centres_at(position, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
                products += dot(query, tl.trans(centres.to(query.dtype)))
            out, peak, total = _fold(products, values, visible, out, peak, total, scale, SOFTCAP)
        if quantized:
            out = _spread_sum(out, total, hadamard_ptr, DIM, BLOCK_D)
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
    bounds_ptr: tl.tensor,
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
    _page, first, count, seen, _protected, _start, size = request_of(
        requests_ptr, bounds_ptr, request, head // group
    )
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
    pointers = out_ptr + (first.to(tl.int64) * heads + head) * DIM + dims
    tl.store(pointers, out.to(out_ptr.dtype.element_ty), mask=dims < DIM)


@triton.jit
def _within(asking: tl.tensor, since: tl.tensor, until: tl.tensor) -> tl.tensor:
    """`[queries, keys]`: whether each query is in each key's range."""
    return (since[None, :] <= asking[:, None]) & (asking[:, None] < until[None, :])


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
def _spread_sum(
    out: tl.tensor, total: tl.tensor, hadamard_ptr: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """By way of the mean, since a sum could overflow fp16."""
    total = tl.maximum(total, 1.0)[:, None]
    return spread(out / total, hadamard_ptr, DIM, BLOCK_D) * total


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
