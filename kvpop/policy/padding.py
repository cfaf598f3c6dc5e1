"""Where layers differ in their KV heads, policies compute in the largest shape. No slot is ever padded."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from kvpop.policy.base import Tokens


def padded(vectors: Tensor, heads: int, head_dim: int) -> Tensor:
    """Fill `[..., H, T, D]` with zeros, to `[..., heads, T, head_dim]`."""
    more_heads = heads - vectors.shape[-3]
    more_dims = head_dim - vectors.shape[-1]
    return (
        functional.pad(vectors, (0, more_dims, 0, 0, 0, more_heads)) if more_heads or more_dims else vectors
    )


def padded_tokens(tokens: Tokens, heads: int, head_dim: int) -> Tokens:
    """Return new tokens, whose positions are the same in every head, with their keys and values `padded`."""
    return replace(
        tokens,
        keys=padded(tokens.keys, heads, head_dim),
        values=padded(tokens.values, heads, head_dim),
        positions=tokens.positions[:, :1].expand(-1, heads, -1),
    )


def stacked_scores(layers: Sequence[Tensor]) -> Tensor:
    """Stack each layer's `[b, H, T]`, with zeros for the heads that it has fewer than others."""
    heads = max(scores.shape[1] for scores in layers)
    return torch.stack([padded(scores[..., None], heads, 1)[..., 0] for scores in layers])
