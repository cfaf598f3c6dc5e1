"""Sparse attention on CUDA: builds the index, and launches the Triton kernels."""

from typing import Any

import torch
import triton
from torch import Tensor

from kvpop.kernels.gpu_tiles import HOPPER, Tiling, Tilings, capability
from kvpop.kernels.sparse import gpu_flash as flash
from kvpop.kernels.sparse.autograd import Gradients, Inputs, WantedGradients
from kvpop.kernels.sparse.gpu_blocks import alive_keys, is_dense
from kvpop.kernels.sparse.gpu_kernels import SPAN, forward_kernel, key_grad_kernel, query_grad_kernel

# Chosen so that none spills registers in half precision at head dims 64 and 128.
_SMALL = Tiling(32, 32, 8, 1)
_TILINGS = {
    "forward": Tilings(Tiling(128, 64, 8, 2), Tiling(64, 32, 8, 2), _SMALL),
    "query_grad": Tilings(Tiling(128, 32, 8, 3), Tiling(128, 16, 8, 2), _SMALL),
    "key_grad": Tilings(Tiling(64, 32, 8, 2), Tiling(64, 32, 8, 2), _SMALL),
}
# Hopper's tensor cores read their operands from shared memory, which leaves registers for larger tiles.
_HOPPER_TILINGS = {
    "forward": Tilings(Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), _SMALL),
    "query_grad": Tilings(Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 2), _SMALL),
    "key_grad": Tilings(Tiling(32, 128, 8, 2), Tiling(32, 64, 8, 2), _SMALL),
}
# A multiple of every tiling's keys, so that a tile of the index needs no mask.
_WIDTH_MULTIPLE = 128


def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The output `[b, Hq, T, D]` and the LSE `[b, Hq, T]`."""
    query = inputs.query
    batch, heads, queries, _ = query.shape
    dense = is_dense(inputs.ends, queries)
    if dense and flash.serves(inputs):
        return flash.forward(inputs)
    out = query.new_empty(query.shape)
    lse = query.new_empty(query.shape[:-1], dtype=torch.float32)
    options = _options("forward", query)
    with torch.cuda.device_of(query):
        forward_kernel[triton.cdiv(queries, options["BLOCK_Q"]), batch * heads](
            out_ptr=out, lse_ptr=lse, **_shared_arguments(inputs, dense), **options
        )
    return out, lse


def backward(
    inputs: Inputs, lse: Tensor, grad_out: Tensor, baseline: Tensor, wanted: WantedGradients
) -> Gradients:
    """One kernel for the queries' side and one for the keys'; each runs only if it is wanted."""
    query = inputs.query
    keys = inputs.keys
    batch, heads, queries, _ = query.shape
    arguments = _shared_arguments(inputs, is_dense(inputs.ends, queries))
    arguments.update(lse_ptr=lse, grad_out_ptr=grad_out.contiguous(), baseline_ptr=baseline.contiguous())
    grad_query = query.new_empty(query.shape) if wanted.query else None
    grad_keys = lse.new_zeros(keys.shape) if wanted.keys else None
    grad_values = lse.new_zeros(keys.shape) if wanted.values else None
    grad_priorities = lse.new_zeros(keys.shape[:-1]) if wanted.priorities else None
    grad_cutoffs = lse.new_empty(lse.shape) if wanted.cutoffs else None

    with torch.cuda.device_of(query):
        if wanted.query or wanted.cutoffs:
            options = _options("query_grad", query)
            query_grad_kernel[triton.cdiv(queries, options["BLOCK_Q"]), batch * heads](
                grad_query_ptr=grad_query, grad_cutoffs_ptr=grad_cutoffs, **arguments, **options
            )
        if wanted.keys or wanted.values or wanted.priorities:
            options = _options("key_grad", query)
            tiles = triton.cdiv(arguments["width"], options["BLOCK_K"])
            key_grad_kernel[tiles, triton.cdiv(queries, SPAN.value), batch * keys.shape[1]](
                grad_keys_ptr=grad_keys,
                grad_values_ptr=grad_values,
                grad_priorities_ptr=grad_priorities,
                **arguments,
                **options,
            )
    if grad_cutoffs is not None:
        grad_cutoffs = grad_cutoffs.unflatten(1, (keys.shape[1], -1)).sum(2)
    return Gradients(grad_query, grad_keys, grad_values, grad_priorities, grad_cutoffs)


def _shared_arguments(inputs: Inputs, dense: bool) -> dict[str, Any]:
    """What all three kernels take. A pointer that is None compiles its feature out."""
    query, keys, values, ends, scale, gates, softcap = inputs
    queries = query.shape[2]
    length = keys.shape[2]
    alive = None if dense else alive_keys(ends, queries, SPAN.value, _WIDTH_MULTIPLE)
    return {
        "query_ptr": query.contiguous(),
        "keys_ptr": keys.contiguous(),
        "values_ptr": values.contiguous(),
        "ends_ptr": None if alive is None else ends.clamp(max=length).int().contiguous(),
        "alive_ptr": None if alive is None else alive.tokens,
        "counts_ptr": None if alive is None else alive.counts,
        "priorities_ptr": None if gates is None else gates.priorities.contiguous(),
        "cutoffs_ptr": None if gates is None else gates.cutoffs.contiguous(),
        "scale": float(scale),
        "queries": queries,
        "length": length,
        "width": length if alive is None else alive.tokens.shape[-1],
        "group": query.shape[1] // keys.shape[1],
        "window": 0 if gates is None else gates.window,
        "SOFTCAP": softcap,
    }


def _options(kernel: str, query: Tensor) -> dict[str, int]:
    return (_HOPPER_TILINGS if capability(query.device) == HOPPER else _TILINGS)[kernel].options(query)
