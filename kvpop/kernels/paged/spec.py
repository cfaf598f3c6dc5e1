"""Where a slot's bytes lie in a page. The twin, the CPU's kernels, Triton's and saved caches all read it from here.

A page has one field after another: the `slot_fields`, then the state that a policy or an engine keeps. Within a slot
field the layers follow each other, and within a layer the heads. A field has a row for each slot of its *tier*.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels.paged.quantizer import SCALE_DTYPE, Quantizer
from kvpop.kernels.paged.regions import Region

CACHE_LINE = 64
EMPTY = -1
"""The position of a slot that holds no token."""

TIERS = 3
ALL_SLOTS, FULL_PRECISION_SLOTS, QUANTIZED_SLOTS = range(TIERS)
SEGMENT_COLUMNS = 2
FIRST_ROW, ROW_COUNT = range(SEGMENT_COLUMNS)
"""The columns of `LayerSlots.segments`."""


class SlotField(NamedTuple):
    """What a field stores for each slot of its `tier`."""

    tier: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@functools.cache
def slot_fields(head_dim: int, dtype: torch.dtype, quantizer: Quantizer | None) -> Mapping[str, SlotField]:
    """Declare every field of a slot. A saved cache stores each under its name here."""
    # Beside a quantized slot's few bytes, those of its priority count.
    priority_dtype = torch.float32 if quantizer else torch.float64
    fields = {
        "keys": SlotField(FULL_PRECISION_SLOTS, (head_dim,), dtype),
        "values": SlotField(FULL_PRECISION_SLOTS, (head_dim,), dtype),
        "priorities": SlotField(ALL_SLOTS, (), priority_dtype),
        "positions": SlotField(ALL_SLOTS, (), torch.int32),
    }
    if quantizer:
        fields["codes"] = SlotField(QUANTIZED_SLOTS, (head_dim,), quantizer.code_dtype)
        fields["scales"] = SlotField(QUANTIZED_SLOTS, (2,), SCALE_DTYPE)
    return fields


class LayerSlots(NamedTuple):
    """The slots of one layer's KV heads.

    A head's first `window` slots are its ring. With a `quantizer`, only the ring and the sinks after it are in full
    precision, and the other slots are quantized.
    """

    sizes: list[int]
    """Each head's count of slots."""
    window: int
    head_dim: int
    dtype: torch.dtype
    """That of keys and values in full precision."""
    quantizer: Quantizer | None = None
    offsets: Mapping[str, int] = {}
    """The byte in a page at which the layer's rows of each field begin. `PageSpec` fills it in."""

    @property
    def fields(self) -> Mapping[str, SlotField]:
        return slot_fields(self.head_dim, self.dtype, self.quantizer)

    @property
    def slot_bytes(self) -> int:
        """The bytes that one more slot of a head takes."""
        last_tier = QUANTIZED_SLOTS if self.quantizer else FULL_PRECISION_SLOTS
        return sum(field.row_bytes for field in self.fields.values() if field.tier in (ALL_SLOTS, last_tier))

    def slots_of(self, tier: int) -> list[range]:
        """Return, for each head, which of its slots are in a `tier`."""
        if tier == ALL_SLOTS:
            return [range(size) for size in self.sizes]
        boundaries = [self.window + self.quantizer.sinks if self.quantizer else size for size in self.sizes]
        if tier == FULL_PRECISION_SLOTS:
            return [range(boundary) for boundary in boundaries]
        return [range(boundary, size) for boundary, size in zip(boundaries, self.sizes, strict=True)]

    def row_counts(self, name: str) -> list[int]:
        """Return each head's count of rows in a field."""
        return [len(slots) for slots in self.slots_of(self.fields[name].tier)]

    def segments(self, device: torch.device) -> Tensor:
        """Build the kernels' table, int32 `[H, TIERS, SEGMENT_COLUMNS]`: each head's rows in each tier's fields."""
        table = torch.empty(len(self.sizes), TIERS, SEGMENT_COLUMNS, dtype=torch.int32, device="cpu")
        for tier in range(TIERS):
            counts = table.new_tensor([len(slots) for slots in self.slots_of(tier)])
            table[:, tier, FIRST_ROW] = counts.cumsum(0) - counts
            table[:, tier, ROW_COUNT] = counts
        return table.to(device)

    def region(self, name: str) -> Region:
        """Return the layer's rows of a field, head after head."""
        field = self.fields[name]
        return Region(self.offsets[name], [sum(self.row_counts(name)), *field.shape], field.dtype)

    def head_views(self, pages: Tensor, name: str) -> list[Tensor]:
        """Return a field of each head, as views `[pages, rows, ...]`."""
        return list(self.region(name).view(pages).split(self.row_counts(name), 1))


class PageSpec:
    """A page for any run of layers. They may differ in their count of heads, head size and quantizer.

    Args:
        state: For each further tensor that a page keeps, an example of one layer's part.
    """

    def __init__(self, layers: Sequence[LayerSlots], state: Mapping[str, Tensor]) -> None:
        self.state = state
        self.slot_fields = list(dict.fromkeys(name for layer in layers for name in layer.fields))
        self.regions: dict[str, Region] = {}
        """The state, `[layers, ...]`, and each slot field whose rows are alike in all layers, `[rows, ...]`."""
        self.nbytes = 0

        offsets: list[dict[str, int]] = [{} for _ in layers]
        for name in self.slot_fields:
            for index, offset in self._place_slot_field(name, layers).items():
                offsets[index][name] = offset
        self.layers = [layer._replace(offsets=own) for layer, own in zip(layers, offsets, strict=True)]

        for name, example in state.items():
            self.regions[name] = Region(self.nbytes, [len(layers), *example.shape], example.dtype)
            self.nbytes = _aligned(self.nbytes + len(layers) * example.nbytes, CACHE_LINE)

    @property
    def sizes(self) -> list[list[int]]:
        """The count of slots in each head of each layer."""
        return [layer.sizes for layer in self.layers]

    def first_rows(self, name: str) -> list[list[int]]:
        """Return, for each head of each layer, its first row in the slot field `regions[name]`."""
        counts = [layer.row_counts(name) for layer in self.layers]
        firsts = accumulate((count for heads in counts for count in heads), initial=0)
        return [[next(firsts) for _ in heads] for heads in counts]

    def _place_slot_field(self, name: str, layers: Sequence[LayerSlots]) -> dict[int, int]:
        """Append a field to the page, and return its offset for the index of each layer that has it."""
        offsets = {}
        total_rows = 0
        for index, layer in enumerate(layers):
            if field := layer.fields.get(name):
                rows = sum(layer.row_counts(name))
                offsets[index] = _aligned(self.nbytes, field.dtype.itemsize)
                self.nbytes = offsets[index] + rows * field.row_bytes
                total_rows += rows
        self.nbytes = _aligned(self.nbytes, CACHE_LINE)

        first = layers[0].fields.get(name)
        if first and all(layer.fields.get(name) == first for layer in layers):
            self.regions[name] = Region(offsets[0], [total_rows, *first.shape], first.dtype)
        return offsets


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
