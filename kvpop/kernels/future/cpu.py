"""Future attention on CPU: a block of keys streams its later queries, in tiles that stay in cache."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2, cpu_matmul_dtype, cpu_products

_KEY_BLOCK = 128
_QUERY_BLOCK = 512
# exp2() of anything lower is denormal, and slow.
_LOWEST_EXPONENT = -120.0
# Stands for -inf, whose difference from itself is NaN.
_EXCLUDED = -1e30
_EXTRA_COLUMNS = 8


@torch.autocast("cpu", enabled=False)
def future_attention(
    query: Tensor, keys: Tensor, lse: Tensor, scale: float, window: int, horizon: int | None = None
) -> Tensor:
    """The CPU path of `kvpop.kernels.future_attention`."""
    length = keys.shape[2]
    horizon = length if horizon is None else min(horizon, length)
    if window >= horizon:
        return torch.full(lse.shape, -torch.inf, dtype=torch.float32)

    heads, (query, keys) = keys.shape[1], _fold_in_lse(query, keys, lse / scale)
    totals = torch.full((len(keys), query.shape[2], length), -torch.inf, dtype=torch.float32)
    range_bias = functools.cache(functools.partial(_range_bias, window, horizon))
    for first_key in range(0, length - window, _KEY_BLOCK):
        block = slice(first_key, min(first_key + _KEY_BLOCK, length - window))
        stop = min(length, block.stop - 1 + horizon)
        for first_query in range(first_key + window, stop, _QUERY_BLOCK):
            later = query[:, first_query : min(first_query + _QUERY_BLOCK, stop)]
            bias = range_bias(first_query - first_key, later.shape[1], block.stop - block.start)
            tiles = zip(later, keys[:, block], strict=True)
            parts = torch.stack([_log2_mass(*tile, scale, bias) for tile in tiles])
            totals[..., block] = torch.logaddexp2(totals[..., block], parts)
    return totals.mul_(LN_2).unflatten(0, (-1, heads)).flatten(1, 2)


def _log2_mass(query: Tensor, keys: Tensor, scale: float, bias: Tensor | None) -> Tensor:
    """`[G, K]`, from one KV head's `query` `[Q, G, D]` and `keys` `[K, D]`."""
    terms = cpu_products(query.flatten(0, 1), keys).float().unflatten(0, query.shape[:2]).mul_(scale / LN_2)
    if bias is not None:
        terms.add_(bias)
    peak = terms.amax(0)
    return terms.sub_(peak).clamp_(min=_LOWEST_EXPONENT).exp2_().sum(0).log2_().add_(peak)


def _fold_in_lse(query: Tensor, keys: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Widen them to `[b * H, N, G, D + 8]` and `[b * H, N, D + 8]`, so that a product is `query . key - offset`.

    A bf16 product is then rounded after the subtraction, when the terms that matter are near zero and lose
    least. The offset keeps its own precision as the sum of three columns.
    """
    dtype, (batch, heads, length, dim) = cpu_matmul_dtype(query.dtype), keys.shape
    wide = query.new_zeros(batch, heads, length, query.shape[1] // heads, dim + _EXTRA_COLUMNS, dtype=dtype)
    wide[..., :dim] = query.unflatten(1, (heads, -1)).transpose(2, 3)
    offset = offset.unflatten(1, (heads, -1)).mT
    for column in range(dim, dim + 3):
        wide[..., column] = offset
        offset = offset - wide[..., column]
    return wide.flatten(0, 1), F.pad(keys.to(dtype), (0, _EXTRA_COLUMNS), value=-1.0).flatten(0, 1)


def _range_bias(window: int, horizon: int, lead: int, queries: int, keys: int) -> Tensor | None:
    """`[queries, 1, keys]`, which excludes the pairs out of range; None if there are none.

    The first query is `lead` places after the first key.
    """
    if lead - (keys - 1) >= window and lead + queries - 1 < horizon:
        return None
    excluded = torch.full((queries, keys), _EXCLUDED, dtype=torch.float32)
    return excluded.triu(lead - window + 1).add_(excluded.tril(lead - horizon))[:, None]
