"""Pages made up for checking and timing the paged kernels."""

from itertools import accumulate

import torch
from torch import Tensor

from kvpop.kernels.paged.arguments import Attention, PagedLayer, Requests


def dirty_layer(pages: int, sizes: list[int], window: int, like: Tensor, attention: Attention) -> PagedLayer:
    """Ranked heads of `sizes` slots for vectors like `[..., D]`. Every float is a NaN, and pages have gaps."""
    slots = sum(sizes) + -sum(sizes) % 16
    widths = [like.shape[-1] * like.element_size()] * 2 + [8, 4]
    *offsets, nbytes = accumulate((slots * width for width in widths), initial=0)
    memory = like.new_full((pages, nbytes + 64), 0xFF, dtype=torch.uint8)[:, :nbytes]
    bounds = like.new_tensor([*accumulate(sizes, initial=0)], dtype=torch.int32)
    layer = PagedLayer(memory, offsets, bounds, sizes, window, None, "ranked", attention)
    layer.views(like)[3].fill_(3)
    return layer


def requests_of(
    pages: list[int], counts: list[int], seen: list[int], protected: int, device: torch.device
) -> Requests:
    """One after another in the call's tokens."""
    rows = zip(pages, accumulate(counts, initial=0), counts, seen, [protected] * len(pages), strict=False)
    return Requests(torch.tensor(list(rows), dtype=torch.int32, device=device), max(counts))
