"""What the paged kernels are told: how a layer attends and evicts, and which pages it works in."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels.arithmetic import soft_capped
from kvpop.kernels.paged.rope import Rope
from kvpop.kernels.paged.smoothing import Smoothing
from kvpop.kernels.paged.spec import LayerSlots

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

    def up_to(self, position: int) -> "Attention":
        """Return it for queries at no later `position`. Before the period is over, they need no rotation."""
        return self._replace(rope=None) if position < self.period else self

    def products(self, queries: Tensor, query_positions: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
        """Multiply queries `[..., m, D]` by keys `[..., n, D]`, as `Rope.products` does: fp32 `[..., m, n]`."""
        if self.rope is None:
            return queries.float() @ keys.float().mT
        return self.rope.products(queries, query_positions, keys, positions)

    def weights(self, products: Tensor, visible: Tensor) -> Tensor:
        """Turn `products` `[..., Hq, queries, keys]` into attention weights. A query that sees nothing gets 0."""
        logits = soft_capped(products * self.scale, self.softcap).masked_fill(~visible, -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        if self.sink_logits is not None:
            total = total.logaddexp(self.sink_logits[:, None, None])
        return (logits - total).exp_().masked_fill_(~visible, 0)

    def with_sinks(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Give any learned sinks their share of an output `[b, Hq, T, D]` and its LSE `[b, Hq, T]`."""
        if self.sink_logits is None:
            return out, lse
        total = lse.logaddexp(self.sink_logits[:, None])
        return (out * (lse - total).exp()[..., None]).to(out.dtype), total


class PagedLayer(NamedTuple):
    """One layer's KV heads, in every page.

    A head's first `window` slots are a ring: the token at position `p` enters slot `p % window`. The token that
    it pushes out joins the contest for the head's other slots, and takes one that is empty or out of sight, else
    the lowest priority's. Of equals the oldest goes. A request's protected tokens never lose.

    With a quantizer, only the ring and the sinks are in full precision. A token is quantized as it leaves the ring.
    """

    pages: Tensor
    """uint8 `[pages, bytes]`."""
    slots: LayerSlots
    """One of a `PageSpec`'s layers."""
    segments: Tensor
    """`slots.segments()`, on the device of the pages."""
    attention: Attention
    streams: Tensor | None = None
    """int64 `[H]`, from `random_streams`. If given, the lowest `random_draws(stream, now, position)` loses."""
    eviction: str = "ranked"
    """`ranked` is the above. With `rounds`, the caller empties slots between calls, so that nobody loses a contest.
    With `gated`, a token whose priority is below 0 is dropped, and the caller sees to it that the others fit.
    With `frozen`, a step only attends: its token is already in the page, and the call's keys and values are unused."""

    def view(self, name: str) -> Tensor:
        """Return a slot field as `[pages, rows, ...]`, head after head."""
        return self.slots.region(name).view(self.pages)

    def head_fields(self, page: int, head: int) -> dict[str, Tensor]:
        """Return every slot field of one head in one page, as views `[rows, ...]`."""
        return {name: self.slots.head_views(self.pages, name)[head][page] for name in self.slots.fields}
