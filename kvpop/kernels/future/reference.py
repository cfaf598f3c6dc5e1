"""Future attention from the full matrix of logits, in plain PyTorch."""

import torch
from torch import Tensor

from kvpop.kernels.arithmetic import soft_capped


@torch.no_grad()
def future_attention(
    query: Tensor,
    keys: Tensor,
    lse: Tensor,
    scale: float,
    window: int,
    sliding_window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The twin of `kvpop.kernels.future_attention`."""
    keys = keys.float().repeat_interleave(query.shape[1] // keys.shape[1], dim=1)
    terms = soft_capped(scale * query.float() @ keys.mT, softcap) - lse[..., None]
    tokens = torch.arange(keys.shape[2], device=keys.device)
    distance = tokens[:, None] - tokens
    counted = (distance >= window) & (distance < (len(tokens) if sliding_window is None else sliding_window))
    return terms.masked_fill(~counted, -torch.inf).logsumexp(-2)
