"""Sparse attention's forward pass on CPU, as one compiled kernel. A task is one block of one KV head."""

import numpy as np

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.cpu_threads import next_task
from kvpop.kernels.cpu_tiles import (
    NO_PEAK,
    ROWS,
    add_products,
    advance_softmax,
    from_lanes,
    new_tiles,
    pieces_of,
    scale_rows,
    to_lanes,
)
from kvpop.kernels.cpu_vectors import LANES, divide, load
from kvpop.kernels.sparse.cpu_blocks import Arrays, Block, fill_logits, gather_tile, new_block


@compiled
def attend(counter: np.ndarray, arrays: Arrays, out: np.ndarray, lse: np.ndarray) -> None:
    """Fill `out` `[b * Hq, T, D]` and `lse` `[b * Hq, T]`."""
    blocks = pieces_of(out.shape[1])
    while True:
        head, from_last = divmod(next_task(counter), blocks)
        if head >= len(arrays.keys):
            return
        # Late blocks are the longest, and the last task should be short.
        _attend_block(arrays, new_block(arrays, head, (blocks - 1 - from_last) * LANES), out, lse)


@compiled
def _attend_block(arrays: Arrays, block: Block, out: np.ndarray, lse: np.ndarray) -> None:
    group = len(out) // len(arrays.keys)
    dim = out.shape[2]
    query_tiles = new_tiles(group, dim)
    sums = new_tiles(group, dim)
    logits = new_tiles(1, ROWS)[0]
    peaks = new_tiles(1, group)[0]
    totals = new_tiles(1, group)[0]
    peaks[:] = NO_PEAK
    for member in range(group):
        query = arrays.query[block.head * group + member, block.first : block.stop]
        to_lanes(query_tiles[member], query, arrays.scale / LN_2)

    count = gather_tile(arrays, block, np.int64(0))
    while count:
        for member in range(group):
            fill_logits(logits, arrays, block, count, query_tiles[member])
            scale_rows(sums[member], advance_softmax(logits[:count], peaks, totals, member))
            add_products(sums[member], sums[member], block.values[:count].T, logits)
        count = gather_tile(arrays, block, block.tokens[count - 1] + 1)

    for member in range(group):
        head = block.head * group + member
        scale_rows(sums[member], divide(1, load(totals, member)))
        from_lanes(out[head, block.first : block.stop], sums[member])
        for lane in range(block.stop - block.first):
            lse[head, block.first + lane] = peaks[member, lane] * LN_2 + np.log(totals[member, lane])
