"""Future attention on CPU, as one compiled kernel. A task holds a key in each lane, and streams their later queries."""

import numpy as np
import torch
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2, as_fp32_array
from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.cpu_threads import next_task, share_tasks
from kvpop.kernels.cpu_tiles import (
    NO_PEAK,
    ROWS,
    add_products,
    advance_softmax,
    capped,
    lane_numbers,
    new_tiles,
    pieces_of,
    to_lanes,
)
from kvpop.kernels.cpu_vectors import LANES, add, load, store, where_less


def future_attention(
    query: Tensor,
    keys: Tensor,
    lse: Tensor,
    scale: float,
    window: int,
    sliding_window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The CPU path of `kvpop.kernels.future_attention`."""
    length = keys.shape[2]
    sliding_window = length if sliding_window is None else min(sliding_window, length)
    masses = torch.full(lse.shape, -torch.inf, dtype=torch.float32)
    if window < sliding_window:
        arrays = (as_fp32_array(tensor.flatten(0, 1)) for tensor in (query, keys, lse, masses))
        settings = float(scale), (softcap or 0) / LN_2, window, sliding_window
        share_tasks(_stream, *arrays, *settings, logits=lse.numel() * (sliding_window - window))
    return masses


@compiled
def _stream(
    counter: np.ndarray,
    query: np.ndarray,
    keys: np.ndarray,
    lse: np.ndarray,
    masses: np.ndarray,
    scale: float,
    softcap: float,
    window: int,
    sliding_window: int,
) -> None:
    """`query` is `[b * Hq, N, D]` and `keys` `[b * H, N, D]`; `lse` and `masses` are `[b * Hq, N]`."""
    heads, length, dim = query.shape
    blocks = pieces_of(length - window)
    group = heads // len(keys)
    lanes = lane_numbers()
    own_keys = new_tiles(1, dim)[0]
    terms = new_tiles(1, ROWS)[0]
    logits = new_tiles(1, ROWS)[0]
    peak = new_tiles(1, 1)[0]
    total = new_tiles(1, 1)[0]
    while True:
        head, block = divmod(next_task(counter), blocks)
        if head >= heads:
            return
        first = block * LANES
        stop = min((block + 1) * LANES, length - window)
        to_lanes(own_keys, keys[head // group, first:stop], scale / LN_2)
        peak[:] = NO_PEAK
        total[:] = 0
        stop_query = min(length, stop - 1 + sliding_window)
        for first_query in range(first + window, stop_query, ROWS):
            count = min(ROWS, stop_query - first_query)
            for row in range(count):
                # The age of the key in lane 0, which is the oldest.
                age = first_query + row - first
                offset = lse[head, first_query + row] * (-1 / LN_2)
                old_enough = where_less(age - window, lanes, -np.inf, offset)
                store(terms, row, where_less(age - sliding_window, lanes, old_enough, -np.inf))
            later = query[head, first_query : first_query + count]
            if softcap:
                logits[:] = 0
                add_products(logits, logits, later, own_keys)
                for row in range(count):
                    store(terms, row, add(load(terms, row), capped(load(logits, row), softcap)))
            else:
                add_products(terms, terms, later, own_keys)
            advance_softmax(terms[:count], peak, total, 0)
        for lane in range(stop - first):
            masses[head, first + lane] = peak[0, lane] * LN_2 + np.log(total[0, lane])
