"""What the paged kernels are told: where a layer lies in a page, and which tokens belong to which page."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from kvpop.kernels.arithmetic import soft_capped
from kvpop.kernels.paged.quantizer import SCALE_DTYPE, Quantizer
from kvpop.kernels.paged.rope import Rope
from kvpop.kernels.paged.smoothing import Smoothing

EMPTY = -1
"""The position of a slot that holds no token."""
NO_SLIDING_WINDOW = 2**31 - 1
NO_PERIOD = 2**31 - 2


class Attention(NamedTuple):
    """How one layer attends."""

    scale: float
    sliding_window: int | None = None
    """A sliding window: a query sees at most this many tokens back, itself included."""
    softcap: float | None = None
    """Logits become `softcap * tanh(logit / softcap)`."""
    sink_logits: Tensor | None = None
    """Learned sinks, fp32 `[Hq]`: each query head's logit for attending to nothing."""
    rope: Rope | None = None
    """If given, queries and keys come with their positions taken modulo its period."""
    smoothing: Smoothing | None = None
    """If given, it is applied to keys before they are quantized."""

    @property
    def period(self) -> int:
        return self.rope.period if self.rope else NO_PERIOD

    def products(self, queries: Tensor, asked: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
        """As `Rope.products`."""
        if self.rope is None:
            return queries.float() @ keys.float().mT
        return self.rope.products(queries, asked, keys, positions)

    def weights(self, products: Tensor, visible: Tensor) -> Tensor:
        """From queries times keys `[..., Hq, queries, keys]`, in plain PyTorch. A query that sees nothing gets 0."""
        logits = soft_capped(products * self.scale, self.softcap).masked_fill(~visible, -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        if self.sink_logits is not None:
            total = total.logaddexp(self.sink_logits[:, None, None])
        return (logits - total).exp_().masked_fill_(~visible, 0)

    def with_sinks(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The output `[b, Hq, T, D]` and the LSE `[b, Hq, T]`, from those that leave out any learned sinks."""
        if self.sink_logits is None:
            return out, lse
        total = lse.logaddexp(self.sink_logits[:, None])
        return (out * (lse - total).exp()[..., None]).to(out.dtype), total


class SlotField(NamedTuple):
    """An entry for each slot that is `plain`, each that is `quantized`, or `all`."""

    slots: Literal["plain", "quantized", "all"]
    shape: list[int]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """Of one entry."""
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def entries(self, slots: int, plain: int) -> int:
        return {"plain": plain, "quantized": slots - plain, "all": slots}[self.slots]


def slot_fields(dim: int, dtype: torch.dtype, quantizer: Quantizer | None) -> dict[str, SlotField]:
    """Beside quantized slots bookkeeping counts, so their priorities are fp32."""
    fields = {
        "keys": SlotField("plain", [dim], dtype),
        "values": SlotField("plain", [dim], dtype),
        "priorities": SlotField("all", [], torch.float32 if quantizer else torch.float64),
        "positions": SlotField("all", [], torch.int32),
    }
    if quantizer:
        fields["codes"] = SlotField("quantized", [dim], quantizer.code_dtype)
        fields["scales"] = SlotField("quantized", [2], SCALE_DTYPE)
    return fields


class PagedLayer(NamedTuple):
    """One layer's KV heads, in every page.

    A head's first `window` slots are a ring: the token at position `p` enters slot `p % window`. The token that
    it pushes out joins the contest for the head's other slots, and takes one that is empty or out of sight, else
    the lowest priority's. Of equals the oldest goes. A request's protected tokens never lose.

    With a `quantizer`, only the ring and the sinks are plain slots, and a token is quantized as it leaves the ring.
    """

    memory: Tensor
    """uint8 `[pages, bytes]`."""
    offsets: list[int]
    """The byte in a page at which the layer's part of each of the `slot_fields` begins."""
    bounds: Tensor
    """int32 `[H + 1]`: each head's first slot in the layer, and the end of the last head."""
    sizes: list[int]
    """Each head's slots, for the host."""
    window: int
    streams: Tensor | None
    """int64 `[H]`, from `random_streams`. If given, the lowest `random_draws(stream, now, position)` loses."""
    eviction: str
    """`ranked` is the above. With `rounds`, the caller empties slots between calls, so that nobody loses a contest.
    With `gated`, a token whose priority is below 0 is dropped, and the caller sees to it that the others fit."""
    attention: Attention
    quantizer: Quantizer | None = None

    @property
    def plain_sizes(self) -> list[int]:
        """Each head's plain slots, which are its first."""
        return [self.window + self.quantizer.sinks] * len(self.sizes) if self.quantizer else self.sizes

    def views(self, like: Tensor) -> list[Tensor]:
        """Each of the `slot_fields` for vectors such as `like` `[..., D]`: `[pages, slots, ...]`, head after head."""
        fields = slot_fields(like.shape[-1], like.dtype, self.quantizer).values()
        counts = sum(self.sizes), sum(self.plain_sizes)
        return [
            typed_view(self.memory, offset, [field.entries(*counts), *field.shape], field.dtype)
            for offset, field in zip(self.offsets, fields, strict=True)
        ]

    def head_views(self, like: Tensor, head: int) -> list[Tensor]:
        """One head's part of each of the `views`."""
        fields = slot_fields(like.shape[-1], like.dtype, self.quantizer).values()
        return [
            view.split(list(map(field.entries, self.sizes, self.plain_sizes)), 1)[head]
            for view, field in zip(self.views(like), fields, strict=True)
        ]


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
