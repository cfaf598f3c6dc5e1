"""`Quantizer` as compiled code."""

from typing import Any, NamedTuple

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.cpu_rows import new_vectors
from kvpop.kernels.cpu_tiles import pieces_of
from kvpop.kernels.cpu_vectors import (
    load_piece,
    multiply,
    multiply_add,
    store,
    subtract,
    sum_lanes,
    widen,
)
from kvpop.kernels.paged.cpu_hadamard import transform_vectors
from kvpop.kernels.paged.cpu_smoothing import smooth
from kvpop.kernels.paged.quantizer import TINY


class CpuQuantizer(NamedTuple):
    """A layer's `Quantizer`, and where its fields lie. Kernels take None for a layer that has none."""

    codes_at: int
    scales_at: int
    like_codes: np.ndarray  # Empty, as the next; it carries the field's dtype.
    like_scales: np.ndarray
    key_bits: int
    value_bits: int
    order: int  # `hadamard_order`
    smoothing: np.ndarray  # `Smoothing.table`, or empty.
    period: int


@compiled
def quantize(
    quantizer: CpuQuantizer,
    head: int,
    position: int,
    key: np.ndarray,
    value: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Quantize a head's token at `position` into `codes` `[D]` and the bits of `scales` `[2]`."""
    # The key, the value, and the middles of the levels that one of them is rounded to.
    vectors = new_vectors(3, len(key))
    for dim in range(len(key)):
        vectors[0, dim] = widen(key[dim])
        vectors[1, dim] = widen(value[dim])
        codes[dim] = 0
    if len(quantizer.smoothing):
        smooth(quantizer.smoothing[head], position % quantizer.period, vectors[0])
    transform_vectors(vectors[:2], quantizer.order)
    middles = vectors[2]
    for which, (bits, shift) in enumerate(
        ((quantizer.key_bits, quantizer.value_bits), (quantizer.value_bits, 0))
    ):
        vector = vectors[which]
        half = np.float32(1 << bits - 1)
        step = max(np.float32(TINY), _largest_magnitude(vector)) / (half + np.float32(0.5))
        for dim in range(len(key)):
            level = min(half - np.float32(1), max(-half, np.floor(vector[dim] / step)))
            middles[dim] = level + np.float32(0.5)
        for dim in range(len(key)):
            codes[dim] |= np.int32(middles[dim] + half) << shift
        squares = _dot(vectors, which, which)
        overlap = _dot(vectors, which, 2)
        wide = np.int64(
            np.float32(squares / max(overlap, np.float32(TINY)) / quantizer.order).view(np.uint32)
        )
        # To the nearest bf16.
        scales[which] = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16


@inlined
def _largest_magnitude(vector: np.ndarray) -> Any:
    """A float's magnitude is ordered as its bits are, and a maximum of integers vectorises."""
    bits = vector.view(np.int32)
    largest = np.int32(0)
    for dim in range(len(bits)):
        largest = max(largest, np.int32(bits[dim] & 0x7FFFFFFF))
    return np.int32(largest).view(np.float32)


@inlined
def _dot(vectors: np.ndarray, left: int, right: int) -> Any:
    """Multiply two rows of `vectors`."""
    total = multiply(0, 0)
    for piece in range(pieces_of(vectors.shape[1])):
        total = multiply_add(
            load_piece(vectors, left, piece, None), load_piece(vectors, right, piece, None), total
        )
    return sum_lanes(total)


@inlined
def dequantize(
    quantizer: CpuQuantizer,
    codes: np.ndarray,
    scales: np.ndarray,
    slot: int,
    keys: np.ndarray,
    values: np.ndarray,
    row: int,
) -> None:
    """Decode a `slot` into a `row` of `keys` and `values`, which still lack the Hadamard transform."""
    key_mask, value_mask = masks(quantizer)
    key_scale = widen(scales[np.uintp(slot), 0]) / np.float32(value_mask + 1)
    value_scale = widen(scales[np.uintp(slot), 1])
    pieces = pieces_of(codes.shape[1])
    for piece in range(pieces):
        key = subtract(load_piece(codes, slot, piece, key_mask), np.float32(key_mask) / np.float32(2))
        value = subtract(load_piece(codes, slot, piece, value_mask), np.float32(value_mask) / np.float32(2))
        store(keys, row * pieces + piece, multiply(key, key_scale))
        store(values, row * pieces + piece, multiply(value, value_scale))


@inlined
def masks(quantizer: CpuQuantizer) -> tuple[int, int]:
    """Return the key's and the value's bits in a code. A key is read unshifted, so it comes too large by a factor."""
    return (1 << quantizer.key_bits) - 1 << quantizer.value_bits, (1 << quantizer.value_bits) - 1
