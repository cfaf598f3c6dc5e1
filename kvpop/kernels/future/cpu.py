"""Future attention on CPU: a block of keys streams its later queries, in tiles that stay in cache."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2, cpu_matmul_dtype, cpu_products
from kvpop.kernels.cpu_softmax import NO_PEAK, add_columns
from kvpop.kernels.cpu_threads import for_each

# Near square: without AVX-512, oneDNN multiplies tall tiles at half the speed.
_QUERY_BLOCK = 128
_KEY_BLOCK = 512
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

    dtype, (query, keys) = cpu_matmul_dtype(query.dtype), _fold_in_lse(query, keys, lse / scale)
    peaks = torch.full((len(keys), query.shape[2], length), NO_PEAK, dtype=torch.float32)
    totals = torch.zeros_like(peaks)

    def stream(task: tuple[int, int]) -> None:
        first_key, row = task
        stop_key = min(first_key + _KEY_BLOCK, length - window)
        stop_query = min(length, stop_key - 1 + horizon)
        for first_query in range(first_key + window, stop_query, _QUERY_BLOCK):
            later = np.arange(first_query, min(first_query + _QUERY_BLOCK, stop_query))
            # The first key in each query's range, and the one after its last.
            spans = (later[:, None] + 1 - (horizon, window)).clip(first_key, stop_key)
            start, asking = spans[0, 0], query[row, first_query : later[-1] + 1]
            logits = cpu_products(asking.flatten(0, 1).to(dtype), keys[row, start : spans[-1, 1]].to(dtype))
            grouped = logits.float().unflatten(0, asking.shape[:2]).numpy()
            add_columns(grouped, scale / LN_2, spans - start, peaks[row].numpy(), totals[row].numpy(), start)

    tasks = list(product(range(0, length - window, _KEY_BLOCK), range(len(keys))))
    for_each(stream, tasks, lse.numel() * (horizon - window))
    return totals.log2_().add_(peaks).mul_(LN_2).view(lse.shape)


def _fold_in_lse(query: Tensor, keys: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Widen them to `[b * H, N, G, D + 8]` and `[b * H, N, D + 8]`, so that a product is `query . key - offset`.

    A bf16 product is then rounded after the subtraction, when the terms that matter are near zero and lose
    least. The offset keeps its own precision as the sum of three columns.
    """
    batch, heads, length, dim = keys.shape
    # fp16 lacks the range for the offset.
    dtype = torch.bfloat16 if query.dtype == torch.bfloat16 else torch.float32
    wide = query.new_zeros(batch, heads, length, query.shape[1] // heads, dim + _EXTRA_COLUMNS, dtype=dtype)
    wide[..., :dim] = query.unflatten(1, (heads, -1)).transpose(2, 3)
    offset = offset.unflatten(1, (heads, -1)).mT
    for column in range(dim, dim + 3):
        wide[..., column] = offset
        offset = offset - wide[..., column]
    return wide.flatten(0, 1), F.pad(keys.to(dtype), (0, _EXTRA_COLUMNS), value=-1.0).flatten(0, 1)
