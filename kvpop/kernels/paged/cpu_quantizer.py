"""`Quantizer` as compiled code."""

from typing import NamedTuple

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.cpu_rows import new_vectors, times_matrix
from kvpop.kernels.cpu_tiles import pieces_of
from kvpop.kernels.cpu_vectors import load_piece, multiply, store, subtract, widen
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
    hadamard: np.ndarray
    order: int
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
    pair = new_vectors(2, len(key))
    for dim in range(len(key)):
        pair[0, dim] = widen(key[dim])
        pair[1, dim] = widen(value[dim])
        codes[dim] = 0
    if len(quantizer.smoothing):
        smooth(quantizer.smoothing[head], position % quantizer.period, pair[0])
    transformed = times_matrix(pair, quantizer.hadamard)
    for which, (bits, shift) in enumerate(
        ((quantizer.key_bits, quantizer.value_bits), (quantizer.value_bits, 0))
    ):
        vector = transformed[which]
        half = np.float32(1 << bits - 1)
        peak = np.float32(TINY)
        for dim in range(len(key)):
            peak = max(peak, abs(vector[dim]))
        step = peak / (half + np.float32(0.5))
        squares = np.float32(0)
        overlap = np.float32(0)
        for dim in range(len(key)):
            level = min(half - np.float32(1), max(-half, np.floor(vector[dim] / step)))
            squares += vector[dim] * vector[dim]
            overlap += vector[dim] * (level + np.float32(0.5))
            codes[dim] |= np.int32(level + half) << shift
        wide = np.int64(
            np.float32(squares / max(overlap, np.float32(TINY)) / quantizer.order).view(np.uint32)
        )
        # To the nearest bf16.
        scales[which] = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16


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
