"""What the Triton attention kernels share. They read contiguous tensors as `[rows, tokens, DIM]`."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
# A running maximum starts here and not at -inf, whose difference from a masked logit would be NaN.
LOWEST_PEAK = tl.constexpr(-1e30)
# Left to itself, the assembler spills a few values to make room for one more program.
ALL_REGISTERS = 255
AMPERE = 8
HOPPER = 9


def capability(device: torch.device) -> int:
    """Return a card's major compute capability. The interpreter, on a CPU, takes Hopper's tiles."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else HOPPER


def padded_size(size: int) -> int:
    """Return the least side of a tile that holds `size` and can be multiplied."""
    return max(16, triton.next_power_of_2(size))


class Tiling(NamedTuple):
    """A launch configuration: queries and keys in a tile, warps, and pipeline stages."""

    queries: int
    keys: int
    warps: int
    stages: int


class Tilings(NamedTuple):
    """A kernel's configurations, by head dim in half precision."""

    up_to_64: Tiling
    up_to_128: Tiling
    # Also for all of fp32, whose exact products cannot use tensor cores and need many registers.
    larger: Tiling

    def options(self, query: Tensor) -> dict[str, int]:
        """The launch keywords for a query `[..., D]`."""
        dim = query.shape[-1]
        padded = padded_size(dim)
        if query.element_size() * padded > 512 or capability(query.device) < AMPERE:
            # Only the smallest tile fits the shared memory: of any card for such vectors, and of a T4 for any.
            tiling = self.larger._replace(queries=16, keys=16)
        elif query.element_size() > 2 or padded > 128:
            tiling = self.larger
        else:
            tiling = self.up_to_64 if padded <= 64 else self.up_to_128
        return {
            "DIM": dim,
            "BLOCK_D": padded,
            "BLOCK_Q": tiling.queries,
            "BLOCK_K": tiling.keys,
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
        }


@triton.jit
def locate_vectors(
    base: tl.tensor,
    row: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a row's vectors at `tokens`, and which of them exist: both `[tokens, BLOCK_D]`."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    pointers = base + (row.to(tl.int64) * length + tokens[:, None]) * DIM + dims
    return pointers, (tokens[:, None] < length) & (dims < DIM)


@triton.jit
def load_vectors(
    base: tl.tensor,
    row: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """`[tokens, BLOCK_D]`, zero past the row's length and past DIM."""
    pointers, exists = locate_vectors(base, row, tokens, length, DIM, BLOCK_D)
    return tl.load(pointers, mask=exists, other=0.0)


@triton.jit
def load_scalars(
    base: tl.tensor, row: tl.tensor, tokens: tl.tensor, length: tl.tensor, FILL: tl.constexpr
) -> tl.tensor:
    """A row's entries of a `[rows, length]` tensor, shaped like `tokens`; FILL past its length."""
    return tl.load(base + row.to(tl.int64) * length + tokens, mask=tokens < length, other=FILL)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """An fp32 product of operands in `right`'s dtype. Triton's default would round fp32 ones to TF32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def logits_of(products: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """In base 2."""
    if SOFTCAP is None:
        logits = products * (scale * LOG2_E)
    else:
        logits = (2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
    return logits


@triton.jit
def advance_softmax(
    logits: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Fold a tile of base-2 logits into each row's running peak and total.

    Returns the tile's weights, the factor by which earlier weights shrink, and the new peak and total.
    """
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    return weights, shrink, new_peak, total * shrink + tl.sum(weights, 1)


@triton.jit
def fold_tile(
    products: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a tile of `values`, and their keys' `products` with the queries, to the running sums."""
    logits = logits_of(products, scale, SOFTCAP)
    weights, shrink, peak, total = advance_softmax(tl.where(visible, logits, float("-inf")), peak, total)
    return out * shrink[:, None] + dot(weights, values), peak, total
