"""Future attention on CPU: a block of keys streams its later queries, in tiles that stay in cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpop.kernels.precision import LN_2, cpu_matmul_dtype

_KEY_BLOCK = 128
_QUERY_BLOCK = 512
_TILE_TERMS = 1 << 18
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
    totals = torch.full(lse.shape, -torch.inf, dtype=torch.float32)
    if window >= horizon:
        return totals

    query, keys = _fold_in_lse(query, keys, lse / scale)
    total_rows = totals.flatten(0, 1)
    step = max(1, _TILE_TERMS // (_KEY_BLOCK * _QUERY_BLOCK))
    for first_key in range(0, length - window, _KEY_BLOCK):
        block = slice(first_key, min(first_key + _KEY_BLOCK, length - window))
        stop = min(length, block.stop - 1 + horizon)
        for first_query in range(first_key + window, stop, _QUERY_BLOCK):
            later = slice(first_query, min(first_query + _QUERY_BLOCK, stop))
            bias = _range_bias(block, later, window, horizon)
            for first_row in range(0, len(query), step):
                rows = slice(first_row, first_row + step)
                terms = torch.bmm(keys[rows, block], query[rows, later].mT).float().mul_(scale / LN_2)
                if bias is not None:
                    terms.add_(bias)
                peak = terms.amax(-1, keepdim=True)
                part = (
                    terms.sub_(peak).clamp_(min=_LOWEST_EXPONENT).exp2_().sum(-1).log2_().add_(peak[..., 0])
                )
                total_rows[rows, block] = torch.logaddexp2(total_rows[rows, block], part)
    return totals.mul_(LN_2)


def _fold_in_lse(query: Tensor, keys: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Widen both to `[b * Hq, N, D + 8]`, so that their product is `query . key - offset`.

    A bf16 product is then rounded after the subtraction, when the terms that matter are near zero and lose
    least. The offset keeps its own precision as the sum of three columns.
    """
    dtype, dim, group = cpu_matmul_dtype(query.dtype), query.shape[-1], query.shape[1] // keys.shape[1]
    query = F.pad(query.to(dtype), (0, _EXTRA_COLUMNS))
    for column in range(dim, dim + 3):
        query[..., column] = offset
        offset = offset - query[..., column]
    keys = F.pad(keys.to(dtype), (0, _EXTRA_COLUMNS), value=-1.0).repeat_interleave(group, dim=1)
    return query.flatten(0, 1), keys.flatten(0, 1)


def _range_bias(block: slice, later: slice, window: int, horizon: int) -> Tensor | None:
    """`[keys, queries]`, which excludes the pairs out of range; None if there are none."""
    if later.start - (block.stop - 1) >= window and later.stop - 1 - block.start < horizon:
        return None
    excluded = torch.full(
        (block.stop - block.start, later.stop - later.start), _EXCLUDED, dtype=torch.float32
    )
    lead = later.start - block.start
    return excluded.tril(window - lead - 1).add_(excluded.triu(horizon - lead))
