"""Softmax over a CPU tile of fp32 logits in base 2, as compiled loops: two passes where torch takes six."""

import math

import numba
import numpy as np

from kvpop.kernels.arithmetic import LN_2

# Stands for -inf, whose difference from itself is NaN.
NO_PEAK = -1e30
# Denormals slow a matmul many times over, so weights below this power of two count as zero.
_NEGLIGIBLE = np.float32(-60)
# Adding this rounds a float to a whole number, and leaves that number's exponent field in its low bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_TAYLOR = tuple(np.float32(LN_2**power / math.factorial(power)) for power in range(6, -1, -1))

# Lets sums be vectorised, without assuming that there is no NaN.
vector_loop = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})


@vector_loop
def weigh_rows(logits: np.ndarray, bias: np.ndarray, peaks: np.ndarray, totals: np.ndarray) -> None:
    """Turn `logits` `[G, Q, W]` into weights relative to each row's peak, and fill `peaks` and `totals` `[G, Q]`.

    `bias` `[Q, W]` is added first, and is in base e.
    """
    for query, member in np.ndindex(logits.shape[1], logits.shape[0]):
        row = logits[member, query]
        peak, total = _add_and_peak(row, bias[query]), np.float32(0)
        for column in range(len(row)):
            row[column] = _exp2(row[column] - peak)
            total += row[column]
        peaks[member, query], totals[member, query] = peak, total


@vector_loop
def add_columns(
    logits: np.ndarray, scale: float, spans: np.ndarray, peaks: np.ndarray, totals: np.ndarray, first: int
) -> None:
    """Fold `scale * logits` `[Q, G, K]` into its columns' running `peaks` and `totals` `[G, N]`, from `first` on.

    Query `q` counts only in the columns from `spans[q, 0]` to before `spans[q, 1]`.
    """
    factor, columns = np.float32(scale), logits.shape[2]
    for member in range(logits.shape[1]):
        old, total = peaks[member, first : first + columns], totals[member, first : first + columns]
        peak = old.copy()
        for query, (start, stop) in enumerate(spans):
            _raise_peaks(peak[start:stop], logits[query, member, start:stop], factor)
        for column in range(columns):
            total[column] *= _exp2(old[column] - peak[column])
            old[column] = peak[column]
        for query, (start, stop) in enumerate(spans):
            _add_weights(total[start:stop], peak[start:stop], logits[query, member, start:stop], factor)


@vector_loop
def _raise_peaks(peaks: np.ndarray, row: np.ndarray, factor: np.float32) -> None:
    for column in range(len(row)):
        term = row[column] * factor
        peaks[column] = term if term > peaks[column] else peaks[column]


@vector_loop
def _add_weights(totals: np.ndarray, peaks: np.ndarray, row: np.ndarray, factor: np.float32) -> None:
    for column in range(len(row)):
        totals[column] += _exp2(row[column] * factor - peaks[column])


# A running maximum is vectorised only if it may ignore NaN. The weights still show one.
@numba.njit(cache=True, nogil=True, fastmath={"nnan", "nsz", "contract"})
def _add_and_peak(row: np.ndarray, bias: np.ndarray) -> np.float32:
    peak = np.float32(NO_PEAK)
    for column in range(len(row)):
        term = row[column] + bias[column] * np.float32(1 / LN_2)
        row[column] = term
        peak = term if term > peak else peak
    return peak


# numba's own exp2() is not vectorised. Reassociation would undo the rounding.
@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _exp2(exponent: np.float32) -> np.float32:
    """For exponents up to about 0, to a relative error of 3e-7."""
    rounded = exponent + _ROUNDER
    fraction, series = exponent - (rounded - _ROUNDER), np.float32(0)
    for coefficient in _TAYLOR:
        series = series * fraction + coefficient
    power = np.int32(np.float32(rounded).view(np.int32) << 23).view(np.float32)
    return np.float32(0) if exponent < _NEGLIGIBLE else series * power
