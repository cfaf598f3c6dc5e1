"""What the paged kernels are told: where a layer lies in a page, and which tokens belong to which page."""

from typing import NamedTuple

import torch
from torch import Tensor

EMPTY = -1
"""The position of a slot that holds no token."""
NO_HORIZON = 2**31 - 1


class Attention(NamedTuple):
    """How one layer attends."""

    scale: float
    horizon: int | None = None
    """A sliding window: a query sees at most this many tokens back, itself included."""
    softcap: float | None = None
    """Logits become `softcap * tanh(logit / softcap)`."""
    sink_logits: Tensor | None = None
    """Learned sinks, fp32 `[Hq]`: each query head's logit for attending to nothing."""

    def weights(self, products: Tensor, visible: Tensor) -> Tensor:
        """From queries times keys `[..., Hq, queries, keys]`, in plain PyTorch. A query that sees nothing gets 0."""
        logits = products * self.scale
        if self.softcap:
            logits = (logits / self.softcap).tanh() * self.softcap
        logits = logits.masked_fill(~visible, -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        if self.sink_logits is not None:
            total = total.logaddexp(self.sink_logits[:, None, None])
        return (logits - total).exp_().masked_fill_(~visible, 0)


class PagedLayer(NamedTuple):
    """One layer's KV heads, in every page.

    A head's first `window` slots are a ring: the token at position `p` enters slot `p % window`. The token that
    it pushes out joins the contest for the head's other slots, and takes one that is empty or out of sight, else
    the lowest priority's. Of equals the oldest goes. A request's protected tokens never lose.
    """

    memory: Tensor
    """uint8 `[pages, bytes]`."""
    offsets: list[int]
    """The byte in a page at which its keys, values, float64 priorities and int32 positions begin."""
    bounds: Tensor
    """int32 `[H + 1]`: each head's first slot in those four, and the end of the last head."""
    sizes: list[int]
    """Each head's slots, for the host."""
    window: int
    streams: Tensor | None
    """int64 `[H]`, from `random_streams`. If given, the lowest `random_draws(stream, now, position)` loses."""
    eviction: str
    """`ranked` is the above. With `rounds`, the caller empties slots between calls, so that nobody loses a contest.
    With `gated`, a token whose priority is below 0 is dropped, and the caller sees to it that the others fit."""
    attention: Attention

    def views(self, like: Tensor) -> list[Tensor]:
        """Keys and values `[pages, slots, D]`, such as `like` `[..., D]`; priorities and positions `[pages, slots]`."""
        slots = (self.offsets[3] - self.offsets[2]) // 8
        shapes = [[slots, like.shape[-1]]] * 2 + [[slots]] * 2
        dtypes = like.dtype, like.dtype, torch.float64, torch.int32
        return [typed_view(self.memory, *field) for field in zip(self.offsets, shapes, dtypes, strict=True)]


class Requests(NamedTuple):
    """Which of a call's flat tokens go to which page.

    `table` is int32 `[R, 5]`. A row has a request's page, its first token in the call, its count of tokens, the
    count that it has seen before, and the count of its leading tokens that are protected. A request with no tokens
    is left alone. One that has seen nothing blanks its page first, so a page may come dirty.
    """

    table: Tensor
    longest: int
    """No request has more tokens."""


def typed_view(memory: Tensor, offset: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    """The same part of every page of `memory`, as `[pages, *shape]`."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return memory[:, offset : offset + size].view(dtype).unflatten(1, shape)
