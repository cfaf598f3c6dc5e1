"""Decode attention on CPU: our kernel in fp32, and SDPA in half precision, which it reads without a copy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpop.kernels.decode import cpu_kernel


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor | None = None
) -> Tensor:
    """The CPU path of `kvpop.kernels.decode_attention`."""
    if query.dtype == torch.float32:
        return cpu_kernel.attend(query, keys, values, lengths, scale, bounds)
    heads = keys.shape[1] if bounds is None else len(bounds) - 1
    # A group's heads become one KV head's queries, so each key is read once.
    folded = query.reshape(len(query), heads, -1, query.shape[3]).contiguous()
    if bounds is None:
        out = _sdpa(folded, keys, values, lengths, scale)
    else:
        sizes = bounds.diff().tolist()
        by_head = zip(
            folded.split(1, dim=1), keys.split(sizes, dim=2), values.split(sizes, dim=2), strict=True
        )
        out = torch.cat([_sdpa(*head, lengths, scale) for head in by_head], dim=1)
    return out.reshape(query.shape)


def _sdpa(query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float) -> Tensor:
    counts = lengths.tolist()
    filled = min(keys.shape[2], max(counts))
    mask = None if min(counts) >= filled else torch.arange(filled) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(
        query, keys[:, :, :filled], values[:, :, :filled], mask, scale=scale
    )
