"""`Rope` in Triton. `frequencies_ptr` is None in a layer that has none."""

import math

import triton
import triton.language as tl

from kvpop.kernels.paged.gpu_pages import store_rows
from kvpop.kernels.paged.rope import KINDS

_TURN = tl.constexpr(2 * math.pi)
KIND_COUNT = tl.constexpr(KINDS)


@triton.jit
def store_rotated(
    rotated_ptr: tl.tensor,
    rows: tl.tensor,
    query_ptr: tl.tensor,
    query_rows: tl.tensor,
    wanted: tl.tensor,
    query_positions: tl.tensor,
    frequencies_ptr: tl.tensor,
    PERIOD: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Fill in `rows` of `rotated` `[T * Hq, KINDS - 1, D]`. A chunk's attention has no registers to spare for it."""
    for kind in range(1, KIND_COUNT):
        query = load_rotated(
            query_ptr, query_rows, wanted, query_positions, kind + 0 * rows, True, frequencies_ptr, PERIOD, PAIRS,
            DIM, BLOCK_D,
        )  # fmt: skip
        store_rows(rotated_ptr, rows * (KIND_COUNT - 1) + kind - 1, wanted, query, DIM, BLOCK_D)


@triton.jit
def kind_of(positions: tl.tensor, query_positions: tl.tensor, PERIOD: tl.constexpr) -> tl.tensor:
    """Return `Rope.kinds` for one query, but 0 for all keys until the positions have wrapped round."""
    blocks = (positions.to(tl.uint32) // (PERIOD // 2)).to(tl.int32)
    return (blocks & (query_positions >= PERIOD).to(tl.int32)) + tl.where(
        blocks < query_positions // (PERIOD // 2) - 1, 2, 0
    )


@triton.jit
def while_of_kind(
    since: tl.tensor,
    until: tl.tensor,
    positions: tl.tensor,
    seen: tl.tensor,
    kind: tl.tensor,
    kinds: tl.tensor,
    PERIOD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Narrow each key's range of queries, counted from `seen`, to those for which it is of a `kind`.

    Until the positions have wrapped round, the caller tells only one of the `kinds` apart.
    """
    blocks = (positions.to(tl.uint32) // (PERIOD // 2)).to(tl.int32)
    stopped = blocks * (PERIOD // 2) + PERIOD - seen
    since = tl.where(kind >= 2, tl.maximum(since, stopped), since)
    until = tl.where(kind >= 2, until, tl.minimum(until, stopped))
    return since, tl.where(((blocks ^ kind) & (kinds - 1) & 1) == 0, until, 0)


@triton.jit
def load_rotated(
    query_ptr: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    query_positions: tl.tensor,
    kinds: tl.tensor,
    wrapped: tl.tensor,
    frequencies_ptr: tl.tensor,
    PERIOD: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Load the queries at `query_positions`, each rotated to meet its own of the `kinds` of key."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    vectors = query_ptr + rows[:, None].to(tl.int64) * DIM
    exists = wanted[:, None] & (dims < DIM)
    query = tl.load(vectors + dims, mask=exists, other=0.0)
    if frequencies_ptr is not None:  # noqa: SIM102
        if wrapped:
            half = PERIOD // 2
            phase = query_positions % PERIOD
            shifts = tl.where(
                kinds >= 2, kinds % 2 * half + PERIOD - 1 - phase, tl.where(phase < half, kinds * PERIOD, 0)
            )
            frequencies = tl.load(frequencies_ptr + dims % PAIRS, mask=dims < 2 * PAIRS, other=0.0)
            cos, sin = _cos_sin(shifts[:, None].to(tl.float32) * (frequencies / _TURN))
            seconds = tl.load(vectors + dims + PAIRS, mask=exists & (dims < PAIRS), other=0.0)
            firsts = tl.load(vectors + dims - PAIRS, mask=exists & (dims >= PAIRS), other=0.0)
            partners = firsts.to(tl.float32) - seconds.to(tl.float32)
            query = (query.to(tl.float32) * cos + partners * sin).to(query.dtype)
    return query


@triton.jit
def _cos_sin(revolutions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By their series at half of the angle. CUDA's own would keep an array outside the registers."""
    angle = (revolutions - tl.floor(revolutions + 0.5)) * (_TURN / 2)
    cos = tl.full(angle.shape, 1, tl.float32)
    sin = tl.full(angle.shape, 1, tl.float32)
    for term in tl.static_range(12, 0, -2):
        cos = 1 - cos * (angle * angle) * (1 / (term * (term - 1)))
        sin = 1 - sin * (angle * angle) * (1 / (term * (term + 1)))
    sin *= angle
    return cos * cos - sin * sin, 2 * cos * sin
