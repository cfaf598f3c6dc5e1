"""Sparse attention as a masked full pass in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpop.kernels.arithmetic import soft_capped
from kvpop.kernels.sparse.gates import Gates


def sparse_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    ends: Tensor,
    scale: float,
    gates: Gates | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The twin of `kvpop.kernels.sparse_attention`."""
    tokens = torch.arange(keys.shape[2], device=keys.device)
    now = tokens[-query.shape[2] :, None]
    grouped = query.float().unflatten(1, (keys.shape[1], -1))
    logits = soft_capped(scale * grouped @ keys.float()[:, :, None].mT, softcap)
    if gates is not None:
        bias = F.logsigmoid(gates.priorities[..., None, :] - gates.cutoffs[..., None])
        logits = logits + torch.where(tokens <= now - gates.window, bias, 0.0)[:, :, None]
    visible = (tokens <= now) & (now < ends[..., None, :])
    logits = logits.masked_fill(~visible[:, :, None], -torch.inf)
    out = logits.softmax(-1) @ values.float()[:, :, None]
    return out.flatten(1, 2).to(query.dtype), logits.logsumexp(-1).flatten(1, 2)
