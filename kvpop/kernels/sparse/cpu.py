"""Sparse attention on CPU, a tile at a time: a few KV heads, a block of queries, the keys alive in it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2, cpu_matmul_dtype, cpu_products
from kvpop.kernels.cpu_softmax import weigh_rows
from kvpop.kernels.cpu_threads import for_each
from kvpop.kernels.sparse.alive import alive_keys, is_dense
from kvpop.kernels.sparse.autograd import Gradients, Inputs, Wanted

_QUERY_BLOCK = 128
# Few distinct widths, because each new bf16 matmul shape compiles a kernel.
_WIDTH_MULTIPLE = 32
# A tile takes as many KV heads as keep its logits near the cache's size.
_TILE_LOGITS = 1 << 20
# From this many logits for one KV head, separate matmuls beat the fused flash op.
_LARGE_LOGITS = 1 << 17
# And from this length they do even where nothing is evicted.
_LONG_DENSE = 2048
# Denormals slow exp() and matmul many times over, so probabilities below exp(-40) count as zero.
_NEGLIGIBLE = 40.0
_NEGLIGIBLE_PROBABILITY = 1e-17


class _Tile(NamedTuple):
    """R rows (KV heads, over the batch), Q queries and W gathered keys."""

    rows: slice
    queries: slice
    gathered: Tensor  # [R * W], into the tokens of all rows laid end to end
    bias: Tensor  # [R, 1, Q, W]: the gates, and -inf where a query does not see a key
    margins: Tensor | None  # [R, Q, W]: priority less cutoff, and _NEGLIGIBLE where no gate applies

    def gather(self, tokens: Tensor) -> Tensor:
        """`[b * H * N, D]` to `[R, W, D]`."""
        return tokens.index_select(0, self.gathered).unflatten(0, (len(self.bias), -1))


def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The output `[b, Hq, T, D]` and the LSE `[b, Hq, T]`."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    # The flash op is faster in fp32 than in bf16, and misreads a strided last dimension.
    query, keys, values = (_packed(tensor, torch.float32) for tensor in inputs[:3])
    if inputs.gates is None and query.shape[2] < _LONG_DENSE and is_dense(inputs.ends, query.shape[2]):
        out, lse = flash(query, keys, values, is_causal=True, scale=inputs.scale)
        return out.to(inputs.query.dtype), lse

    out = torch.empty_like(query, dtype=inputs.query.dtype)
    lse = query.new_empty(query.shape[:-1])
    query, out_rows, lse_rows = (_by_row(tensor, inputs) for tensor in (query, out, lse))
    keys, values = keys.flatten(0, 2), values.flatten(0, 2)

    def attend(build: Callable[[], _Tile]) -> None:
        tile = build()
        block = (tile.rows, slice(None), tile.queries)
        vectors = query[block], tile.gather(keys)[:, None], tile.gather(values)[:, None]
        if query.shape[1] * tile.bias[0].numel() < _LARGE_LOGITS:
            out_rows[block], lse_rows[block] = flash(*vectors, attn_mask=tile.bias, scale=inputs.scale)
            return
        for row, head in enumerate(zip(*vectors, tile.bias, strict=True), tile.rows.start):
            out_rows[row, :, tile.queries], lse_rows[row, :, tile.queries] = _attend(inputs.scale, *head)

    tiles, logits = _tiles(inputs)
    for_each(attend, tiles, logits)
    return out, lse


def _attend(scale: float, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """One KV head of a tile: `query` `[G, Q, D]`, `keys` and `values` `[1, W, D]`, `bias` `[1, Q, W]`."""
    logits = cpu_products((query * (scale / LN_2)).flatten(0, 1), keys[0]).unflatten(0, query.shape[:2])
    peak, total = logits.new_empty(2, *logits.shape[:2])
    weigh_rows(logits.numpy(), bias[0].numpy(), peak.numpy(), total.numpy())
    out = cpu_products(logits.flatten(0, 1), values[0].T).view_as(query).div_(total[..., None])
    return out, total.log2_().add_(peak).mul_(LN_2)


def backward(inputs: Inputs, lse: Tensor, grad_out: Tensor, baseline: Tensor, wanted: Wanted) -> Gradients:
    """Recompute each tile's probabilities from fp32 logits; the other products use bf16 where it pays."""
    fast = cpu_matmul_dtype(inputs.query.dtype)
    query, grad_out, lse, baseline = (
        _by_row(tensor, inputs) for tensor in (inputs.query, grad_out, lse[..., None], baseline[..., None])
    )
    keys, values = (_packed(tensor, fast).flatten(0, 2) for tensor in (inputs.keys, inputs.values))
    shapes = (query.shape, keys.shape, values.shape, keys.shape[:1], (len(query), query.shape[2]))
    grads = Gradients(
        *(lse.new_zeros(shape) if want else None for shape, want in zip(shapes, wanted, strict=True))
    )

    for build in _tiles(inputs)[0]:
        tile = build()
        block = (tile.rows, slice(None), tile.queries)
        # The group's heads are folded into the query axis: [R, G * Q, D].
        tile_query, tile_grad_out = (
            _packed(tensor[block], fast).flatten(1, 2) for tensor in (query, grad_out)
        )
        tile_keys = tile.gather(keys)
        logits = torch.bmm(tile_query.float() * inputs.scale, tile_keys.float().mT)
        grouped = logits.unflatten(1, (query.shape[1], -1))
        grouped.add_(tile.bias).sub_(lse[block]).clamp_(min=-_NEGLIGIBLE).mul_(1 / LN_2).exp2_()
        probabilities = torch.threshold_(logits, _NEGLIGIBLE_PROBABILITY, 0.0)
        if grads.values is not None:
            _scatter(grads.values, tile, torch.bmm(probabilities.to(fast).mT, tile_grad_out))

        grad_logits = torch.bmm(tile_grad_out, tile.gather(values).mT).float().view_as(grouped)
        grad_logits.sub_(baseline[block]).mul_(grouped)
        if tile.margins is not None and (wanted.priorities or wanted.cutoffs):
            slopes = torch.threshold_(tile.margins.neg().sigmoid_(), _NEGLIGIBLE_PROBABILITY, 0.0)
            grad_margins = grad_logits.sum(1).mul_(slopes)
            if grads.priorities is not None:
                grads.priorities.index_add_(0, tile.gathered, grad_margins.sum(1).flatten())
            if grads.cutoffs is not None:
                grads.cutoffs[tile.rows, tile.queries] = -grad_margins.sum(2)

        grad_logits = grad_logits.flatten(1, 2).to(fast)
        if grads.query is not None:
            grads.query[block] = torch.bmm(grad_logits, tile_keys).unflatten(1, grouped.shape[1:3])
        if grads.keys is not None:
            _scatter(grads.keys, tile, torch.bmm(grad_logits.mT, tile_query))

    for grad in (grads.query, grads.keys):
        if grad is not None:
            grad.mul_(inputs.scale)
    return grads


def _tiles(inputs: Inputs) -> tuple[list[Callable[[], _Tile]], int]:
    """A function that builds each tile, since they do not fit in memory together; and their logits in all."""
    query, _, _, ends, _, gates = inputs
    queries, length, group = query.shape[2], ends.shape[2], query.shape[1] // ends.shape[1]
    alive = alive_keys(ends, queries, _QUERY_BLOCK, _WIDTH_MULTIPLE)
    row_starts = torch.arange(len(alive.tokens))[:, None] * length
    ends = ends.clamp(max=length).int().flatten()
    if gates is not None:
        priorities, cutoffs = gates.priorities.detach().flatten(), gates.cutoffs.detach().flatten(0, 1)

    def build(block: int, rows: slice, width: int) -> _Tile:
        span = slice(block * _QUERY_BLOCK, min(queries, (block + 1) * _QUERY_BLOCK))
        now = range(span.start + length - queries, span.stop + length - queries)
        tokens = alive.tokens[rows, block, :width].contiguous()
        # Padding is masked, but reads a live token, since an empty slot may hold NaN.
        index = tokens.clamp(max=now[-1]) + row_starts[rows]
        if gates is None:
            margins, bias = None, torch.zeros(len(tokens), len(now), width, dtype=torch.float32)
        else:
            margins = (priorities[index][:, None] - cutoffs[rows, span, None]).clamp_(max=_NEGLIGIBLE)
            _fill_outside(margins.numpy(), tokens.numpy(), None, now.start - gates.window, _NEGLIGIBLE)
            bias = F.logsigmoid(margins)
        _fill_outside(bias.numpy(), tokens.numpy(), ends[index].numpy(), now.start, -np.inf)
        return _Tile(rows, span, index.flatten(), bias[:, None], margins)

    tiles: list[Callable[[], _Tile]] = []
    for block, count in enumerate(alive.counts.amax(0).tolist()):
        width = -(-count // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
        step = max(1, _TILE_LOGITS // (group * min(_QUERY_BLOCK, queries - block * _QUERY_BLOCK) * width))
        tiles += [
            partial(build, block, slice(first, first + step), width)
            for first in range(0, len(row_starts), step)
        ]
    return tiles, group * min(queries, _QUERY_BLOCK) * int(alive.counts.sum())


@numba.njit(cache=True, nogil=True)
def _fill_outside(
    tile: np.ndarray, tokens: np.ndarray, ends: np.ndarray | None, first: int, fill: float
) -> None:
    """Fill `tile` `[R, Q, W]` wherever query `first + q` is before a token or past its end; both are `[R, W]`."""
    for row in range(tile.shape[0]):
        for query in range(tile.shape[1]):
            for column in range(tile.shape[2]):
                outside = tokens[row, column] > first + query
                if ends is not None:
                    outside |= ends[row, column] <= first + query
                tile[row, query, column] = np.float32(fill) if outside else tile[row, query, column]


def _packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def _by_row(tensor: Tensor, inputs: Inputs) -> Tensor:
    """`[b, Hq, ...]` to `[b * H, G, ...]`."""
    return tensor.unflatten(1, (inputs.keys.shape[1], -1)).flatten(0, 1)


def _scatter(total: Tensor, tile: _Tile, part: Tensor) -> None:
    """Add `part` `[R, W, D]` to the tile's tokens in `total` `[b * H * N, D]`."""
    total.index_add_(0, tile.gathered, part.flatten(0, 1).float())
