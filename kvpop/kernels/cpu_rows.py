"""Products of a few fp32 vectors with stored rows `[rows, D]`, as compiled code. The lanes run along a row.

`mask` is as in `load_piece`. Up to four vectors share each load of a row, which may have to be widened or unpacked.
"""

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.cpu_tiles import new_tiles, pieces_of
from kvpop.kernels.cpu_vectors import LANES, load, load_piece, multiply, multiply_add, store, sum_lanes

# Each piece of so many rows is read in turn, while they stay in the L1 cache.
_ROWS_AT_ONCE = 16


@inlined
def new_vectors(count: int, dim: int) -> np.ndarray:
    """Zeros, `[count, dim]` padded to a multiple of `LANES`."""
    return new_tiles(count, pieces_of(dim)).reshape(count, -1)


@inlined
def widen_row(tile: np.ndarray, row: int, rows: np.ndarray, index: int) -> None:
    """Copy one of `rows` to a row of `new_vectors`, which is given as a `tile` `[-1, LANES]`."""
    pieces = pieces_of(rows.shape[1])
    for piece in range(pieces):
        store(tile, row * pieces + piece, load_piece(rows, index, piece, None))


@compiled
def dot_rows(
    out: np.ndarray, at: int, vectors: np.ndarray, rows: np.ndarray, chosen: np.ndarray, mask: int | None
) -> None:
    """`out[:, at:] = vectors @ rows[chosen].T`, for `vectors` from `new_vectors`."""
    tile = vectors.reshape(-1, LANES)
    pieces = pieces_of(rows.shape[1])
    for first in range(0, len(vectors), 4):
        left = len(vectors) - first
        start = first * pieces
        for index in range(len(chosen)):
            a = b = c = d = multiply(0, 0)
            for piece in range(pieces):
                row = load_piece(rows, chosen[index], piece, mask)
                a = multiply_add(load(tile, start + piece), row, a)
                if left > 1:
                    b = multiply_add(load(tile, start + pieces + piece), row, b)
                if left > 2:
                    c = multiply_add(load(tile, start + 2 * pieces + piece), row, c)
                if left > 3:
                    d = multiply_add(load(tile, start + 3 * pieces + piece), row, d)
            column = np.uintp(at + index)
            out[np.uintp(first), column] = sum_lanes(a)
            if left > 1:
                out[np.uintp(first + 1), column] = sum_lanes(b)
            if left > 2:
                out[np.uintp(first + 2), column] = sum_lanes(c)
            if left > 3:
                out[np.uintp(first + 3), column] = sum_lanes(d)


@compiled
def add_rows(
    sums: np.ndarray, weights: np.ndarray, at: int, rows: np.ndarray, chosen: np.ndarray, mask: int | None
) -> None:
    """`sums += weights[:, at:] @ rows[chosen]`, for `sums` from `new_vectors`."""
    tile = sums.reshape(-1, LANES)
    pieces = pieces_of(rows.shape[1])
    last = len(sums) - 1
    for start in range(0, len(chosen), _ROWS_AT_ONCE):
        for first in range(0, len(sums), 4):
            # The last vector stands in for those that a four lacks, and its own sum is stored last.
            a = np.uintp(first)
            b = np.uintp(min(first + 1, last))
            c = np.uintp(min(first + 2, last))
            d = np.uintp(min(first + 3, last))
            for piece in range(pieces):
                at_a = np.intp(a) * pieces + piece
                at_b = np.intp(b) * pieces + piece
                at_c = np.intp(c) * pieces + piece
                at_d = np.intp(d) * pieces + piece
                sum_a = load(tile, at_a)
                sum_b = load(tile, at_b)
                sum_c = load(tile, at_c)
                sum_d = load(tile, at_d)
                for index in range(start, min(start + _ROWS_AT_ONCE, len(chosen))):
                    row = load_piece(rows, chosen[np.uintp(index)], piece, mask)
                    column = np.uintp(at + index)
                    sum_a = multiply_add(weights[a, column], row, sum_a)
                    if b > a:
                        sum_b = multiply_add(weights[b, column], row, sum_b)
                        sum_c = multiply_add(weights[c, column], row, sum_c)
                    if d > c:
                        sum_d = multiply_add(weights[d, column], row, sum_d)
                store(tile, at_d, sum_d)
                store(tile, at_c, sum_c)
                store(tile, at_b, sum_b)
                store(tile, at_a, sum_a)
