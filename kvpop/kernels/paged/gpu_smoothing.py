"""`Smoothing` in Triton. `smoothing_ptr` is the layer's table, or None in a layer that has none."""

import math

import triton
import triton.language as tl

from kvpop.kernels.paged.smoothing import AMPLITUDE, FACTOR, PHASE, REVOLUTION, STEP

_FACTOR = tl.constexpr(FACTOR)
_AMPLITUDE = tl.constexpr(AMPLITUDE)
_PHASE = tl.constexpr(PHASE)
_STEP = tl.constexpr(STEP)
_RADIANS = tl.constexpr(2 * math.pi / REVOLUTION)
_RIGHT_ANGLE = tl.constexpr(math.pi / 2)


@triton.jit
def smoothed_keys(
    keys: tl.tensor,
    positions: tl.tensor,
    smoothing_ptr: tl.tensor,
    head: tl.tensor,
    PERIOD: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Return what is rounded in place of `keys` `[n, BLOCK_D]`, in their dtype."""
    if smoothing_ptr is not None:
        centres = centres_at(positions, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        factors = _row(smoothing_ptr, head, _FACTOR, DIM, BLOCK_D)
        keys = ((keys.to(tl.float32) - centres) * factors).to(keys.dtype)
    return keys


@triton.jit
def unsmoothed_keys(
    keys: tl.tensor,
    positions: tl.tensor,
    smoothing_ptr: tl.tensor,
    head: tl.tensor,
    PERIOD: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Undo `smoothed_keys`, in fp32."""
    if smoothing_ptr is not None:
        centres = centres_at(positions, smoothing_ptr, head, PERIOD, DIM, BLOCK_D)
        keys = keys / _row(smoothing_ptr, head, _FACTOR, DIM, BLOCK_D) + centres
    return keys


@triton.jit
def smoothed_query(
    query: tl.tensor, smoothing_ptr: tl.tensor, head: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Return `query` `[m, BLOCK_D]` divided by the factors, in its dtype."""
    if smoothing_ptr is not None:
        query = (query.to(tl.float32) / _row(smoothing_ptr, head, _FACTOR, DIM, BLOCK_D)).to(query.dtype)
    return query


@triton.jit
def centres_at(
    positions: tl.tensor,
    smoothing_ptr: tl.tensor,
    head: tl.tensor,
    PERIOD: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Return the centres at `positions` `[n]`, as fp32 `[n, BLOCK_D]`."""
    steps = _row(smoothing_ptr, head, _STEP, DIM, BLOCK_D).to(tl.int32)
    phases = _row(smoothing_ptr, head, _PHASE, DIM, BLOCK_D).to(tl.int32)
    phases = phases + (positions % PERIOD).to(tl.int32)[:, None] * steps
    # The cosine as the series of a sine. CUDA's own would keep an array outside the registers.
    angle = _RIGHT_ANGLE - tl.abs(phases.to(tl.float32)) * _RADIANS
    series = tl.full(angle.shape, 1, tl.float32)
    for term in tl.static_range(10, 0, -2):
        series = 1 - series * (angle * angle) * (1 / (term * (term + 1)))
    return _row(smoothing_ptr, head, _AMPLITUDE, DIM, BLOCK_D) * angle * series


@triton.jit
def _row(
    smoothing_ptr: tl.tensor, head: tl.tensor, ROW: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """`[1, BLOCK_D]`. Past DIM a factor is 1, and all else is 0."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(
        smoothing_ptr + (head * 4 + ROW) * DIM + dims, mask=dims < DIM, other=1.0 if ROW == _FACTOR else 0.0
    )
