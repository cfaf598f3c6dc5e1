"""Decode attention as one compiled kernel, which reads each key and value once and takes uneven heads.

A task is one KV head of one row. The lanes run along a vector's dimensions.
"""

import numpy as np
import torch
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.cpu_threads import next_task, share_tasks
from kvpop.kernels.cpu_tiles import exp2, new_tiles, peak_of, pieces_of, scale_rows
from kvpop.kernels.cpu_vectors import (
    LANES,
    add,
    load,
    load_piece,
    multiply,
    multiply_add,
    store,
    subtract,
    sum_lanes,
)

# The group's query heads take turns over so many slots, which stay in the L1 cache meanwhile.
_SLOTS_AT_ONCE = 8


def attend(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor | None
) -> Tensor:
    """`kvpop.kernels.decode_attention` in fp32. Views cost less in numpy than in torch."""
    batch, heads, slots, dim = keys.shape
    edges = np.arange(heads + 1) * slots if bounds is None else bounds.numpy()
    grouped = query.numpy().reshape(batch, len(edges) - 1, -1, dim)
    asking = np.multiply(grouped, np.float32(scale / LN_2), order="C")
    held = (np.ascontiguousarray(vectors.numpy()).reshape(batch, -1, dim) for vectors in (keys, values))
    out = np.empty_like(asking)
    share_tasks(
        _attend, asking, *held, lengths.numpy(), edges, out, logits=batch * heads * slots * out.shape[2]
    )
    return torch.from_numpy(out.reshape(query.shape))


@compiled
def _attend(
    counter: np.ndarray,
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
) -> None:
    """`query` and `out` are `[b, H, G, D]`, `keys` and `values` `[b, all slots, D]`."""
    batch, heads = query.shape[:2]
    while True:
        row, head = divmod(next_task(counter), heads)
        if row >= batch:
            return
        first, stop = bounds[head], min(bounds[head + 1], bounds[head] + lengths[row])
        weights = _logits(query[row, head], keys[row, first:stop])
        for member in range(len(weights)):
            _softmax(weights[member].reshape(-1, LANES))
        _mix(out[row, head], weights, values[row, first:stop])


@compiled
def _logits(query: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`[G, slots]`, padded with -inf to a multiple of `LANES`."""
    logits = new_tiles(len(query), pieces_of(len(keys))).reshape(len(query), -1)
    logits[:, len(keys) :] = -np.inf
    for slot in range(len(keys)):
        for member in range(len(query)):
            terms = multiply(load_piece(query, member, 0), load_piece(keys, slot, 0))
            for piece in range(1, pieces_of(keys.shape[1])):
                terms = multiply_add(load_piece(query, member, piece), load_piece(keys, slot, piece), terms)
            logits[member, slot] = sum_lanes(terms)
    return logits


@compiled
def _softmax(tile: np.ndarray) -> None:
    """In place, over all rows and lanes."""
    peaks, total = new_tiles(1, 1)[0], multiply(0, 0)
    store(peaks, 0, peak_of(tile, load(tile, 0)))
    peak = peaks.max()
    for row in range(len(tile)):
        store(tile, row, exp2(subtract(load(tile, row), peak)))
        total = add(total, load(tile, row))
    scale_rows(tile, 1 / sum_lanes(total))


@compiled
def _mix(out: np.ndarray, weights: np.ndarray, values: np.ndarray) -> None:
    pieces = pieces_of(values.shape[1])
    sums = new_tiles(1, len(out) * pieces)[0]
    for first in range(0, len(values), _SLOTS_AT_ONCE):
        for member in range(len(out)):
            for piece in range(pieces):
                total = load(sums, member * pieces + piece)
                for slot in range(first, min(first + _SLOTS_AT_ONCE, len(values))):
                    total = multiply_add(
                        weights[member, np.uintp(slot)], load_piece(values, slot, piece), total
                    )
                store(sums, member * pieces + piece, total)
    by_member = sums.reshape(len(out), -1)
    for member, dim in np.ndindex(out.shape):
        out[member, dim] = by_member[member, dim]
