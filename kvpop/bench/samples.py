"""Pages and requests made up for checking and timing the paged kernels."""

from itertools import accumulate

import torch
from torch import Tensor

from kvpop.kernels import CACHE_LINE, Attention, LayerSlots, PagedLayer, PageSpec, Quantizer, Requests


def dirty_layer(
    page_count: int,
    sizes: list[int],
    window: int,
    like: Tensor,
    attention: Attention,
    quantizer: Quantizer | None = None,
) -> PagedLayer:
    """Build ranked heads of `sizes` slots for vectors like `[..., D]`. Every float is a NaN, and pages have gaps."""
    spec = PageSpec([LayerSlots(sizes, window, like.shape[-1], like.dtype, quantizer)], state={})
    with_gaps = like.new_full((page_count, spec.nbytes + CACHE_LINE), 0xFF, dtype=torch.uint8)
    slots = spec.layers[0]
    layer = PagedLayer(with_gaps[:, : spec.nbytes], slots, slots.segments(like.device), attention)
    # All ones would read as an empty slot, which is no dirt.
    layer.view("positions").fill_(3)
    return layer


def requests_of(
    pages: list[int], counts: list[int], seen: list[int], protected: int, device: torch.device
) -> Requests:
    """Build requests whose tokens follow each other in the call."""
    return Requests.of(
        page=torch.tensor(pages),
        start=torch.tensor([0, *accumulate(counts[:-1])]),
        count=torch.tensor(counts),
        seen=torch.tensor(seen),
        protected=torch.full([len(pages)], protected),
        longest=max(counts),
    ).to(device)
