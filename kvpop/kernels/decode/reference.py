"""Decode attention in plain PyTorch."""

import torch
from torch import Tensor


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor | None = None
) -> Tensor:
    """The twin of `kvpop.kernels.decode_attention`."""
    if bounds is None:
        bounds = torch.arange(keys.shape[1] + 1, device=keys.device) * keys.shape[2]
    keys, values = keys.flatten(1, 2).float(), values.flatten(1, 2).float()
    slots = torch.arange(keys.shape[1], device=keys.device)
    firsts, stops = bounds[:-1, None], bounds[1:, None]
    visible = (slots >= firsts) & (slots < stops) & (slots < firsts + lengths[:, None, None])
    visible = visible.repeat_interleave(query.shape[1] // len(firsts), dim=1)
    logits = (scale * query[:, :, 0].float() @ keys.mT).masked_fill(~visible, -torch.inf)
    return (logits.softmax(-1) @ values)[:, :, None].to(query.dtype)
