"""`Rope` in Triton. `frequencies_ptr` is None in a layer that has none."""

import math

import triton
import triton.language as tl

from kvpop.kernels.paged.gpu_pages import SIZES, store_rows
from kvpop.kernels.paged.rope import KINDS

_TURN = tl.constexpr(2 * math.pi)
KIND_COUNT = tl.constexpr(KINDS)


@triton.jit(do_not_specialize=SIZES)
def turn_kernel(
    requests_ptr: tl.tensor,
    query_ptr: tl.tensor,
    turned_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    period: tl.tensor,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill in `turned` `[T, Hq, KINDS - 1, D]` for a chunk past the period. Its attention has no registers to spare."""
    row, asking = requests_ptr + tl.program_id(2) * 5, tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first, count, seen = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    rows = (first + asking) * tl.num_programs(1) + tl.program_id(1)
    for kind in range(1, tl.where(seen + count > period, KIND_COUNT, 1)):
        query = load_turned(
            query_ptr, rows, asking < count, seen + asking, kind, frequencies_ptr, period, PAIRS, DIM, BLOCK_D
        )  # fmt: skip
        store_rows(turned_ptr, rows * (KIND_COUNT - 1) + kind - 1, asking < count, query, DIM, BLOCK_D)


@triton.jit
def of_kind(
    asked: tl.tensor, positions: tl.tensor, period: tl.tensor, kind: tl.tensor, kinds: tl.tensor
) -> tl.tensor:
    """`[queries, keys]`: whether the keys at `positions` are of a `kind` for the queries at `asked`.

    Until the positions have wrapped round, the caller tells only one of the `kinds` apart.
    """
    half = period // 2
    stopped = asked[:, None] - (positions - positions % half)[None, :] >= period
    return (2 * stopped.to(tl.int32) + (positions // half % 2)[None, :]) & (kinds - 1) == kind


@triton.jit
def load_turned(
    query_ptr: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    asked: tl.tensor,
    kind: tl.tensor,
    frequencies_ptr: tl.tensor,
    period: tl.tensor,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """As `load_rows`, for the queries at `asked`, turned to meet the keys of a `kind`."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    vectors, exists = query_ptr + rows[:, None].to(tl.int64) * DIM, wanted[:, None] & (dims < DIM)
    query = tl.load(vectors + dims, mask=exists, other=0.0)
    if frequencies_ptr is not None:  # noqa: SIM102
        if kind > 0:
            half, phase = period // 2, asked % period
            turns = tl.where(
                kind >= 2, kind % 2 * half + period - 1 - phase, tl.where(phase < half, period, 0)
            )
            frequencies = tl.load(frequencies_ptr + dims % PAIRS, mask=dims < 2 * PAIRS, other=0.0)
            cos, sin = _cos_sin(turns[:, None].to(tl.float32) * (frequencies / _TURN))
            seconds = tl.load(vectors + dims + PAIRS, mask=exists & (dims < PAIRS), other=0.0)
            firsts = tl.load(vectors + dims - PAIRS, mask=exists & (dims >= PAIRS), other=0.0)
            partners = firsts.to(tl.float32) - seconds.to(tl.float32)
            query = (query.to(tl.float32) * cos + partners * sin).to(query.dtype)
    return query


@triton.jit
def _cos_sin(revolutions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By their series at half of the angle. CUDA's own would keep an array outside the registers."""
    angle = (revolutions - tl.floor(revolutions + 0.5)) * (_TURN / 2)
    cos, sin = tl.full(angle.shape, 1, tl.float32), tl.full(angle.shape, 1, tl.float32)
    for term in tl.static_range(12, 0, -2):
        cos = 1 - cos * (angle * angle) * (1 / (term * (term - 1)))
        sin = 1 - sin * (angle * angle) * (1 / (term * (term + 1)))
    sin *= angle
    return cos * cos - sin * sin, 2 * cos * sin
