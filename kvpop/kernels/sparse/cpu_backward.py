"""Sparse attention's backward pass on CPU, as one compiled kernel, which recomputes each tile's probabilities.

Many blocks add to one token's gradients. So a head's blocks are dealt out to a few tasks, each with sums of its
own, and the result does not depend on which thread comes first.
"""

from typing import NamedTuple

import numpy as np

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.cpu_threads import next_task
from kvpop.kernels.cpu_tiles import (
    ROWS,
    add_products,
    exp2,
    from_lanes,
    log2_sigmoid,
    new_tiles,
    pieces_of,
    scale_rows,
    to_lanes,
)
from kvpop.kernels.cpu_vectors import LANES, add, load, multiply, store, subtract
from kvpop.kernels.sparse.cpu_blocks import Arrays, Block, fill_logits, gather_tile, margins, new_block


class Upstream(NamedTuple):
    """`grad_out` is `[b * Hq, T, D]`, the others `[b * Hq, T]`."""

    lse: np.ndarray
    grad_out: np.ndarray
    baseline: np.ndarray


class Sums(NamedTuple):
    """Gradients, shaped like their `Arrays`; the tokens' have a first axis of tasks. Empty if not wanted."""

    query: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    priorities: np.ndarray
    cutoffs: np.ndarray


@compiled
def differentiate(counter: np.ndarray, arrays: Arrays, upstream: Upstream, sums: Sums, parts: int) -> None:
    """Add to `sums`, with `parts` tasks for each KV head."""
    while True:
        head, part = divmod(next_task(counter), parts)
        if head >= len(arrays.keys):
            return
        for first in range(part * LANES, arrays.query.shape[1], parts * LANES):
            _differentiate_block(arrays, new_block(arrays, head, first), upstream, sums, part)


@compiled
def _differentiate_block(arrays: Arrays, block: Block, upstream: Upstream, sums: Sums, part: int) -> None:
    group = len(arrays.query) // len(arrays.keys)
    dim = arrays.query.shape[2]
    query_tiles = new_tiles(group, dim)
    grad_out = new_tiles(group, dim)
    grad_query = new_tiles(group, dim)
    lse = new_tiles(1, group)[0]
    baseline = new_tiles(1, group)[0]
    # A lane without a query gives no probability.
    lse[:] = np.inf
    heads = slice(block.head * group, (block.head + 1) * group)
    for member, head in enumerate(range(heads.start, heads.stop)):
        to_lanes(query_tiles[member], arrays.query[head, block.first : block.stop], arrays.scale / LN_2)
        to_lanes(grad_out[member], upstream.grad_out[head, block.first : block.stop], 1.0)
        for lane in range(block.stop - block.first):
            lse[member, lane] = upstream.lse[head, block.first + lane] / LN_2
            baseline[member, lane] = upstream.baseline[head, block.first + lane]
    query_dims = _dims_in_lanes(arrays.query[heads], block, arrays.scale)
    grad_out_dims = _dims_in_lanes(upstream.grad_out[heads], block, 1.0)
    probabilities = new_tiles(group, ROWS)
    grad_logits = new_tiles(group, ROWS)
    grad_products = new_tiles(group, ROWS) if arrays.softcap else grad_logits

    count = gather_tile(arrays, block, np.int64(0))
    while count:
        for member in range(group):
            weights = probabilities[member]
            grads = grad_logits[member]
            for row in range(count):
                store(grads, row, subtract(0, load(baseline, member)))
            add_products(grads, grads, block.values[:count], grad_out[member])
            fill_logits(weights, arrays, block, count, query_tiles[member])
            for row in range(count):
                store(weights, row, exp2(subtract(load(weights, row), load(lse, member))))
                store(grads, row, multiply(load(grads, row), load(weights, row)))
            for row in range(count if arrays.softcap else 0):
                store(grad_products[member], row, multiply(load(grads, row), load(block.slopes, row)))
            if len(sums.query):
                add_products(
                    grad_query[member], grad_query[member], block.keys[:count].T, grad_products[member]
                )
        if len(sums.keys):
            _add_to_tokens(sums.keys[part, block.head], block.tokens[:count], grad_products, query_dims)
        if len(sums.values):
            _add_to_tokens(sums.values[part, block.head], block.tokens[:count], probabilities, grad_out_dims)
        if len(sums.priorities):
            _add_to_gates(
                sums.priorities[part, block.head], sums.cutoffs[block.head], arrays, block, grad_logits, count
            )
        count = gather_tile(arrays, block, block.tokens[count - 1] + 1)

    if len(sums.query):
        for member in range(group):
            scale_rows(grad_query[member], arrays.scale)
            from_lanes(sums.query[heads.start + member, block.first : block.stop], grad_query[member])


@compiled
def _dims_in_lanes(vectors: np.ndarray, block: Block, factor: float) -> np.ndarray:
    """The block's part of `vectors` `[G, T, D]`, cut along D: `[pieces, G, LANES queries, LANES]`."""
    group, _, dim = vectors.shape
    pieces = pieces_of(dim)
    tiles = new_tiles(pieces * group, LANES).reshape(pieces, group, LANES, LANES)
    for piece, member, query in np.ndindex(pieces, group, block.stop - block.first):
        source = vectors[member, block.first + query, piece * LANES : (piece + 1) * LANES]
        for lane in range(len(source)):
            tiles[piece, member, query, lane] = source[lane] * np.float32(factor)
    return tiles


@compiled
def _add_to_tokens(sums: np.ndarray, tokens: np.ndarray, weights: np.ndarray, vectors: np.ndarray) -> None:
    """Add to `sums` `[N, D]` the `vectors` from `_dims_in_lanes`, mixed by `weights` `[G, ROWS, LANES]`."""
    for piece in range(len(vectors)):
        mixed = new_tiles(1, len(tokens))[0]
        for member in range(len(weights)):
            add_products(mixed, mixed, weights[member, : len(tokens)], vectors[piece, member])
        for row, token in enumerate(tokens):
            own = sums[token, piece * LANES : (piece + 1) * LANES]
            for lane in range(len(own)):
                own[lane] += mixed[row, lane]


@compiled
def _add_to_gates(
    priorities: np.ndarray,
    cutoffs: np.ndarray,
    arrays: Arrays,
    block: Block,
    grad_logits: np.ndarray,
    count: int,
) -> None:
    """Add to one head's gradients, `priorities` `[N]` and `cutoffs` `[T]`."""
    grad_margins = new_tiles(1, count)[0]
    of_queries = cutoffs[block.first : block.stop]
    for row, token in enumerate(block.tokens[:count]):
        grad_bias = load(grad_logits[0], row)
        for member in range(1, len(grad_logits)):
            grad_bias = add(grad_bias, load(grad_logits[member], row))
        slope = exp2(log2_sigmoid(subtract(0, margins(arrays, block, token))))
        store(grad_margins, row, multiply(grad_bias, slope))
        priorities[token] += grad_margins[row].sum()
        for lane in range(len(of_queries)):
            of_queries[lane] -= grad_margins[row, lane]
