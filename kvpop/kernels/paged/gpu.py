"""The paged kernels on CUDA: launches Triton's, whose grids the host knows without reading anything back."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpop.kernels.gpu_tiles import Tiling, Tilings
from kvpop.kernels.paged.arguments import NO_SLIDING_WINDOW, PagedLayer
from kvpop.kernels.paged.gpu_admit import place_kernel, rank_kernel, walk_kernel
from kvpop.kernels.paged.gpu_attend import chunk_kernel, join_kernel, split_kernel
from kvpop.kernels.paged.gpu_rope import rotate_kernel
from kvpop.kernels.paged.gpu_write import enter_kernel, note_kernel, write_kernel
from kvpop.kernels.paged.quantizer import hadamard
from kvpop.kernels.paged.requests import Requests
from kvpop.kernels.paged.rope import KINDS

_CHUNK_TILINGS = Tilings(Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 1))
_QUANTIZED_TILINGS = Tilings(Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 1))
_SMOOTHED_TILINGS = Tilings(Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 1), Tiling(32, 16, 8, 1))
_STEP_TILINGS = Tilings(Tiling(16, 64, 4, 2), Tiling(16, 32, 4, 2), Tiling(16, 32, 4, 1))
_QUANTIZED_STEP_TILINGS = Tilings(Tiling(16, 32, 4, 1), Tiling(16, 32, 4, 1), Tiling(16, 32, 4, 1))
# Several programs share a head's slots in a step, so that a small batch or one large head still fills the card.
_PROGRAMS = 2048
_MOST_SPLITS = 32
_SCANNED = 512
_RANKED = 32
_WRITTEN = 16
# Left to itself, the assembler spills a few values of a quantized step to make room for one more program.
_ALL_REGISTERS = {"maxnreg": 255}
_DTYPES = {torch.uint8: tl.uint8, torch.int16: tl.int16, torch.float32: tl.float32, torch.float64: tl.float64}


def paged_step(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """The CUDA path of `kvpop.kernels.paged_step`."""
    launch = _KernelLauncher(layer, requests, query, keys, values, out)
    with torch.cuda.device_of(query):
        registers = _ALL_REGISTERS if layer.slots.quantizer else {}
        if layer.eviction != "frozen":
            launch(enter_kernel, launch.heads, BLOCK=_SCANNED, **registers)
        rows, heads = launch.heads
        options = (_QUANTIZED_STEP_TILINGS if layer.slots.quantizer else _STEP_TILINGS).options(query)
        options["BLOCK_Q"] = max(16, KINDS * triton.next_power_of_2(query.shape[1] // heads))
        share = _share(rows, layer.slots.sizes, options["BLOCK_K"])
        splits = -(-max(layer.slots.sizes) // share)
        parts = query.new_empty(rows, query.shape[1], splits, query.shape[2], dtype=torch.float32)
        shared = {"parts_ptr": parts, "lse_ptr": parts.new_empty(parts.shape[:3]), "share": share}
        launch(split_kernel, (rows, heads, splits), **shared, **options, **registers)
        launch(join_kernel, (rows, query.shape[1]), **shared, splits=splits, BLOCK_S=_MOST_SPLITS)


def _share(rows: int, sizes: list[int], tile: int) -> int:
    """Return the slots for each program of a step. All get as many, so that the largest head does not finish last."""
    least = max(rows * sum(sizes) / _PROGRAMS, max(sizes) / _MOST_SPLITS)
    return math.ceil(least / tile) * tile


def paged_chunk(
    layer: PagedLayer,
    requests: Requests,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    priorities: Tensor,
    delay: int,
) -> Tensor:
    """The CUDA path of `kvpop.kernels.paged_chunk`."""
    launch = _KernelLauncher(layer, requests, query, keys, values, out)
    largest = max(layer.slots.sizes)
    ends = requests.table.new_zeros(*launch.heads, largest + requests.longest)
    launch.arguments.update(arriving_ptr=priorities.contiguous(), ends_ptr=ends, delay=delay)
    launch.arguments.update(
        born_ptr=ends.new_empty(*launch.heads, largest), new_codes_ptr=None, new_scales_ptr=None
    )
    smooths = launch.arguments["smoothing_ptr"] is not None
    launch.arguments["centres_ptr"] = query.new_empty(*ends.shape, query.shape[2]) if smooths else None
    if layer.slots.quantizer:
        leaving = *launch.heads, requests.longest
        launch.arguments.update(
            new_codes_ptr=ends.new_empty(*leaving, keys.shape[2], dtype=layer.slots.fields["codes"].dtype),
            new_scales_ptr=ends.new_empty(*leaving, 2, dtype=torch.int16),
        )
    with torch.cuda.device_of(query):
        noted = max(largest, requests.longest if layer.slots.quantizer else 0)
        launch(note_kernel, (*launch.heads, triton.cdiv(noted, _WRITTEN)), BLOCK=_WRITTEN, num_warps=8)
        if layer.streams is None and layer.attention.sliding_window is None and layer.eviction == "ranked":
            launch(
                rank_kernel, (*launch.heads, triton.cdiv(ends.shape[2], _RANKED)), BLOCK=_RANKED, num_warps=4
            )
            launch(
                place_kernel, launch.heads, free_ptr=ends.new_empty(*launch.heads, largest), BLOCK=_SCANNED
            )
        else:
            launch(walk_kernel, launch.heads, BLOCK=_SCANNED, num_warps=8)
        rotated = query.new_empty(*query.shape[:2], KINDS - 1, query.shape[2])
        grid = triton.cdiv(requests.longest, _WRITTEN), query.shape[1], len(ends)
        launch(rotate_kernel, grid, rotated_ptr=rotated, BLOCK=_WRITTEN, num_warps=8)
        options = _chunk_tilings(layer).options(query)
        blocks = triton.cdiv(requests.longest, options["BLOCK_Q"])
        launch(chunk_kernel, (blocks, query.shape[1], len(ends)), rotated_ptr=rotated, **options)
        for ring, slots in ((False, largest - layer.slots.window), (True, layer.slots.window)):
            if slots:
                launch(write_kernel, (*launch.heads, triton.cdiv(slots, _WRITTEN)), RING=ring, BLOCK=_WRITTEN)
    return ends[..., largest:]


def _chunk_tilings(layer: PagedLayer) -> Tilings:
    if not layer.slots.quantizer:
        return _CHUNK_TILINGS
    return _SMOOTHED_TILINGS if layer.attention.smoothing else _QUANTIZED_TILINGS


class _KernelLauncher:
    """Hands a kernel those of a call's arguments that it names. A pointer that is None compiles its feature out."""

    def __init__(
        self, layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
    ) -> None:
        self.heads = (len(requests.table), keys.shape[1])
        attention = layer.attention
        quantizer = layer.slots.quantizer
        fields = layer.slots.fields
        rope = attention.rope
        self.arguments: dict[str, Any] = {
            "pages_ptr": layer.pages,
            "stride": layer.pages.stride(0),
            # A layer without a quantizer lacks these fields, and its kernels never read them.
            "codes_at": 0,
            "scales_at": 0,
            **{f"{name}_at": offset for name, offset in layer.slots.offsets.items()},
            "segments_ptr": layer.segments,
            "requests_ptr": requests.table,
            "streams_ptr": layer.streams,
            "sinks_ptr": attention.sink_logits,
            "query_ptr": query.contiguous(),
            "keys_ptr": keys.contiguous(),
            "values_ptr": values.contiguous(),
            "out_ptr": out,
            "window": int(layer.slots.window),
            "sliding_window": min(attention.sliding_window or NO_SLIDING_WINDOW, NO_SLIDING_WINDOW),
            "scale": float(attention.scale),
            "group": query.shape[1] // keys.shape[1],
            "largest": max(layer.slots.sizes),
            "longest": requests.longest,
            "hadamard_ptr": hadamard(keys.shape[2], keys.device, keys.dtype) if quantizer else None,
            "smoothing_ptr": attention.smoothing.table if quantizer and attention.smoothing else None,
            "frequencies_ptr": rope.frequencies if rope else None,
            "PERIOD": attention.period,
            "PAIRS": len(rope.frequencies) if rope else 0,
            "BITS": quantizer.bits if quantizer else 0,
            "CODE": _DTYPES[fields["codes"].dtype] if quantizer else None,
            "PRIORITY": _DTYPES[fields["priorities"].dtype],
            "GATED": layer.eviction == "gated",
            "SOFTCAP": attention.softcap,
            "DIM": query.shape[2],
            "BLOCK_D": max(16, triton.next_power_of_2(query.shape[2])),
        }

    def __call__(self, kernel: Any, grid: tuple[int, ...], **more: Any) -> None:
        kernel[grid](**{name: self.arguments[name] for name in kernel.arg_names if name not in more}, **more)
