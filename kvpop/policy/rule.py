"""One layer's eviction rule, as the lifetimes of a run of tokens.

Query `q` sees token `t` exactly when `t <= q < ends[t]`. `kernels.paged_chunk` is the same rule inside a cache.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvpop.kernels import Attention, Gates, TopK, running_topk, sparse_attention


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    ends: Tensor,
    attention: Attention,
    gates: Gates | None = None,
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` as a layer of the model computes it."""
    return attention.with_sinks(
        *sparse_attention(query, keys, values, ends, attention.scale, gates, attention.softcap)
    )


@dataclass(frozen=True)
class LayerRule:
    """`slots` tokens a head, of which the newest `window` are safe; none is seen past `sliding_window`."""

    layer: int
    slots: int
    window: int
    sliding_window: int | None = None
    head_slots: tuple[int, ...] | None = None
    """Each KV head's, where they differ. `slots` is then the largest."""
    borrowers: int = 0
    """How many later layers attend to this one's tokens."""

    def sizes(self, heads: int) -> list[int]:
        """The slots worth allocating to each of the layer's KV `heads`."""
        return [min(slots, self.capacity) for slots in self.head_slots or (self.slots,) * heads]

    def widened(self, factor: float) -> "LayerRule":
        heads = self.head_slots and tuple(round(slots * factor) for slots in self.head_slots)
        return replace(self, slots=round(self.slots * factor), head_slots=heads)

    def full_at(self, device: torch.device) -> Tensor:
        """The first query at which each head has had to evict; broadcasts to `[H, 1]`."""
        return torch.tensor(self.head_slots or (self.slots,), device=device)[:, None]

    @property
    def fewest(self) -> int:
        """The slots of the smallest head."""
        return min(self.head_slots or (self.slots,))

    @property
    def capacity(self) -> int:
        """Slots worth allocating: a sliding layer never holds more than its sliding window."""
        return min(self.slots, self.sliding_window or self.slots)

    @property
    def is_scored(self) -> bool:
        """Whether the policy has any say: when the sliding window fits the budget, tokens only expire."""
        return self.sliding_window is None or self.sliding_window > self.fewest

    def expiry(self, positions: Tensor) -> Tensor | None:
        """The index at which each token leaves the sliding window. `positions` is `[b, H, N]`, increasing.

        The newest tokens are consecutive, so from there on positions and indices differ by a constant.
        """
        if self.sliding_window is None:
            return None
        return positions - positions[..., -1:] + (positions.shape[-1] - 1 + self.sliding_window)

    def unevicted(self, positions: Tensor) -> Tensor:
        """The lifetimes `[b, H, N]` that the dense model gives."""
        count = positions.shape[-1]
        expiry = self.expiry(positions)
        return torch.full_like(positions, count) if expiry is None else expiry.clamp(0, count)

    def attend_densely(
        self, query: Tensor, keys: Tensor, values: Tensor, attention: Attention
    ) -> tuple[Tensor, Tensor]:
        """The dense model's output and LSE for whole sequences `[b, heads, S, D]`."""
        positions = torch.arange(keys.shape[2], dtype=torch.int32, device=keys.device).expand(keys.shape[:3])
        return attend(query, keys, values, self.unevicted(positions), attention)

    def top(self, priorities: Tensor, positions: Tensor, protected: int) -> TopK:
        """The running top-k of `priorities` `[b, H, N]`, with the first `protected` positions always in."""
        if not self.is_scored:
            return TopK(self.unevicted(positions), torch.full_like(positions, -1))
        ranked = priorities.detach().masked_fill(positions < protected, torch.inf)
        slots: int | tuple[int, ...] = self.slots
        if self.head_slots is not None:
            # A head that holds its whole sliding window is never full.
            never = max(self.slots, priorities.shape[-1] + 1)
            fits = self.sliding_window or never
            slots = tuple(never if own >= fits else own for own in self.head_slots)
        return running_topk(ranked, slots, self.window, self.expiry(positions))

    def gated(self, priorities: Tensor, positions: Tensor, protected: int) -> Tensor:
        """Lifetimes `[b, H, N]` with no budget: a token with a priority below 0 dies as it leaves the window."""
        ends = self.unevicted(positions)
        leaving = (torch.arange(ends.shape[-1], device=ends.device) + self.window).to(ends)
        dropped = (priorities < 0) & (positions >= protected)
        return torch.where(dropped, torch.minimum(ends, leaving), ends).masked_fill(positions < 0, 0)
