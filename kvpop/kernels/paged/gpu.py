"""The paged kernels on CUDA: launches Triton's, whose grids the host knows without reading anything back."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpop.kernels.gpu_tiles import ALL_REGISTERS, HOPPER, Tiling, Tilings, capability, padded_size
from kvpop.kernels.launching import launch
from kvpop.kernels.paged.arguments import NO_SLIDING_WINDOW, PagedLayer
from kvpop.kernels.paged.gpu_admit import place_kernel, walk_kernel
from kvpop.kernels.paged.gpu_chunk import chunk_kernel, list_kernel
from kvpop.kernels.paged.gpu_rank import evict_kernel, standings_kernel
from kvpop.kernels.paged.gpu_stage import stage_new_kernel, stage_old_kernel
from kvpop.kernels.paged.gpu_step import join_kernel, split_kernel
from kvpop.kernels.paged.gpu_write import enter_kernel, write_kernel
from kvpop.kernels.paged.quantizer import hadamard
from kvpop.kernels.paged.requests import Requests
from kvpop.kernels.paged.rope import KINDS

CHUNK_TILINGS = Tilings(Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3), Tiling(32, 32, 8, 1))
# Earlier cards hold the queries in registers, and 32 keys beside them would spill.
_CHUNK_TILINGS_BEFORE_HOPPER = CHUNK_TILINGS._replace(up_to_128=Tiling(128, 16, 8, 3))
_STEP_TILINGS = Tilings(Tiling(16, 64, 4, 2), Tiling(16, 32, 4, 2), Tiling(16, 32, 4, 1))
_QUANTIZED_STEP_TILINGS = Tilings(Tiling(16, 32, 4, 2), Tiling(16, 32, 4, 2), Tiling(16, 32, 4, 1))
# Several programs share a head's slots in a step, so that a small batch or one large head still fills the card.
_PROGRAMS = 2048
_MOST_SPLITS = 32
_SCANNED = 512
_JOINERS = 64
_WRITTEN = 16
# Each request's slots are copied and sorted, so very many requests take turns.
_MOST_SCRATCH_BYTES = 1 << 28
_BYTES_TO_SORT = 32
_DTYPES = {torch.uint8: tl.uint8, torch.int16: tl.int16, torch.float32: tl.float32, torch.float64: tl.float64}


def paged_step(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """The CUDA path of `kvpop.kernels.paged_step`."""
    with torch.cuda.device_of(query):
        _step(_Call(layer, query, keys, values, out, priorities=None, delay=0), requests)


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
    call = _Call(layer, query, keys, values, out, priorities.contiguous(), delay)
    chunks = requests.only_chunks()
    staged_bytes = 2 * sum(layer.slots.sizes) * keys.shape[2] * keys.element_size()
    sorted_bytes = _BYTES_TO_SORT * call.heads * (call.largest + chunks.longest)
    at_once = min(len(chunks.table), max(1, _MOST_SCRATCH_BYTES // (staged_bytes + sorted_bytes)))
    ends = _make_scratch(call, at_once)
    with torch.cuda.device_of(query):
        if requests.steps:
            _step(call, requests.only_steps())
        for table in chunks.table.split(at_once):
            _chunk(call, Requests(table, chunks.longest))
    return ends


class _Call:
    """Hands a kernel those of a call's arguments that it names. A pointer that is None compiles its feature out."""

    def __init__(
        self,
        layer: PagedLayer,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        priorities: Tensor | None,
        delay: int,
    ) -> None:
        self.layer = layer
        self.query = query
        self.heads = keys.shape[1]
        self.largest = max(layer.slots.sizes)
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
            "streams_ptr": layer.streams,
            "sinks_ptr": attention.sink_logits,
            **by_token("query", query),
            **by_token("keys", keys),
            **by_token("values", values),
            "out_ptr": out,
            "arriving_ptr": priorities,
            "delay": delay,
            "tokens": len(query),
            "window": layer.slots.window,
            "sliding_window": min(attention.sliding_window or NO_SLIDING_WINDOW, NO_SLIDING_WINDOW),
            "scale": float(attention.scale),
            "group": query.shape[1] // keys.shape[1],
            "largest": self.largest,
            "slot_count": sum(layer.slots.sizes),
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
            "BLOCK_D": padded_size(query.shape[2]),
        }

    def serve(self, requests: Requests) -> int:
        """Turn to these requests, and return their count."""
        self.arguments.update(requests_ptr=requests.table, request_count=len(requests.table))
        return len(requests.table)

    def blocks(self, size: int) -> int:
        """Return how many programs `block_of` needs, for blocks of `size` tokens."""
        return len(self.query) // size + self.arguments["request_count"]

    def launch(self, kernel: Any, grid: tuple[int, ...], **more: Any) -> None:
        shared = {name: self.arguments[name] for name in kernel.arg_names if name not in more}
        launch(kernel, grid, **shared, **more, maxnreg=ALL_REGISTERS)


def by_token(name: str, vectors: Tensor) -> dict[str, Any]:
    """Return the pointer to `[T, heads, D]`, and its *pitch*: how many vectors lie from one token to the next.

    A server's queries, keys and values are slices of one tensor, which need no copy.
    """
    dim = vectors.shape[2]
    if vectors.stride()[1:] != (dim, 1) or vectors.stride(0) % dim:
        vectors = vectors.contiguous()
    return {f"{name}_ptr": vectors, f"{name}_pitch": vectors.stride(0) // dim}


def _step(call: _Call, requests: Requests) -> None:
    rows = call.serve(requests)
    query = call.query
    slots = call.layer.slots
    if call.layer.eviction != "frozen":
        call.launch(enter_kernel, (rows, call.heads), BLOCK=_SCANNED)
    options = (_QUANTIZED_STEP_TILINGS if slots.quantizer else _STEP_TILINGS).options(query)
    options["BLOCK_Q"] = max(16, KINDS * triton.next_power_of_2(query.shape[1] // call.heads))
    share = _share(rows, slots.sizes, options["BLOCK_K"])
    splits = -(-call.largest // share)
    parts = query.new_empty(rows, query.shape[1], splits, query.shape[2], dtype=torch.float32)
    shared = {"parts_ptr": parts, "lse_ptr": parts.new_empty(parts.shape[:3]), "share": share}
    stages = options["num_stages"]
    call.launch(split_kernel, (rows, call.heads, splits), **shared, **options, STAGES=stages)
    call.launch(join_kernel, (rows, query.shape[1]), **shared, splits=splits, BLOCK_S=_MOST_SPLITS)


def _share(rows: int, sizes: list[int], tile: int) -> int:
    """Return the slots for each program of a step. All get as many, so that the largest head does not finish last."""
    least = max(rows * sum(sizes) / _PROGRAMS, max(sizes) / _MOST_SPLITS)
    return math.ceil(least / tile) * tile


def _make_scratch(call: _Call, rows: int) -> Tensor:
    """Allocate what `gpu_stage` describes, for so many requests at once. Returns the new tokens' ends, `[H, T]`."""
    query = call.query
    tokens, query_heads, dim = query.shape
    old_ends = rows * call.heads * call.largest
    old_rows = rows * call.arguments["slot_count"]
    versions = 2 if call.layer.slots.quantizer else 1
    ends = query.new_empty(old_ends + call.heads * tokens, dtype=torch.int32)
    call.arguments.update(
        ends_ptr=ends,
        new_ends_at=old_ends,
        staged_ptr=query.new_empty(old_rows + versions * call.heads * tokens, 2, dim),
        new_rows_at=old_rows,
        rotated_ptr=query.new_empty(tokens, query_heads, KINDS - 1, dim),
    )
    return ends[old_ends:].view(call.heads, tokens)


def _chunk(call: _Call, requests: Requests) -> None:
    """Copy the tokens out, find their ends, attend to the copies, and write the survivors into the pages."""
    heads = (call.serve(requests), call.heads)
    born = requests.table.new_empty(*heads, call.largest)
    call.arguments["born_ptr"] = born
    every_slot = (triton.cdiv(call.largest, _WRITTEN), *heads[::-1])
    copying = {"BLOCK": _WRITTEN, "num_warps": 8}
    call.launch(stage_old_kernel, every_slot, **copying)
    call.launch(stage_new_kernel, (call.blocks(_WRITTEN), call.heads), **copying)
    _admit(call, requests, born)
    _attend(call)
    call.launch(write_kernel, every_slot, **copying)


def _admit(call: _Call, requests: Requests, born: Tensor) -> None:
    """Lower the ends of the tokens that lose a contest, and give the others their slots."""
    layer = call.layer
    heads = tuple(born.shape[:2])
    placing = {"free_ptr": torch.empty_like(born), "BLOCK": _SCANNED, "num_warps": 8}
    only_expires = layer.eviction == "ranked" and set(layer.slots.sizes) == {layer.attention.sliding_window}
    if layer.eviction == "rounds":
        call.launch(place_kernel, heads, **placing, EVICTS=False)
    elif only_expires:
        call.launch(place_kernel, heads, **placing, EVICTS=True)
    elif layer.eviction == "ranked" and layer.streams is None and layer.attention.sliding_window is None:
        _rank(call, requests, born)
        call.launch(place_kernel, heads, **placing, EVICTS=True)
    else:
        call.launch(walk_kernel, heads, **placing)


def _rank(call: _Call, requests: Requests, born: Tensor) -> None:
    """Sort by age, and then by priority: the second sort is stable, so of two equals the older is the worse."""
    rows, heads, largest = born.shape
    slots = call.layer.slots
    width = largest - slots.window + requests.longest
    standings = born.new_empty(rows, heads, width, dtype=slots.fields["priorities"].dtype)
    sorting = {"by_age_ptr": born.argsort(), "width": width}
    grid = (triton.cdiv(width, _SCANNED), heads, rows)
    call.launch(standings_kernel, grid, **sorting, standings_ptr=standings, BLOCK=_SCANNED)
    blocks = call.blocks(_JOINERS)
    call.launch(
        evict_kernel,
        (blocks, heads),
        **sorting,
        order_ptr=standings.argsort(stable=True),
        ranks_ptr=born.new_empty(blocks, heads, 2, _JOINERS),
        BLOCK=_JOINERS,
        SCANNED=_SCANNED,
        num_warps=8,
    )


def _attend(call: _Call) -> None:
    tilings = _CHUNK_TILINGS_BEFORE_HOPPER if capability(call.query.device) < HOPPER else CHUNK_TILINGS
    options = tilings.options(call.query)
    block = options["BLOCK_Q"]
    blocks = call.blocks(block)
    # As `gpu_chunk.list_of` lays them out.
    entries = 2 * (call.arguments["slot_count"] + 2 * block * call.heads)
    lists = {
        "lists_ptr": call.query.new_empty(blocks, entries, 2, dtype=torch.int32),
        "listed_ptr": call.query.new_empty(blocks, call.heads, KINDS, dtype=torch.int32),
    }
    call.launch(list_kernel, (blocks, call.heads), **lists, BLOCK_Q=block, BLOCK=_SCANNED)
    call.launch(chunk_kernel, (blocks, call.query.shape[1]), **lists, **options)
