"""What the eviction kernels share."""

import torch
from torch import Tensor


def ends_without_eviction(tokens: Tensor, expiry: Tensor | None) -> Tensor:
    """`min(expiry, N)` as a new contiguous int32 tensor, shaped like `tokens` `[b, H, N]`.

    A walk lowers it in place. An evicted token's end then lies in the past, so a token is still held at its
    expiry exactly when its end equals the current query.
    """
    length = tokens.shape[-1]
    ends = torch.full(tokens.shape, length, dtype=torch.int32, device=tokens.device)
    return ends if expiry is None else ends.copy_(expiry.clamp(max=length))
