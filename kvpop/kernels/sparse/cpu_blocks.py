"""What both passes on CPU do for a block of queries, one to a lane: gather the keys alive in it, a tile at a time."""

from typing import NamedTuple

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.cpu_tiles import ROWS, add_products, capped, lane_numbers, log2_sigmoid, new_tiles
from kvpop.kernels.cpu_vectors import LANES, Vector, add, load, multiply, store, subtract, where_less


class Arrays(NamedTuple):
    """`Inputs` in fp32, with batch and heads on one axis. Without gates, `priorities` and `cutoffs` are empty."""

    query: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    priorities: np.ndarray
    cutoffs: np.ndarray
    ends: np.ndarray
    scale: float
    softcap: float  # in base 2; 0 for none
    window: int


class Block(NamedTuple):
    """The queries from `first` to before `stop` of a KV head. The first of them is token `now`."""

    head: int
    first: int
    stop: int
    now: int
    cutoffs: np.ndarray  # [1, LANES]
    # The tile, which the group's query heads share.
    tokens: np.ndarray  # [ROWS]
    keys: np.ndarray  # [ROWS, D]
    values: np.ndarray  # [ROWS, D]
    bias: np.ndarray  # [ROWS, LANES]: the gates, and -inf where a query does not see a key
    slopes: np.ndarray  # [ROWS, LANES]: the soft cap's, at the logits that were filled in last


@compiled
def new_block(arrays: Arrays, head: int, first: int) -> Block:
    _, length, dim = arrays.keys.shape
    queries = arrays.query.shape[1]
    stop = min(first + LANES, queries)
    cutoffs = new_tiles(1, 1)[0]
    if len(arrays.cutoffs):
        for lane in range(stop - first):
            cutoffs[0, lane] = arrays.cutoffs[head, first + lane]
    tokens = np.empty(ROWS, np.int64)
    vectors = np.empty((2, ROWS, dim), np.float32)
    now = length - queries + first
    tiles = new_tiles(2, ROWS)
    return Block(head, first, stop, now, cutoffs, tokens, vectors[0], vectors[1], tiles[0], tiles[1])


@compiled
def gather_tile(arrays: Arrays, block: Block, start: int) -> int:
    """Fill the block's tile with the alive tokens from `start` on. Returns how many, 0 when none is left."""
    keys = arrays.keys[block.head]
    values = arrays.values[block.head]
    ends = arrays.ends[block.head]
    count = 0
    lanes = lane_numbers()
    for token in range(start, block.now + block.stop - block.first):
        if ends[token] <= block.now:
            continue
        gate = multiply(0, 0)
        if len(arrays.priorities):
            gate = log2_sigmoid(margins(arrays, block, token))
        written = where_less(lanes, token - block.now, -np.inf, gate)
        store(block.bias, count, where_less(lanes, ends[token] - block.now, written, -np.inf))
        block.tokens[count] = token
        for index in range(keys.shape[1]):
            block.keys[count, index] = keys[token, index]
            block.values[count, index] = values[token, index]
        count += 1
        if count == ROWS:
            break
    return count


@compiled
def fill_logits(logits: np.ndarray, arrays: Arrays, block: Block, count: int, query_tile: np.ndarray) -> None:
    """Of the tile's first `count` keys, for one head's scaled queries."""
    if not arrays.softcap:
        add_products(logits, block.bias, block.keys[:count], query_tile)
        return
    logits[:count] = 0
    add_products(logits, logits, block.keys[:count], query_tile)
    for row in range(count):
        bounded = capped(load(logits, row), arrays.softcap)
        store(block.slopes, row, subtract(1, multiply(multiply(bounded, bounded), arrays.softcap**-2.0)))
        store(logits, row, add(bounded, load(block.bias, row)))


@inlined
def margins(arrays: Arrays, block: Block, token: int) -> Vector:
    """The token's priority less each query's cutoff; inf while it is in the window."""
    margin = subtract(arrays.priorities[block.head, token], load(block.cutoffs, 0))
    return where_less(lane_numbers(), token + arrays.window - block.now, np.inf, margin)
