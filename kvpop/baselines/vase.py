"""VaSE: a quarter of the budget for the widest values, and the rest sampled in proportion to SnapKV."""

from typing import Any

import torch
from torch import Tensor

from kvpop.baselines.snapkv import SnapKV
from kvpop.kernels import random_streams, uniform_draws
from kvpop.policy import CachedTokens

_ABOVE_ANY_DRAW = 1e6


class Vase(SnapKV):
    def describe(self) -> dict[str, Any]:
        return super().describe() | {"seed": self.seed}

    def identity(self) -> str:
        return f"Vase(interval={self.freed}, seed={self.seed})" + " among candidates" * self.candidates

    def rate_among(self, held: CachedTokens) -> Tensor:
        streams = random_streams(self.seed, held.rule.layer, held.keys.shape[1])
        streams = streams.to(held.keys.device, non_blocking=True)
        uniform = uniform_draws(streams[:, None], held.now, held.positions)
        # The top k of log-weights plus Gumbel noise are a sample without replacement.
        sampled = super().rate_among(held).double().clamp(min=1e-300).log() - (-uniform.log()).log()
        width = (held.values.amax(-1) - held.values.amin(-1)).double()
        contested = held.bounded(width).isfinite()
        rank = (
            width.masked_fill(~contested, -torch.inf)
            .argsort(dim=-1, descending=True, stable=True)
            .argsort(-1)
        )
        widest = (held.rule.slots - held.rule.window * self.candidates) // 4
        return torch.where(rank < widest, _ABOVE_ANY_DRAW - rank, sampled)
