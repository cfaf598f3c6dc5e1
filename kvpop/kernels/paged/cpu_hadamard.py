"""Multiplying by `hadamard`'s matrix as compiled code: in place, with sums and differences of pairs."""

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.cpu_vectors import LANES, add, butterflies, load, store, subtract


@inlined
def transform_vectors(vectors: np.ndarray, order: int) -> None:
    """Transform each of `vectors`, which are from `new_vectors`. `order` is their `hadamard_order`."""
    tile = vectors.reshape(-1, LANES)
    for row in range(len(tile)):
        store(tile, row, butterflies(load(tile, row), order))
    if order > LANES:
        transform_lanes(tile, order // LANES)


@compiled
def transform_lanes(tile: np.ndarray, order: int) -> None:
    """Transform the vector in each lane of `tile` `[D, LANES]`."""
    distance = 1
    while distance < order:
        for row in range(len(tile)):
            if not row & distance:
                first = load(tile, row)
                second = load(tile, row + distance)
                store(tile, row, add(first, second))
                store(tile, row + distance, subtract(first, second))
        distance *= 2
