"""Decode attention on CPU, where reading the lengths costs nothing."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor | None = None
) -> Tensor:
    """The CPU path of `kvpop.kernels.decode_attention`."""
    counts = lengths.tolist()
    shortest, longest = min(counts), max(counts)

    def attend(queries: Tensor, first: int, stop: int) -> Tensor:
        filled = min(stop - first, longest)
        mask = None if shortest >= filled else torch.arange(filled) < lengths[:, None, None, None]
        held = (vectors.narrow(2, first, filled) for vectors in (keys, values))
        return F.scaled_dot_product_attention(queries, *held, attn_mask=mask, scale=scale)  # type: ignore[misc]

    # A group's heads become one KV head's queries, so each key is read once.
    heads = keys.shape[1] if bounds is None else len(bounds) - 1
    folded = query.reshape(len(query), heads, -1, query.shape[3]).contiguous()
    if bounds is None:
        return attend(folded, 0, keys.shape[2]).reshape(query.shape)
    by_head = zip(folded.split(1, dim=1), pairwise(bounds.tolist()), strict=True)
    return torch.cat([attend(queries, *span) for queries, span in by_head], dim=1).reshape(query.shape)
