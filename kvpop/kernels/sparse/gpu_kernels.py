"""Sparse attention's Triton kernels.

`head` counts query heads over the batch and `row` KV heads. `query_index` indexes the T queries, and `tokens` the
N keys. Without `alive_ptr` the attention is dense and causal; without `priorities_ptr` it has no gates.
"""

import triton
import triton.language as tl

from kvpop.kernels.gpu_tiles import (
    LN_2,
    LOG2_E,
    LOWEST_PEAK,
    advance_softmax,
    dot,
    load_scalars,
    load_vectors,
    locate_vectors,
    logits_of,
)

# The queries that share one list of alive keys: a multiple of every tiling's queries.
SPAN = tl.constexpr(128)
# Sizes change from call to call, and must not cause a recompilation.
_SIZES = ["queries", "length", "width", "group", "window"]


@triton.jit(do_not_specialize=_SIZES)
def forward_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    alive_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    priorities_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program owns a block of one head's queries, and streams the keys alive in it."""
    first = tl.program_id(0) * BLOCK_Q
    head = tl.program_id(1)
    row = head // group
    query_index = first + tl.arange(0, BLOCK_Q)
    query = load_vectors(query_ptr, head, query_index, queries, DIM, BLOCK_D)
    listing, count = _find_list(counts_ptr, row, first, first + BLOCK_Q, queries)

    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak = tl.full([BLOCK_Q], LOWEST_PEAK, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    for start in range(0, count, BLOCK_K):
        tokens = _listed_tokens(alive_ptr, listing, width, start, BLOCK_K)
        keys = load_vectors(keys_ptr, row, tokens, length, DIM, BLOCK_D)
        logits, _bends, _slopes = _logits(
            dot(query, tl.trans(keys)), query_index[:, None], tokens[None, :],
            ends_ptr, priorities_ptr, cutoffs_ptr, row, scale, queries, length, window, SOFTCAP,
        )  # fmt: skip
        weights, shrink, peak, total = advance_softmax(logits, peak, total)
        out = out * shrink[:, None] + dot(
            weights, load_vectors(values_ptr, row, tokens, length, DIM, BLOCK_D)
        )

    # A query that sees anything has a total of at least 1, its peak's own weight.
    total = tl.maximum(total, 1.0)
    pointers, exists = locate_vectors(out_ptr, head, query_index, queries, DIM, BLOCK_D)
    tl.store(pointers, (out / total[:, None]).to(query.dtype), mask=exists)
    lse = (peak + tl.log2(total)) * LN_2
    tl.store(lse_ptr + head.to(tl.int64) * queries + query_index, lse, mask=query_index < queries)


@triton.jit(do_not_specialize=_SIZES)
def query_grad_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    alive_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    priorities_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    baseline_ptr: tl.tensor,
    grad_query_ptr: tl.tensor,
    grad_cutoffs_ptr: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Programs as in the forward pass. The cutoffs' gradient is per query head, for the caller to sum."""
    first = tl.program_id(0) * BLOCK_Q
    head = tl.program_id(1)
    row = head // group
    query_index = first + tl.arange(0, BLOCK_Q)
    query = load_vectors(query_ptr, head, query_index, queries, DIM, BLOCK_D)
    grad_out = load_vectors(grad_out_ptr, head, query_index, queries, DIM, BLOCK_D)
    lse = load_scalars(lse_ptr, head, query_index, queries, float("inf")) * LOG2_E
    baseline = load_scalars(baseline_ptr, head, query_index, queries, 0.0)
    listing, count = _find_list(counts_ptr, row, first, first + BLOCK_Q, queries)

    grad_query = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    grad_cutoffs = tl.zeros([BLOCK_Q], tl.float32)
    for start in range(0, count, BLOCK_K):
        tokens = _listed_tokens(alive_ptr, listing, width, start, BLOCK_K)
        keys = load_vectors(keys_ptr, row, tokens, length, DIM, BLOCK_D)
        values = load_vectors(values_ptr, row, tokens, length, DIM, BLOCK_D)
        logits, bends, slopes = _logits(
            dot(query, tl.trans(keys)), query_index[:, None], tokens[None, :],
            ends_ptr, priorities_ptr, cutoffs_ptr, row, scale, queries, length, window, SOFTCAP,
        )  # fmt: skip
        grad_logits = tl.exp2(logits - lse[:, None]) * (dot(grad_out, tl.trans(values)) - baseline[:, None])
        if grad_query_ptr is not None:
            grad_query += dot(grad_logits * bends, keys)
        if grad_cutoffs_ptr is not None:
            grad_cutoffs -= tl.sum(grad_logits * slopes, 1)

    if grad_query_ptr is not None:
        pointers, exists = locate_vectors(grad_query_ptr, head, query_index, queries, DIM, BLOCK_D)
        tl.store(pointers, (grad_query * scale).to(query.dtype), mask=exists)
    if grad_cutoffs_ptr is not None:
        tl.store(
            grad_cutoffs_ptr + head.to(tl.int64) * queries + query_index,
            grad_cutoffs,
            mask=query_index < queries,
        )


@triton.jit(do_not_specialize=_SIZES)
def key_grad_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    alive_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    priorities_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    baseline_ptr: tl.tensor,
    grad_keys_ptr: tl.tensor,
    grad_values_ptr: tl.tensor,
    grad_priorities_ptr: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program owns a tile of one span's keys, and streams the span's queries of every head in the group."""
    start = tl.program_id(0) * BLOCK_K
    first = tl.program_id(1) * SPAN
    row = tl.program_id(2)
    listing, count = _find_list(counts_ptr, row, first, first + SPAN, queries)
    if start >= count:
        return
    tokens = _listed_tokens(alive_ptr, listing, width, start, BLOCK_K)
    keys = load_vectors(keys_ptr, row, tokens, length, DIM, BLOCK_D)
    values = load_vectors(values_ptr, row, tokens, length, DIM, BLOCK_D)

    grad_keys = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    grad_values = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    grad_priorities = tl.zeros([BLOCK_K], tl.float32)
    blocks = tl.cdiv(tl.minimum(queries - first, SPAN), BLOCK_Q)
    for step in range(group * blocks):
        head = row * group + step // blocks
        query_index = first + step % blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)
        query = load_vectors(query_ptr, head, query_index, queries, DIM, BLOCK_D)
        grad_out = load_vectors(grad_out_ptr, head, query_index, queries, DIM, BLOCK_D)
        lse = load_scalars(lse_ptr, head, query_index, queries, float("inf")) * LOG2_E
        baseline = load_scalars(baseline_ptr, head, query_index, queries, 0.0)
        logits, bends, slopes = _logits(
            dot(keys, tl.trans(query)), query_index[None, :], tokens[:, None],
            ends_ptr, priorities_ptr, cutoffs_ptr, row, scale, queries, length, window, SOFTCAP,
        )  # fmt: skip
        probabilities = tl.exp2(logits - lse[None, :])
        if grad_values_ptr is not None:
            grad_values += dot(probabilities, grad_out)
        grad_logits = probabilities * (dot(values, tl.trans(grad_out)) - baseline[None, :])
        if grad_keys_ptr is not None:
            grad_keys += dot(grad_logits * bends, query)
        if grad_priorities_ptr is not None:
            grad_priorities += tl.sum(grad_logits * slopes, 1)

    # Every span in which a key is alive adds to its gradient.
    if grad_keys_ptr is not None:
        pointers, exists = locate_vectors(grad_keys_ptr, row, tokens, length, DIM, BLOCK_D)
        tl.atomic_add(pointers, grad_keys * scale, mask=exists, sem="relaxed")
    if grad_values_ptr is not None:
        pointers, exists = locate_vectors(grad_values_ptr, row, tokens, length, DIM, BLOCK_D)
        tl.atomic_add(pointers, grad_values, mask=exists, sem="relaxed")
    if grad_priorities_ptr is not None:
        entries = grad_priorities_ptr + row.to(tl.int64) * length + tokens
        tl.atomic_add(entries, grad_priorities, mask=tokens < length, sem="relaxed")


@triton.jit
def _find_list(
    counts_ptr: tl.tensor, row: tl.tensor, first: tl.tensor, stop: tl.tensor, queries: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Which list of alive keys serves the queries `[first, stop)`, and how many of its entries to read."""
    listing = row.to(tl.int64) * tl.cdiv(queries, SPAN) + first // SPAN
    count = tl.minimum(stop, queries)
    if counts_ptr is not None:
        count = tl.load(counts_ptr + listing)
    return listing, count


@triton.jit
def _listed_tokens(
    alive_ptr: tl.tensor, listing: tl.tensor, width: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    tokens = start + tl.arange(0, BLOCK_K)
    if alive_ptr is not None:
        tokens = tl.load(alive_ptr + listing * width + tokens)
    return tokens


@triton.jit
def _logits(
    products: tl.tensor,
    query_index: tl.tensor,
    tokens: tl.tensor,
    ends_ptr: tl.tensor,
    priorities_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    row: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's base-2 logits, -inf where hidden; the soft cap's derivative; and each gate's derivative by its priority.

    `query_index` and `tokens` broadcast against `products`, so a tile may lie either way round.
    """
    now = query_index + (length - queries)
    logits = logits_of(products, scale, SOFTCAP)
    bends = 1.0 if SOFTCAP is None else 1 - logits * logits * (LN_2 / SOFTCAP) * (LN_2 / SOFTCAP)
    slopes = tl.zeros_like(products)
    if priorities_ptr is not None:
        priorities = load_scalars(priorities_ptr, row, tokens, length, 0.0)
        margins = (priorities - load_scalars(cutoffs_ptr, row, query_index, queries, 0.0)) * LOG2_E
        gated = tokens <= now - window
        odds = tl.exp2(-tl.abs(margins))
        logits += tl.where(gated, tl.minimum(margins, 0.0) - tl.log2(1.0 + odds), 0.0)
        slopes = tl.where(gated, tl.where(margins > 0.0, odds, 1.0) / (1.0 + odds), 0.0)
    visible = tokens <= now
    if ends_ptr is not None:
        visible = visible & (now < load_scalars(ends_ptr, row, tokens, length, 0))
    return tl.where(visible, logits, float("-inf")), bends, slopes
