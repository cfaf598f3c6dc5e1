"""Random eviction, one query at a time in plain PyTorch."""

import torch
from torch import Tensor

from kvpop.kernels.lifetimes import ends_without_eviction
from kvpop.kernels.random.draws import random_draws


def random_lifetimes(
    positions: Tensor, streams: Tensor, protected: int, slots: int, window: int, expiry: Tensor | None = None
) -> Tensor:
    """The twin of `kvpop.kernels.random_lifetimes`."""
    ends = ends_without_eviction(positions, expiry)
    tokens = torch.arange(positions.shape[-1], device=positions.device)
    for now in range(window, len(tokens)):
        held = (tokens <= now - window) & (ends > now)
        draws = random_draws(streams[:, None], positions[..., now, None], positions)
        draws = torch.where(positions < protected, 2**32 + tokens, draws)
        victim = draws.masked_fill(~held, 2**62).argmin(-1, keepdim=True)
        overflows = held.sum(-1, keepdim=True) > slots - window
        ends[overflows & (tokens == victim)] = now
    return ends
