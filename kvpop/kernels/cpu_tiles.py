"""The steps that the CPU's attention kernels share, as compiled code. A tile is `[rows, LANES]`, fp32, in base 2."""

import math

import numpy as np

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.cpu_vectors import (
    LANES,
    Vector,
    add,
    divide,
    load,
    low_bits_as_exponent,
    multiply,
    multiply_add,
    store,
    subtract,
    where_less,
    widen,
)

# A tile of so many rows takes at most half of the L1 cache.
ROWS = 64
# Stands for -inf, whose difference from itself is NaN.
NO_PEAK = -1e30
# Denormals slow a matmul many times over, so weights below this power of two count as zero.
_NEGLIGIBLE = -60.0
# Adding this rounds a float to a whole number, and leaves that number's exponent field in its low bits.
_ROUNDER = 1.5 * 2**23 + 127
_EXP2_SERIES = tuple(LN_2**power / math.factorial(power) for power in range(6, -1, -1))
_ATANH_SERIES = tuple(1 / power for power in range(13, 0, -2))
_CACHE_LINE = 64
_LANE_NUMBERS = np.arange(LANES, dtype=np.float32)[None]


@inlined
def pieces_of(count: int) -> int:
    """The vectors that `count` numbers need."""
    return (count + LANES - 1) // LANES


@compiled
def new_tiles(count: int, rows: int) -> np.ndarray:
    """Zeros, `[count, rows, LANES]`. A load across two cache lines would cost two."""
    size = count * rows * LANES
    padded = np.zeros(size + _CACHE_LINE // 4, np.float32)
    first = -np.intp(padded.ctypes.data) % _CACHE_LINE // 4
    return padded[first : first + size].reshape(count, rows, LANES)


@compiled
def to_lanes(tile: np.ndarray, vectors: np.ndarray, factor: float) -> None:
    """Give each of `vectors` `[at most LANES, D]` a lane of `tile` `[D, LANES]`."""
    for dim in range(len(tile)):
        for lane in range(len(vectors)):
            tile[dim, lane] = widen(vectors[lane, dim]) * np.float32(factor)


@compiled
def from_lanes(vectors: np.ndarray, tile: np.ndarray) -> None:
    for lane in range(len(vectors)):
        for dim in range(len(tile)):
            vectors[lane, dim] = tile[dim, lane]


@inlined
def lane_numbers() -> Vector:
    return load(_LANE_NUMBERS, 0)


@inlined
def scale_rows(tile: np.ndarray, factor: Vector) -> None:
    for row in range(len(tile)):
        store(tile, row, multiply(load(tile, row), factor))


@compiled
def add_products(out: np.ndarray, start: np.ndarray, numbers: np.ndarray, tile: np.ndarray) -> None:
    """`out = start + numbers @ tile`, over as many rows and columns as `numbers` has."""
    last = len(numbers) - 1
    for a in range(0, last + 1, 4):
        # The last row stands in for those that a four lacks.
        b = np.uintp(min(a + 1, last))
        c = np.uintp(min(a + 2, last))
        d = np.uintp(min(a + 3, last))
        sum_a = load(start, a)
        sum_b = load(start, b)
        sum_c = load(start, c)
        sum_d = load(start, d)
        for column in range(numbers.shape[1]):
            vector = load(tile, column)
            sum_a = multiply_add(numbers[np.uintp(a), column], vector, sum_a)
            sum_b = multiply_add(numbers[b, column], vector, sum_b)
            sum_c = multiply_add(numbers[c, column], vector, sum_c)
            sum_d = multiply_add(numbers[d, column], vector, sum_d)
        store(out, a, sum_a)
        store(out, b, sum_b)
        store(out, c, sum_c)
        store(out, d, sum_d)


@inlined
def peak_of(tile: np.ndarray, peak: Vector) -> Vector:
    """Each lane's largest, of the tile and an earlier `peak`. A NaN is passed over; its weight will show it."""
    for row in range(len(tile)):
        peak = where_less(peak, load(tile, row), load(tile, row), peak)
    return peak


@inlined
def advance_softmax(logits: np.ndarray, peaks: np.ndarray, totals: np.ndarray, member: int) -> Vector:
    """Turn `logits` into weights, and fold them into row `member` of the running `peaks` and `totals`.

    Returns the factor by which earlier weights have shrunk.
    """
    old = load(peaks, member)
    total = multiply(0, 0)
    peak = peak_of(logits, old)
    for row in range(len(logits)):
        weight = exp2(subtract(load(logits, row), peak))
        store(logits, row, weight)
        total = add(total, weight)
    shrink = exp2(subtract(old, peak))
    store(peaks, member, peak)
    store(totals, member, multiply_add(load(totals, member), shrink, total))
    return shrink


@inlined
def exp2(exponent: Vector) -> Vector:
    """For exponents up to about 0, to a relative error of 3e-7."""
    rounded = add(exponent, _ROUNDER)
    series = _polynomial(_EXP2_SERIES, subtract(exponent, subtract(rounded, _ROUNDER)))
    return where_less(exponent, _NEGLIGIBLE, 0, multiply(series, low_bits_as_exponent(rounded)))


@inlined
def log2_sigmoid(margin: Vector) -> Vector:
    """Through `log(1 + x) = 2 atanh(x / (2 + x))`. The `margin` is in base e."""
    exponent = multiply(margin, 1 / LN_2)
    odds = exp2(where_less(exponent, 0, exponent, subtract(0, exponent)))
    ratio = divide(odds, add(odds, 2))
    atanh = multiply(ratio, _polynomial(_ATANH_SERIES, multiply(ratio, ratio)))
    return multiply_add(atanh, -2 / LN_2, where_less(exponent, 0, exponent, 0))


@inlined
def capped(logits: Vector, cap: float) -> Vector:
    """`cap * tanh(logits / cap)`."""
    exponent = multiply(logits, 2 / LN_2 / cap)
    odds = exp2(where_less(exponent, 0, exponent, subtract(0, exponent)))
    return multiply(divide(subtract(1, odds), add(1, odds)), where_less(exponent, 0, -cap, cap))


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    total = multiply_add(coefficients[0], x, coefficients[1])
    for coefficient in coefficients[2:]:
        total = multiply_add(total, x, coefficient)
    return total
