"""`Smoothing` as compiled code. A `table` is one head's, `[4, D]`."""

import numpy as np

from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.paged.smoothing import AMPLITUDE, FACTOR, PHASE, REVOLUTION, STEP

_RADIANS = np.float32(2 * np.pi / REVOLUTION)
_RIGHT_ANGLE = np.float32(np.pi / 2)


@compiled
def write_centre(table: np.ndarray, position: int, out: np.ndarray) -> None:
    """Write the centre at `position` to the first D numbers of `out`."""
    for dim in range(table.shape[1]):
        phase = np.int32(np.int32(table[PHASE, dim]) + position * np.int32(table[STEP, dim]))
        # The cosine as the series of a sine, since the compiler vectorises no call to `cos`.
        angle = _RIGHT_ANGLE - abs(np.float32(phase)) * _RADIANS
        series = np.float32(1)
        for term in (10, 8, 6, 4, 2):
            series = np.float32(1) - series * (angle * angle) * np.float32(1 / (term * (term + 1)))
        out[dim] = table[AMPLITUDE, dim] * angle * series


@compiled
def smooth(table: np.ndarray, position: int, key: np.ndarray) -> None:
    """Do `Smoothing.smoothed` in place, on an fp32 `key`."""
    centre = np.empty(table.shape[1], np.float32)
    write_centre(table, position, centre)
    for dim in range(len(centre)):
        key[dim] = (key[dim] - centre[dim]) * table[FACTOR, dim]


@compiled
def divide_by_factors(table: np.ndarray, queries: np.ndarray) -> None:
    """Divide fp32 `queries` `[n, D]` in place."""
    for row in range(len(queries)):
        for dim in range(table.shape[1]):
            queries[row, dim] /= table[FACTOR, dim]
