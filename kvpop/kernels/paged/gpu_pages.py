"""Triton's view of a call: one head of one request, in place in its page."""

import triton
import triton.language as tl

from kvpop.kernels.paged import requests, spec

# Triton's code can read only those globals that are marked as constants.
PAGE = tl.constexpr(requests.PAGE)
START = tl.constexpr(requests.START)
COUNT = tl.constexpr(requests.COUNT)
SEEN = tl.constexpr(requests.SEEN)
PROTECTED = tl.constexpr(requests.PROTECTED)
ALL_TIER = tl.constexpr(spec.ALL_SLOTS)
FULL_PRECISION_TIER = tl.constexpr(spec.FULL_PRECISION_SLOTS)
_QUANTIZED_TIER = tl.constexpr(spec.QUANTIZED_SLOTS)
_COLUMNS = tl.constexpr(requests.COLUMNS)
_TIERS = tl.constexpr(spec.TIERS)
_SEGMENT_COLUMNS = tl.constexpr(spec.SEGMENT_COLUMNS)
_FIRST_ROW = tl.constexpr(spec.FIRST_ROW)
_ROW_COUNT = tl.constexpr(spec.ROW_COUNT)

# These change from call to call or layer to layer, and must not cause a recompilation.
SIZES = ["window", "sliding_window", "delay", "largest", "slot_count", "heads", "group", "share", "splits"]
SIZES += ["priorities_at", "positions_at", "scales_at", "new_ends_at", "new_rows_at", "request_count"]
SIZES += ["tokens", "width", "query_pitch", "keys_pitch", "values_pitch"]
# A table's slice may begin at any address.
SIZES += ["requests_ptr"]
_SEARCHED = tl.constexpr(32)


@triton.jit
def column_of(requests_ptr: tl.tensor, request: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """Load one number of a request's row in `Requests.table`."""
    return tl.load(requests_ptr + request * _COLUMNS + COLUMN)


@triton.jit
def block_of(
    requests_ptr: tl.tensor, request_count: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the request of the program's block of tokens, or -1 for none, and the block's first token in it.

    A request's blocks are numbered from `start // BLOCK + request`. So the grid follows the call's tokens, however
    unevenly the requests share them.
    """
    request = request_count * 0 - 1
    first = request_count * 0
    for offset in range(0, request_count, _SEARCHED):
        rows = offset + tl.arange(0, _SEARCHED)
        start = tl.load(requests_ptr + rows * _COLUMNS + START, mask=rows < request_count, other=0)
        count = tl.load(requests_ptr + rows * _COLUMNS + COUNT, mask=rows < request_count, other=0)
        token = (tl.program_id(0) - start // BLOCK - rows) * BLOCK
        owns = (token >= 0) & (token < count)
        request = tl.maximum(request, tl.max(tl.where(owns, rows, -1), 0))
        first += tl.sum(tl.where(owns, token, 0), 0)
    return request, first


@triton.jit
def segment_of(segments_ptr: tl.tensor, head: tl.tensor, TIER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load a head's first row in the fields of a tier, and its count of rows, from `LayerSlots.segments`."""
    segment = segments_ptr + (head * _TIERS + TIER) * _SEGMENT_COLUMNS
    return tl.load(segment + _FIRST_ROW), tl.load(segment + _ROW_COUNT)


@triton.jit
def quantized_row_zero(segments_ptr: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return what to add to a head's quantized slot for its row. Those slots follow the ones in full precision."""
    first_row, _quantized_size = segment_of(segments_ptr, head, _QUANTIZED_TIER)
    _full_precision_start, full_precision_size = segment_of(segments_ptr, head, FULL_PRECISION_TIER)
    return first_row - full_precision_size


@triton.jit
def field_of(
    pages_ptr: tl.tensor, stride: tl.tensor, page: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    return (pages_ptr + page.to(tl.int64) * stride + offset).to(tl.pointer_type(DTYPE))


@triton.jit
def load_rows(
    base: tl.tensor, rows: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Load vectors of `DIM` numbers as `[rows, BLOCK_D]`, zero where not `wanted`. A dirty slot must never be read."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(
        base + rows[:, None].to(tl.int64) * DIM + dims, mask=wanted[:, None] & (dims < DIM), other=0
    )


@triton.jit
def store_rows(
    base: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    vectors: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    dims = tl.arange(0, BLOCK_D)[None, :]
    pointers = base + rows[:, None].to(tl.int64) * DIM + dims
    tl.store(pointers, vectors.to(base.dtype.element_ty), mask=wanted[:, None] & (dims < DIM))
