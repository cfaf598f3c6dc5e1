"""The engine of a gated policy, which has no hard budget: one layer, whose pages grow to fit its fullest head."""

from dataclasses import replace

import torch
from torch import Tensor

from kvpop.cache.batch import Group
from kvpop.cache.engine import Engine
from kvpop.cache.layout import Layout
from kvpop.cache.pool import Pool
from kvpop.kernels import EMPTY

_GROWTH = 16


class GrowingEngine(Engine):
    def _advance(self, index: int, group: Group, vectors: list[Tensor], hidden: Tensor, out: Tensor) -> None:
        if not self.pool.layout.is_scored[0]:
            super()._advance(index, group, vectors, hidden, out)
            return
        before = self.layers[0].sizes[0]
        peak = self.pool.view("peak")
        self.resize(max(before, _rounded(int(peak.max()) + group.requests.longest, before)))
        super()._advance(index, group, vectors, hidden, out)
        # A token takes the first free slot, so the filled ones come first and count the most ever held.
        filled = (torch.stack(self.pool.heads("positions", 0), 1) != EMPTY).sum(-1).amax(1, keepdim=True)
        peak = self.pool.view("peak")
        self.resize(_rounded(int(peak.copy_(peak.maximum(filled)).max()), before))

    @torch.inference_mode(False)
    def resize(self, slots: int) -> None:
        old = self.pool
        was = self.pool.layout
        if slots == was.rules[0].slots:
            return
        rule = replace(was.rules[0], slots=slots)
        layout = Layout([rule], was.attention, was.kv_heads, was.store, was.state, was.is_scored)
        self.use(Pool.blank(layout, len(old.memory), old.memory.device))
        self.pool.view("peak").copy_(old.view("peak"))
        for name in was.slot_fields:
            new, held = (pool.view(name).unflatten(1, (was.kv_heads, -1)) for pool in (self.pool, old))
            new[:, :, : held.shape[2]] = held[:, :, : new.shape[2]]


def _rounded(needed: int, slots: int) -> int:
    return slots if needed <= slots else needed + -needed % _GROWTH
