"""The running top-k, one query at a time in plain PyTorch."""

import torch
from torch import Tensor

from kvpop.kernels.topk.ranking import TopK, each_head
from kvpop.kernels.topk.unevicted import ends_without_eviction


def running_topk(
    priorities: Tensor, slots: int | tuple[int, ...], window: int, expiry: Tensor | None = None
) -> TopK:
    """The twin of `kvpop.kernels.running_topk`."""
    ends = ends_without_eviction(priorities, expiry)
    cutoffs = torch.full_like(ends, -1)
    tokens = torch.arange(priorities.shape[-1], device=priorities.device)
    capacity = torch.tensor(each_head(slots, priorities), device=priorities.device) - window
    for now in range(window, len(tokens)):
        held = (tokens <= now - window) & (ends > now)
        overflows = held.sum(-1, keepdim=True) > capacity[:, None]
        dies = overflows & (tokens == _worst(priorities, held)[..., None])
        ends[dies] = now
        held &= ~dies
        cutoffs[..., now] = torch.where(held.sum(-1) == capacity, _worst(priorities, held), -1)
    return TopK(ends, cutoffs)


def _worst(priorities: Tensor, held: Tensor) -> Tensor:
    """The oldest of the held tokens with the lowest priority: `[b, H]`."""
    lowest = priorities.masked_fill(~held, torch.inf).amin(-1, keepdim=True)
    return (held & (priorities == lowest)).int().argmax(-1)
