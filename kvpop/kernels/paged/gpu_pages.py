"""Triton's view of a call: one head of one request, in place in its page."""

import triton
import triton.language as tl

# These change from call to call or layer to layer, and must not cause a recompilation.
SIZES = ["window", "horizon", "delay", "largest", "longest", "heads", "group"]


@triton.jit
def request_of(
    requests_ptr: tl.tensor, bounds_ptr: tl.tensor, request: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The request's row of the table, then the head's first slot and its count of slots."""
    row, start = requests_ptr + request * 5, tl.load(bounds_ptr + head)
    size = tl.load(bounds_ptr + head + 1) - start
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), start, size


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
        base + rows[:, None].to(tl.int64) * DIM + dims, mask=wanted[:, None] & (dims < DIM), other=0.0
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


@triton.jit(do_not_specialize=SIZES)
def write_kernel(
    memory_ptr: tl.tensor,
    stride: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    positions_at: tl.tensor,
    bounds_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    window: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    RING: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Bring a block of keys and values in line with their positions. The ring goes last: the others copy from it."""
    request, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    page, first, count, seen, _protected, start, size = request_of(requests_ptr, bounds_ptr, request, head)
    if count == 0:
        return
    slots = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK) + (0 if RING else window)
    positions = field_of(memory_ptr, stride, page, positions_at, tl.int32) + start
    position = tl.load(positions + slots, mask=slots < (window if RING else size), other=-1)
    new = position >= seen
    moved = (slots >= window) & (position >= tl.maximum(seen - window, 0)) & ~new
    tokens, ring = (first + position - seen) * heads + head, start + tl.maximum(position, 0) % window
    for values in tl.static_range(2):
        source = values_ptr if values else keys_ptr
        held = field_of(memory_ptr, stride, page, values_at if values else keys_at, source.dtype.element_ty)
        vectors = tl.where(
            new[:, None],
            load_rows(source, tokens, new, DIM, BLOCK_D),
            load_rows(held, ring, moved, DIM, BLOCK_D),
        )
        store_rows(held, start + slots, new | moved, vectors, DIM, BLOCK_D)
