"""Decode attention on CUDA, with no host sync: flash-attn's cache kernel where it applies, else Triton.

Several programs share a head's slots, so that a small batch or one large head still fills the card.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpop.kernels.gpu_tiles import (
    LOG2_E,
    LOWEST_PEAK,
    Tiling,
    Tilings,
    advance_softmax,
    dot,
    load_vectors,
    locate_vectors,
)

_TILINGS = Tilings(Tiling(16, 64, 4, 2), Tiling(16, 64, 4, 2), Tiling(16, 32, 4, 1))
_PROGRAMS = 2048
_FEWEST_SPLITS, _MOST_SPLITS = 4, 32


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor | None = None
) -> Tensor:
    """The CUDA path of `kvpop.kernels.decode_attention`."""
    # flash-attn has one length for all of a row's heads.
    suits_flash = bounds is None and query.element_size() == 2 and query.shape[-1] % 8 == 0
    flash = _flash_kernel(query.device) if suits_flash else None
    if flash is None:
        return _split_attention(query, keys, values, lengths, scale, bounds)
    # Slots are in no order, so flash-attn's causal mask, which goes by slot, must stay off.
    return flash(
        *(vectors.transpose(1, 2) for vectors in (query, keys, values)),
        cache_seqlens=lengths.clamp(max=keys.shape[2]),
        softmax_scale=scale,
        causal=False,
    ).transpose(1, 2)


@functools.cache
def _flash_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        from flash_attn import flash_attn_with_kvcache
    except ImportError:
        return None
    return flash_attn_with_kvcache


def _split_attention(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor | None
) -> Tensor:
    batch, query_heads, _, dim = query.shape
    heads = keys.shape[1] if bounds is None else len(bounds) - 1
    group, options = query_heads // heads, _TILINGS.options(query)
    options["BLOCK_Q"] = max(16, triton.next_power_of_2(group))
    splits = min(max(_PROGRAMS // (batch * heads), _FEWEST_SPLITS), _MOST_SPLITS)
    parts = query.new_empty(splits, batch * query_heads, dim, dtype=torch.float32)
    lse, out = parts.new_empty(parts.shape[:2]), query.new_empty(query.shape)
    inputs = (query.contiguous(), keys.contiguous(), values.contiguous(), lengths.contiguous(), bounds)
    with torch.cuda.device_of(query):
        _split_kernel[batch * heads, splits](
            *inputs, parts, lse, float(scale), heads, group, keys.shape[1] * keys.shape[2], **options
        )
        _join_kernel[(batch * query_heads,)](
            parts, lse, out, splits, dim, BLOCK_S=_MOST_SPLITS, BLOCK_D=options["BLOCK_D"]
        )
    return out


@triton.jit(do_not_specialize=["heads", "group", "slots"])
def _split_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    slots: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program owns a share of one KV head's slots, and serves its whole group from one load of them."""
    row, split = tl.program_id(0), tl.program_id(1)
    sequence, head = row // heads, row % heads
    if bounds_ptr is None:
        size = slots // heads
        first = head * size
    else:
        first = tl.load(bounds_ptr + head).to(tl.int32)
        size = tl.load(bounds_ptr + head + 1).to(tl.int32) - first
    filled = tl.minimum(size, tl.load(lengths_ptr + sequence))
    share = tl.cdiv(filled, tl.num_programs(1) * BLOCK_K) * BLOCK_K
    stop = first + tl.minimum(filled, (split + 1) * share)

    asking = tl.arange(0, BLOCK_Q)
    query = load_vectors(query_ptr, row, asking, group, DIM, BLOCK_D)
    out = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak = tl.full([BLOCK_Q], LOWEST_PEAK, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    for start in range(first + split * share, stop, BLOCK_K):
        held = start + tl.arange(0, BLOCK_K)
        # Past the row's end, so that nothing is read from an empty slot or another head.
        held = tl.where(held < stop, held, slots)
        keys = load_vectors(keys_ptr, sequence, held, slots, DIM, BLOCK_D)
        logits = tl.where(held[None, :] < slots, dot(query, tl.trans(keys)) * (scale * LOG2_E), float("-inf"))
        weights, shrink, peak, total = advance_softmax(logits, peak, total)
        values = load_vectors(values_ptr, sequence, held, slots, DIM, BLOCK_D)
        out = out * shrink[:, None] + dot(weights, values)

    # A share that is not empty has a total of at least 1, its peak's own weight.
    total, part = tl.maximum(total, 1.0), split * tl.num_programs(0) + row
    pointers, exists = locate_vectors(parts_ptr, part, asking, group, DIM, BLOCK_D)
    tl.store(pointers, out / total[:, None], mask=exists)
    tl.store(lse_ptr + part * group + asking, peak + tl.log2(total), mask=asking < group)


@triton.jit(do_not_specialize=["splits"])
def _join_kernel(
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    dim: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program weighs one query head's parts by their base-2 LSEs."""
    head, split, dims = tl.program_id(0), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    part = split * tl.num_programs(0) + head
    lse = tl.load(lse_ptr + part, mask=split < splits, other=LOWEST_PEAK)
    weights = tl.exp2(lse - tl.max(lse, 0))
    exists = (split[:, None] < splits) & (dims[None, :] < dim)
    parts = tl.load(parts_ptr + part[:, None] * dim + dims[None, :], mask=exists, other=0.0)
    out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out_ptr + head * dim + dims, out.to(out_ptr.dtype.element_ty), mask=dims < dim)
