"""Triton's view of a call: one head of one request, in place in its page."""

import triton
import triton.language as tl

# These change from call to call or layer to layer, and must not cause a recompilation.
SIZES = ["window", "sliding_window", "delay", "largest", "longest", "heads", "group", "plain"]
SIZES += ["priorities_at", "positions_at", "scales_at", "share", "splits"]


@triton.jit
def request_of(
    requests_ptr: tl.tensor, bounds_ptr: tl.tensor, request: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The request's row of the table, then the head's first slot and its count of slots."""
    row = requests_ptr + request * 5
    start = tl.load(bounds_ptr + head)
    size = tl.load(bounds_ptr + head + 1) - start
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), start, size


@triton.jit
def plain_of(
    head: tl.tensor, start: tl.tensor, size: tl.tensor, plain: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The head's first plain slot in the layer, and their count. `plain` is that count, or 0 if all are."""
    return tl.where(plain > 0, head * plain, start), tl.where(plain > 0, plain, size)


@triton.jit
def field_of(
    memory_ptr: tl.tensor, stride: tl.tensor, page: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    return (memory_ptr + page.to(tl.int64) * stride + offset).to(tl.pointer_type(DTYPE))


@triton.jit
def load_rows(
    base: tl.tensor, rows: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Of vectors `[..., DIM]`: `[rows, BLOCK_D]`, zero where not `wanted`. A dirty slot must never be read."""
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
