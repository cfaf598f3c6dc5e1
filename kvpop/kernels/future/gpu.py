"""Future attention in Triton: attention transposed. A program owns keys and streams their later queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpop.kernels.gpu_tiles import (
    LN_2,
    LOG2_E,
    LOWEST_PEAK,
    Tiling,
    Tilings,
    advance_softmax,
    dot,
    load_scalars,
    load_vectors,
    logits_of,
)

_TILINGS = Tilings(Tiling(64, 128, 4, 3), Tiling(64, 128, 8, 3), Tiling(32, 32, 8, 1))


def future_attention(
    query: Tensor,
    keys: Tensor,
    lse: Tensor,
    scale: float,
    window: int,
    sliding_window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The CUDA path of `kvpop.kernels.future_attention`."""
    batch, heads, length, _ = query.shape
    sliding_window = length if sliding_window is None else min(sliding_window, length)
    totals = torch.full(lse.shape, -torch.inf, dtype=torch.float32, device=query.device)
    if window >= sliding_window:
        return totals
    options = _TILINGS.options(query)
    grid = (triton.cdiv(length - window, options["BLOCK_K"]), batch * heads)
    tensors = (query.contiguous(), keys.contiguous(), lse.contiguous(), totals)
    with torch.cuda.device_of(query):
        _future_kernel[grid](
            *tensors, float(scale), length, heads // keys.shape[1], window, sliding_window, softcap, **options
        )
    return totals


@triton.jit(do_not_specialize=["length", "group", "window", "sliding_window"])
def _future_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    sliding_window: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    first_key = tl.program_id(0) * BLOCK_K
    head = tl.program_id(1)
    tokens = first_key + tl.arange(0, BLOCK_K)
    keys = load_vectors(keys_ptr, head // group, tokens, length, DIM, BLOCK_D)
    stops = tl.minimum(tokens + sliding_window, length)
    peak = tl.full([BLOCK_K], LOWEST_PEAK, tl.float32)
    total = tl.zeros([BLOCK_K], tl.float32)
    # The queries of whole tiles that every key here counts need no mask. They lie between two edges that do.
    begin = first_key + window
    stop = tl.minimum(first_key + BLOCK_K - 1 + sliding_window, length)
    EDGE: tl.constexpr = max(BLOCK_Q, BLOCK_K)
    middle = tl.maximum(tl.minimum(first_key + sliding_window, length) - begin - EDGE, 0) // BLOCK_Q * BLOCK_Q
    for masked in tl.static_range(2):
        for offset in range(0, stop - begin - middle if masked else middle, BLOCK_Q):
            later = begin + offset + (tl.where(offset < EDGE, 0, middle) if masked else EDGE)
            later += tl.arange(0, BLOCK_Q)
            query = load_vectors(query_ptr, head, later, length, DIM, BLOCK_D)
            lse = load_scalars(lse_ptr, head, later, length, 0.0)
            terms = logits_of(dot(keys, tl.trans(query)), scale, SOFTCAP) - (lse * LOG2_E)[None, :]
            if masked:
                counted = (later[None, :] >= (tokens + window)[:, None]) & (later[None, :] < stops[:, None])
                terms = tl.where(counted, terms, float("-inf"))
            _weights, _shrink, peak, total = advance_softmax(terms, peak, total)
    # A total is at least 1, its peak's own weight, wherever it is stored.
    result = (peak + tl.log2(tl.maximum(total, 1.0))) * LN_2
    tl.store(totals_ptr + head.to(tl.int64) * length + tokens, result, mask=tokens + window < length)
