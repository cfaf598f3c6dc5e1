"""Which keys each block of queries must gather, listed in plain PyTorch for the Triton kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

# Bounds the [heads, blocks, N] scratch tensors, which would otherwise grow with the square of N.
_CHUNK_ELEMENTS = 1 << 24


class AliveKeys(NamedTuple):
    """The tokens that at least one query of a block sees.

    Attributes:
        tokens: int32 `[b * H, blocks, width]`, ascending. Entries past a block's count hold N.
        counts: int32 `[b * H, blocks]`.
    """

    tokens: Tensor
    counts: Tensor


def alive_keys(ends: Tensor, queries: int, block: int, multiple: int) -> AliveKeys:
    """Index `ends` `[b, H, N]` for the last `queries` tokens, in blocks of `block`.

    The width is the largest count, rounded up to `multiple`. Finding it is the only host sync.
    """
    ends = ends.flatten(0, 1)
    rows, length = ends.shape
    firsts = torch.arange(length - queries, length, block, device=ends.device)
    counts = _count_alive(ends, firsts, block)
    width = -(-int(counts.max()) // multiple) * multiple

    tokens = torch.arange(length, device=ends.device)
    ordinals = torch.arange(1, width + 1, dtype=torch.int32, device=ends.device)
    chunks = []
    for first in firsts[:, None].split(max(1, _CHUNK_ELEMENTS // (rows * length))):
        alive = (ends[:, None] > first) & (tokens < first + block)
        seen = alive.cumsum(-1, dtype=torch.int32).contiguous()
        wanted = ordinals.expand(rows, len(first), width).contiguous()
        chunks.append(torch.searchsorted(seen, wanted, out_int32=True))
    return AliveKeys(torch.cat(chunks, dim=1), counts)


def is_dense(ends: Tensor, queries: int) -> bool:
    """Whether this is plain causal attention over a whole sequence, which needs no index."""
    return queries == ends.shape[-1] and bool((ends >= queries).all())


def _count_alive(ends: Tensor, firsts: Tensor, block: int) -> Tensor:
    """Tokens written by each block's end, less those dead at its start: int32 `[rows, blocks]`."""
    rows, length = ends.shape
    # A token can only count as dead in the blocks that count it as written.
    written = torch.arange(1 - block, length + 1 - block, device=ends.device)
    deaths = torch.zeros(rows, length + 1, dtype=torch.int32, device=ends.device)
    deaths.scatter_add_(1, written.maximum(ends).clamp(0, length), torch.ones_like(ends, dtype=torch.int32))
    return ((firsts + block).clamp(max=length) - deaths.cumsum(-1)[:, firsts]).int().contiguous()
