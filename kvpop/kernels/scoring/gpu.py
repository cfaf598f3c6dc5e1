"""What scorers compute for each token on its own. Results are `[H, T, ...]`, and all sums are in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpop.kernels.gpu_tiles import padded_size
from kvpop.kernels.launching import launch
from kvpop.kernels.paged.arguments import PagedLayer
from kvpop.kernels.paged.gpu import by_token
from kvpop.kernels.paged.gpu_pages import (
    FULL_PRECISION_TIER,
    PAGE,
    SEEN,
    SIZES,
    column_of,
    load_rows,
    segment_of,
)
from kvpop.kernels.paged.requests import Requests

_TOKENS = 32
_COLUMNS = 32
_NORMED_TOKENS = 16
_PRIORITIES = 512


def hidden_scores(hidden: Tensor, up: Tensor, bias: Tensor, down: Tensor) -> Tensor:
    """Compute `HiddenMlp` for one layer: from `hidden` `[T, C]`, `up` `[C, W]`, `bias` `[W]` and `down` `[W, H]`."""
    width, heads = down.shape
    scores = down.new_empty(heads, len(hidden))
    launch(
        _hidden_kernel,
        (triton.cdiv(len(hidden), _TOKENS),),
        hidden_ptr=hidden.contiguous(),
        up_ptr=up,
        bias_ptr=bias,
        down_ptr=down,
        scores_ptr=scores,
        tokens=len(hidden),
        COLUMNS=len(up),
        WIDTH=width,
        HEADS=heads,
        BLOCK=_TOKENS,
        BLOCK_C=_COLUMNS,
        BLOCK_W=padded_size(width),
        BLOCK_H=padded_size(heads),
    )
    return scores


@triton.jit(do_not_specialize=SIZES)
def _hidden_kernel(
    hidden_ptr: tl.tensor,
    up_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    down_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """The norm is a factor of each token's sums, so one pass over the hidden state serves both."""
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = (token < tokens)[:, None]
    sums = tl.zeros([BLOCK, BLOCK_W], tl.float32)
    squares = tl.zeros([BLOCK, BLOCK_C], tl.float32)
    for offset in range(0, COLUMNS, BLOCK_C):
        columns = offset + tl.arange(0, BLOCK_C)
        pointers = hidden_ptr + token[:, None].to(tl.int64) * COLUMNS + columns[None, :]
        hidden = tl.load(pointers, mask=exists & (columns < COLUMNS)[None, :], other=0.0).to(tl.float32)
        squares += hidden * hidden
        sums += fine_dot(hidden, load_rows(up_ptr, columns, columns < COLUMNS, WIDTH, BLOCK_W))
    units = tl.arange(0, BLOCK_W)
    bias = tl.load(bias_ptr + units, mask=units < WIDTH, other=0.0)
    features = sums / tl.sqrt(tl.sum(squares, 1) / COLUMNS + 1e-6)[:, None] + bias[None, :]
    down = load_rows(down_ptr, units, units < WIDTH, HEADS, BLOCK_H)
    scores = fine_dot(features * tl.sigmoid(features), down)
    heads = tl.arange(0, BLOCK_H)[None, :]
    tl.store(scores_ptr + heads * tokens + token[:, None], scores, mask=exists & (heads < HEADS))


@triton.jit
def fine_dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply fp32 tiles on tensor cores, in three passes, which keeps nearly all of fp32's digits."""
    return tl.dot(left, right, input_precision="tf32x3")


def normed_vectors(
    layer: PagedLayer,
    requests: Requests,
    places: tuple[Tensor, Tensor],
    vectors: dict[str, Tensor],
    width: int,
    delay: int,
) -> Tensor:
    """Compute `normed` for the token `delay` before each one, which may be in the ring: `[H, T, len(vectors) * width]`.

    Args:
        places: Each token's row of `requests`, or -1, and its position.
        vectors: The call's `keys`, `values` or both, `[T, H, D]`. Zeros fill them up to `width`.
    """
    tokens, heads, dim = vectors["values"].shape
    normed = layer.pages.new_empty(heads, tokens, len(vectors) * width, dtype=torch.float32)
    launch(
        _normed_kernel,
        (triton.cdiv(tokens, _NORMED_TOKENS), heads, len(vectors)),
        pages_ptr=layer.pages,
        stride=layer.pages.stride(0),
        keys_at=layer.slots.offsets["keys"],
        values_at=layer.slots.offsets["values"],
        segments_ptr=layer.segments,
        requests_ptr=requests.table,
        owners_ptr=places[0],
        positions_ptr=places[1],
        **by_token("keys", vectors.get("keys", vectors["values"])),
        **by_token("values", vectors["values"]),
        normed_ptr=normed,
        window=layer.slots.window,
        delay=delay,
        tokens=tokens,
        WIDTH=width,
        DIM=dim,
        BLOCK_D=padded_size(width),
        BLOCK=_NORMED_TOKENS,
    )
    return normed


@triton.jit(do_not_specialize=SIZES)
def _normed_kernel(
    pages_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    segments_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    keys_pitch: tl.tensor,
    values_ptr: tl.tensor,
    values_pitch: tl.tensor,
    normed_ptr: tl.tensor,
    window: tl.tensor,
    delay: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program norms a block of one head's keys, or of its values, which come last."""
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1)
    part = tl.program_id(2)
    request = tl.load(owners_ptr + token, mask=token < tokens, other=-1)
    position = tl.load(positions_ptr + token, mask=request >= 0, other=-1) - delay
    page = column_of(requests_ptr, tl.maximum(request, 0), PAGE)
    seen = column_of(requests_ptr, tl.maximum(request, 0), SEEN)
    is_new = position >= seen
    if part == tl.num_programs(2) - 1:
        field_at = values_at.to(tl.int64)
        new = load_rows(values_ptr, (token - delay) * values_pitch + head, is_new, DIM, BLOCK_D)
    else:
        field_at = keys_at.to(tl.int64)
        new = load_rows(keys_ptr, (token - delay) * keys_pitch + head, is_new, DIM, BLOCK_D)

    # The requests' pages differ, so rows count from the first page.
    DTYPE: tl.constexpr = values_ptr.dtype.element_ty
    ring_start, _ = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    fields = (pages_ptr + page.to(tl.int64) * stride + field_at).to(tl.pointer_type(DTYPE))
    ring = fields + (ring_start + tl.maximum(position, 0) % window).to(tl.int64) * DIM
    dims = tl.arange(0, BLOCK_D)[None, :]
    is_old = (position >= 0) & (position < seen)
    old = tl.load(ring[:, None] + dims, mask=is_old[:, None] & (dims < DIM), other=0.0)

    vectors = tl.where(is_new[:, None], new, old).to(tl.float32)
    length = tl.maximum(tl.sqrt(tl.sum(vectors * vectors, 1)), 1e-6)
    rows = (head * tokens + token).to(tl.int64) * tl.num_programs(2) + part
    normed = vectors * (WIDTH**0.5 / length)[:, None]
    tl.store(
        normed_ptr + rows[:, None] * WIDTH + dims, normed, mask=(token < tokens)[:, None] & (dims < WIDTH)
    )


def priorities(
    scores: Tensor,
    positions: Tensor,
    rates: Tensor,
    dtype: torch.dtype,
    delay: int,
    decay_step: int,
    highest_score: float | None,
) -> Tensor:
    """Turn fp32 `scores` `[H, T]` into finite priorities in `dtype`.

    Args:
        rates: fp64 `[H]`: what a priority gains for each `decay_step` of the judged token's position.
        highest_score: If given, lifetimes are exponential, and no score counts for more.
    """
    heads, tokens = scores.shape
    found = scores.new_empty(heads, tokens, dtype=dtype)
    launch(
        _priority_kernel,
        (triton.cdiv(tokens, _PRIORITIES), heads),
        scores_ptr=scores,
        positions_ptr=positions,
        rates_ptr=rates,
        priorities_ptr=found,
        tokens=tokens,
        delay=delay,
        DECAY_STEP=decay_step,
        HIGHEST_SCORE=highest_score,
        LIMIT=torch.finfo(dtype).max,
        BLOCK=_PRIORITIES,
    )
    return found


@triton.jit(do_not_specialize=SIZES)
def _priority_kernel(
    scores_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    priorities_ptr: tl.tensor,
    tokens: tl.tensor,
    delay: tl.tensor,
    DECAY_STEP: tl.constexpr,
    HIGHEST_SCORE: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1)
    worth = tl.load(scores_ptr + head * tokens + token, mask=token < tokens, other=0.0).to(tl.float64)
    if HIGHEST_SCORE is not None:
        worth = tl.exp(tl.where(worth > HIGHEST_SCORE, HIGHEST_SCORE, worth))
    judged = tl.load(positions_ptr + token, mask=token < tokens, other=0) - delay
    priority = worth + (judged // DECAY_STEP).to(tl.float64) * tl.load(rates_ptr + head)
    limit = tl.full([BLOCK], LIMIT, tl.float64)
    # NaN ranks last.
    priority = tl.where(priority > -limit, tl.minimum(priority, limit), -limit)
    pointers = priorities_ptr + head * tokens + token
    tl.store(pointers, priority.to(priorities_ptr.dtype.element_ty), mask=token < tokens)
