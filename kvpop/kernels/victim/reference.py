"""The choice of a slot in plain PyTorch. CUDA runs this too, and `torch.compile` fuses it."""

import torch
from torch import Tensor


def victim_slot(
    priorities: Tensor,
    positions: Tensor,
    now: Tensor,
    protected: Tensor,
    window: int,
    horizon: int | None = None,
) -> Tensor:
    """The twin of `kvpop.kernels.victim_slot`."""
    oldest_visible = 0 if horizon is None else (now - (horizon - 1)).clamp(min=0)
    safe = (positions > now - window) | (positions < protected)
    ranked = priorities.masked_fill(safe, torch.inf).masked_fill_(positions < oldest_visible, -torch.inf)
    better = ranked > ranked.amin(-1, keepdim=True)
    return positions.masked_fill(better, torch.iinfo(positions.dtype).max).argmin(-1, keepdim=True)
