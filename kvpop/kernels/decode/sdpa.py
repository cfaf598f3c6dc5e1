"""Decode attention through SDPA, which both devices' paths build on."""

import torch.nn.functional as F
from torch import Tensor


def folded_sdpa(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    """`[b, Hq, 1, D]`. A group's heads become one KV head's queries, so each key is read once."""
    folded = query.reshape(query.shape[0], keys.shape[1], -1, query.shape[3]).contiguous()
    mask = None if visible is None else visible[:, :, None]
    out = F.scaled_dot_product_attention(folded, keys, values, attn_mask=mask, scale=scale)
    return out.reshape(query.shape)
