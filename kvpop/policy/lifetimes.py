"""One layer's eviction rule, for a run of tokens at once and for a single decoding step.

Query `q` sees token `t` exactly when `t <= q < ends[t]`. Both forms here give the same lifetimes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpop.kernels import TopK, running_topk


@dataclass(frozen=True)
class LayerRule:
    """`slots` tokens a head, of which the newest `window` are safe; none is seen past `horizon`."""

    layer: int
    slots: int
    window: int
    horizon: int | None = None

    @property
    def capacity(self) -> int:
        """Slots worth allocating: a sliding layer never holds more than its horizon."""
        return min(self.slots, self.horizon or self.slots)

    @property
    def ranks(self) -> bool:
        """Whether the policy has any say: when the horizon fits the budget, tokens only expire."""
        return self.horizon is None or self.horizon > self.slots

    def expiry(self, positions: Tensor) -> Tensor | None:
        """The index at which each token leaves the horizon. `positions` is `[b, H, N]`, increasing.

        The newest tokens are consecutive, so from there on positions and indices differ by a constant.
        """
        if self.horizon is None:
            return None
        return positions - positions[..., -1:] + (positions.shape[-1] - 1 + self.horizon)

    def unevicted(self, positions: Tensor) -> Tensor:
        """The lifetimes `[b, H, N]` that the dense model gives."""
        count, expiry = positions.shape[-1], self.expiry(positions)
        return torch.full_like(positions, count) if expiry is None else expiry.clamp(0, count)

    def top(self, priorities: Tensor, positions: Tensor, protected: int) -> TopK:
        """The running top-k of `priorities` `[b, H, N]`, with the first `protected` positions always in."""
        ranked = priorities.detach().masked_fill(positions < protected, torch.inf)
        return running_topk(ranked, self.slots, self.window, self.expiry(positions))

    def gated(self, priorities: Tensor, positions: Tensor, protected: int) -> Tensor:
        """Lifetimes `[b, H, N]` with no budget: a token with a priority below 0 dies as it leaves the window."""
        ends = self.unevicted(positions)
        leaving = (torch.arange(ends.shape[-1], device=ends.device) + self.window).to(ends)
        dropped = (priorities < 0) & (positions >= protected)
        return torch.where(dropped, torch.minimum(ends, leaving), ends).masked_fill(positions < 0, 0)

    def victim(self, priorities: Tensor, positions: Tensor, now: Tensor, protected: Tensor) -> Tensor:
        """The slot `[b, H, 1]` that the token at position `now` takes: a free one, else the worst.

        `priorities` and `positions` (-1 where empty) are `[b, H, slots]`; `now` and `protected` `[b, 1, 1]`.
        """
        oldest_visible = 0 if self.horizon is None else (now - (self.horizon - 1)).clamp(min=0)
        safe = (positions > now - self.window) | (positions < protected)
        ranked = priorities.masked_fill(safe, torch.inf).masked_fill_(positions < oldest_visible, -torch.inf)
        better = ranked > ranked.amin(-1, keepdim=True)
        # Of equals the oldest goes, and the first empty slot fills first.
        return positions.masked_fill(better, torch.iinfo(positions.dtype).max).argmin(-1, keepdim=True)
