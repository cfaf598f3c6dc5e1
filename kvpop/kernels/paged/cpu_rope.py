"""`Rope` as compiled code."""

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined


@inlined
def stops_at(position: int, period: int) -> int:
    """Return the first query for which the token at `position` no longer recedes."""
    return position - position % (period // 2) + period


@inlined
def is_odd(position: int, period: int) -> bool:
    return position % period >= period // 2


@compiled
def rotate(vectors: np.ndarray, frequencies: np.ndarray, period: int, query_position: int, kind: int) -> None:
    """Rotate fp32 queries `[n, D]`, all at `query_position`, in place to meet the keys of a `kind`."""
    half = period // 2
    phase = query_position % period
    pairs = len(frequencies)
    shifts = kind % 2 * half + period - 1 - phase if kind >= 2 else period * (kind == 1 and phase < half)
    for pair in range(pairs if shifts else 0):
        angle = shifts * np.float64(frequencies[pair])
        cos = np.cos(angle)
        sin = np.sin(angle)
        for row in range(len(vectors)):
            first = vectors[row, pair]
            second = vectors[row, pair + pairs]
            vectors[row, pair] = first * cos - second * sin
            vectors[row, pair + pairs] = second * cos + first * sin
