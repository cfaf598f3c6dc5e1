"""Decode attention in plain PyTorch."""

import torch
from torch import Tensor


def decode_attention(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Tensor:
    """The twin of `kvpop.kernels.decode_attention`."""
    group = query.shape[1] // keys.shape[1]
    keys, values, visible = (tensor.repeat_interleave(group, dim=1) for tensor in (keys, values, visible))
    logits = (scale * query.float() @ keys.float().mT).masked_fill(~visible[:, :, None], -torch.inf)
    return (logits.softmax(-1) @ values.float()).to(query.dtype)
