"""Attention over pages in Triton. Logits are in base 2; without `sinks_ptr` there are no learned sinks."""

import triton
import triton.language as tl

from kvpop.kernels.gpu_tiles import LOG2_E, LOWEST_PEAK, advance_softmax, dot
from kvpop.kernels.paged.gpu_pages import SIZES, field_of, load_rows, request_of, store_rows


@triton.jit(do_not_specialize=SIZES)
def chunk_kernel(
    memory_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    bounds_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    largest: tl.tensor,
    longest: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program owns a block of one head's queries. It streams the page's old tokens, and then the new ones."""
    block, query_head, request = tl.program_id(0) * BLOCK_Q, tl.program_id(1), tl.program_id(2)
    head, heads = query_head // group, tl.num_programs(1) // group
    page, first, count, seen, _protected, start, size = request_of(requests_ptr, bounds_ptr, request, head)
    if block >= count:
        return
    asking = block + tl.arange(0, BLOCK_Q)
    rows = (first + asking) * tl.num_programs(1) + query_head
    query = load_rows(query_ptr, rows, asking < count, DIM, BLOCK_D)
    ends = ends_ptr + (request.to(tl.int64) * heads + head) * (largest + longest)
    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak, total = tl.full([BLOCK_Q], LOWEST_PEAK, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    if sinks_ptr is not None:
        peak, total = total + tl.load(sinks_ptr + query_head) * LOG2_E, total + 1

    held_keys = field_of(memory_ptr, stride, page, keys_at, query.dtype)
    held_values = field_of(memory_ptr, stride, page, values_at, query.dtype)
    for offset in range(0, tl.minimum(size, seen), BLOCK_K):
        slots = offset + tl.arange(0, BLOCK_K)
        end = tl.load(ends + slots, mask=slots < size, other=0)
        out, peak, total = _fold(
            query, held_keys, held_values, start + slots, end > block, asking[:, None] < end[None, :],
            out, peak, total, scale, SOFTCAP, DIM, BLOCK_D,
        )  # fmt: skip
    for offset in range(0, tl.minimum(count, block + BLOCK_Q), BLOCK_K):
        tokens = offset + tl.arange(0, BLOCK_K)
        end = tl.load(ends + largest + tokens, mask=tokens < count, other=0)
        visible = (tokens[None, :] <= asking[:, None]) & (asking[:, None] < end[None, :])
        out, peak, total = _fold(
            query, keys_ptr, values_ptr, (first + tokens) * heads + head, end > block, visible,
            out, peak, total, scale, SOFTCAP, DIM, BLOCK_D,
        )  # fmt: skip
    # A query that sees anything has a total of at least 1, its peak's own weight.
    store_rows(out_ptr, rows, asking < count, out / tl.maximum(total, 1.0)[:, None], DIM, BLOCK_D)


@triton.jit(do_not_specialize=SIZES)
def split_kernel(
    memory_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    positions_at: tl.tensor,
    bounds_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    horizon: tl.tensor,
    query_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A decoding step: a program owns a share of one KV head's slots, and serves its whole group from one load."""
    request, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    page, first, count, seen, _protected, start, size = request_of(requests_ptr, bounds_ptr, request, head)
    if count == 0:
        return
    filled = tl.minimum(size, seen + 1)
    share = tl.cdiv(filled, tl.num_programs(2) * BLOCK_K) * BLOCK_K
    members = tl.arange(0, BLOCK_Q)
    rows = (first * tl.num_programs(1) + head) * group + members
    query = load_rows(query_ptr, rows, members < group, DIM, BLOCK_D)
    keys = field_of(memory_ptr, stride, page, keys_at, query.dtype)
    values = field_of(memory_ptr, stride, page, values_at, query.dtype)
    positions = field_of(memory_ptr, stride, page, positions_at, tl.int32) + start
    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak, total = tl.full([BLOCK_Q], LOWEST_PEAK, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    for offset in range(split * share, tl.minimum(filled, (split + 1) * share), BLOCK_K):
        slots = offset + tl.arange(0, BLOCK_K)
        position = tl.load(positions + slots, mask=slots < filled, other=-1)
        alive = (position >= 0) & (seen - position < horizon)
        out, peak, total = _fold(
            query, keys, values, start + slots, alive, alive[None, :],
            out, peak, total, scale, SOFTCAP, DIM, BLOCK_D,
        )  # fmt: skip
    total = tl.maximum(total, 1.0)
    parts = ((request * tl.num_programs(1) + head) * group + members) * tl.num_programs(2) + split
    store_rows(parts_ptr, parts, members < group, out / total[:, None], DIM, BLOCK_D)
    tl.store(lse_ptr + parts, peak + tl.log2(total), mask=members < group)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(
    requests_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """A program weighs one query head's parts by their LSEs."""
    request, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first, count = tl.load(requests_ptr + request * 5 + 1), tl.load(requests_ptr + request * 5 + 2)
    if count == 0:
        return
    split, dims = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    parts = (request * heads + head) * splits + split
    lse = tl.load(lse_ptr + parts, mask=split < splits, other=LOWEST_PEAK)
    peak = tl.max(lse, 0)
    weights = tl.exp2(lse - peak)
    total = tl.sum(weights, 0)
    if sinks_ptr is not None:
        total += tl.exp2(tl.load(sinks_ptr + head) * LOG2_E - peak)
    out = tl.sum(load_rows(parts_ptr, parts, split < splits, DIM, BLOCK_D) * weights[:, None], 0) / total
    pointers = out_ptr + (first.to(tl.int64) * heads + head) * DIM + dims
    tl.store(pointers, out.to(out_ptr.dtype.element_ty), mask=dims < DIM)


@triton.jit
def _fold(
    query: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    rows: tl.tensor,
    alive: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add the `alive` of a tile's keys and values to the running `out`, `peak` and `total`."""
    logits = dot(query, tl.trans(load_rows(keys_ptr, rows, alive, DIM, BLOCK_D))) * scale
    if SOFTCAP is not None:
        logits = (2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1) * SOFTCAP
    weights, shrink, peak, total = advance_softmax(
        tl.where(visible, logits * LOG2_E, float("-inf")), peak, total
    )
    return out * shrink[:, None] + dot(weights, load_rows(values_ptr, rows, alive, DIM, BLOCK_D)), peak, total
