"""Pages made up for checking and timing the paged kernels."""

from itertools import accumulate

import torch
from torch import Tensor

from kvpop.kernels.paged.arguments import Attention, PagedLayer, Requests, slot_fields
from kvpop.kernels.paged.quantizer import Quantizer


def dirty_layer(
    pages: int,
    sizes: list[int],
    window: int,
    like: Tensor,
    attention: Attention,
    quantizer: Quantizer | None = None,
) -> PagedLayer:
    """Ranked heads of `sizes` slots for vectors like `[..., D]`. Every float is a NaN, and pages have gaps."""
    bounds = like.new_tensor([*accumulate(sizes, initial=0)], dtype=torch.int32)
    layer = PagedLayer(like, [], bounds, sizes, window, None, "ranked", attention, quantizer)
    widths = [
        field.entries(sum(sizes), sum(layer.plain_sizes)) * field.nbytes
        for field in slot_fields(like.shape[-1], like.dtype, quantizer).values()
    ]
    *offsets, nbytes = accumulate((width + -width % 64 for width in widths), initial=0)
    memory = like.new_full((pages, nbytes + 64), 0xFF, dtype=torch.uint8)[:, :nbytes]
    layer = layer._replace(memory=memory, offsets=offsets)
    layer.views(like)[3].fill_(3)
    return layer


def requests_of(
    pages: list[int], counts: list[int], seen: list[int], protected: int, device: torch.device
) -> Requests:
    """One after another in the call's tokens."""
    rows = zip(pages, accumulate(counts, initial=0), counts, seen, [protected] * len(pages), strict=False)
    return Requests(torch.tensor(list(rows), dtype=torch.int32, device=device), max(counts))
