"""The cache of a gated policy, which has no hard budget: storage grows to fit the head that keeps most."""

import torch
from torch import Tensor

from kvpop.cache.chunk import Chunk, Run

_GROWTH = 16


class GrowingChunk(Chunk):
    """Heads that hold fewer tokens than the fullest have holes, at position -1."""

    def _lifetimes(self, run: Run) -> tuple[Tensor, Tensor]:
        ends = run.rule.gated(run.slots.priorities, run.slots.positions, run.protected)
        total = ends.shape[-1]
        deaths = ends.new_zeros(*ends.shape[:2], total + 1).scatter_add_(
            -1, ends.long(), torch.ones_like(ends)
        )
        alive = (1 - deaths[..., :total]).cumsum(-1)[..., total - run.query.shape[2] :]
        peak = self.state.memory["peak"][run.rule.layer, run.rows]
        peak.copy_(torch.maximum(peak, alive.amax((1, 2)).to(peak)))
        return ends, ends == total

    def _keep(self, run: Run, kept: Tensor) -> None:
        most = int(kept.sum(-1).max())
        if most > self.state.layers[run.rule.layer].positions.shape[-1]:
            self.state.grow(run.rule.layer, most + -most % _GROWTH)
        super()._keep(run, kept)
