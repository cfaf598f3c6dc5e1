"""Decode attention on CPU, where reading `filled` costs nothing."""

import torch
from torch import Tensor

from kvpop.kernels.decode.sdpa import folded_sdpa


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, filled: Tensor | None = None
) -> Tensor:
    """The CPU path of `kvpop.kernels.decode_attention`."""
    if filled is None or torch.compiler.is_compiling():
        return folded_sdpa(query, keys, values, visible, scale)
    counts = filled.tolist()
    longest = max(counts)
    mask = None if min(counts) == longest else visible[:, :, :longest]
    return folded_sdpa(query, keys[:, :, :longest], values[:, :, :longest], mask, scale)
