"""The engine of a gated policy, which has no hard budget: one layer, whose pages grow to fit its fullest head."""

import torch
from torch import Tensor

from kvpop.cache.batch import Batch
from kvpop.cache.engine import Engine, LayerCall
from kvpop.cache.pool import Pool
from kvpop.kernels import EMPTY, PageSpec

# Heads grow by whole multiples of so many slots.
_GROWTH = 16


class GrowingEngine(Engine):
    """Makes room for all of a call's tokens before it, and gives back afterwards what they did not take."""

    @staticmethod
    def own_state() -> dict[str, Tensor]:
        return {"peak": torch.zeros((), dtype=torch.int64)}

    @property
    def peak(self) -> Tensor:
        """The most tokens that any head of each page has held: a view, `[pages]`."""
        return self.pool.view("peak")[:, 0]

    @torch.inference_mode(False)
    def resize(self, size: int) -> None:
        """Move to pages whose heads have `size` slots, or as many as a sliding window can use."""
        old = self.pool
        (slots,) = old.spec.layers
        size = min(size, self.rules[0].sliding_window or size)
        if size == slots.sizes[0]:
            return
        heads = len(slots.sizes)
        spec = PageSpec([slots._replace(sizes=[size] * heads)], old.spec.state)
        new = Pool.blank(spec, len(old.pages), old.pages.device)
        for name in spec.state:
            new.view(name).copy_(old.view(name))
        kept = min(size, slots.sizes[0])
        for name in spec.slot_fields:
            target = new.view(name).unflatten(1, (heads, -1))
            source = old.view(name).unflatten(1, (heads, -1))
            target[:, :, :kept] = source[:, :, :kept]
        self.use(new)

    def _advance(self, index: int, batch: Batch, call: LayerCall) -> None:
        if not self.rules[0].is_scored:
            super()._advance(index, batch, call)
            return
        size = self.layers[0].slots.sizes[0]
        self.resize(_grown(size, needed=int(self.peak.max()) + batch.requests.longest))
        super()._advance(index, batch, call)

        # A token takes the first free slot, so the filled ones come first and count the most ever held.
        positions = self.pool.view("positions").unflatten(1, (len(self.layers[0].slots.sizes), -1))
        fullest = (positions != EMPTY).sum(-1).amax(1)
        peak = self.peak
        peak.copy_(peak.maximum(fullest))
        self.resize(_grown(size, needed=int(peak.max())))


def _grown(size: int, needed: int) -> int:
    return size if needed <= size else needed + -needed % _GROWTH
