"""How a budget is shared between layers and KV heads."""

import hashlib
import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import fmean

import torch

from kvpop.errors import KvpopError
from kvpop.policy.shape import ModelShape

EVEN = "even"
Shares = Sequence[float] | Sequence[Sequence[float]]
Rows = tuple[tuple[float, ...], ...]


def sharing_layers(shape: ModelShape, mean: int) -> list[int]:
    """A sliding layer that fits the budget has no use for more, and no slots to give that it would have filled."""
    return [
        layer
        for layer, sliding_window in enumerate(shape.sliding_windows)
        if sliding_window is None or sliding_window > mean
    ]


@dataclass(frozen=True)
class Allocation:
    """Every head gets the slots that it cannot do without, and the rest go out in proportion to `shares`.

    `shares` has a row for each layer, with one number for each KV head or one for all of them. The best shares
    depend on the budget, so calibration also fills in `by_budget`, with rising budgets. Those then take the place of
    `shares`, and a budget between two of them gets a blend.
    """

    shares: Rows
    by_budget: tuple[tuple[int, Rows], ...] = ()

    def __post_init__(self) -> None:
        for rows in (self.shares, *(rows for _, rows in self.by_budget)):
            numbers = [share for row in rows for share in row]
            if not all(0 <= share < math.inf for share in numbers) or not any(numbers):
                raise KvpopError("An allocation's shares must be finite numbers of 0 or more, and not all 0.")
            if list(map(len, rows)) != list(map(len, self.shares)):
                raise KvpopError("An allocation needs as many shares at each of its budgets.")
        if any(low >= high for (low, _), (high, _) in pairwise(self.by_budget)):
            raise KvpopError("An allocation's budgets must rise.")

    @classmethod
    def of(cls, shares: Shares) -> "Allocation":
        try:
            rows = [torch.as_tensor(row, dtype=torch.float64).flatten().tolist() for row in shares]
        except (TypeError, ValueError) as error:
            raise KvpopError(
                "An allocation is even, an export, or finite numbers: a share for each layer, or a row of them "
                f"for its heads. Got {shares!r}."
            ) from error
        return cls(tuple(map(tuple, rows)))

    def __str__(self) -> str:
        return (
            f"by {self.unit} {hashlib.sha256(repr(self.by_budget or self.shares).encode()).hexdigest()[:8]}"
        )

    @property
    def unit(self) -> str:
        rows = chain(self.shares, *(shares for _, shares in self.by_budget))
        return "head" if any(len(set(row)) > 1 for row in rows) else "layer"

    def by_layer(self) -> "Allocation":
        def means(rows: Rows) -> Rows:
            return tuple((fmean(row),) for row in rows)

        if self.unit == "layer":
            return self
        return Allocation(means(self.shares), tuple((mean, means(rows)) for mean, rows in self.by_budget))

    def slots(self, shape: ModelShape, mean: int, least: int) -> list[tuple[int, ...]]:
        """For each layer, each head's slots: `least` or more, and on average no more than `mean`."""
        heads = [layer.kv_heads for layer in shape.heads]
        if len(self.shares) != shape.layers or any(
            len(row) not in (1, count) for row, count in zip(self.shares, heads, strict=True)
        ):
            counts = " or ".join(map(str, dict.fromkeys(heads)))
            raise KvpopError(
                f"This allocation does not fit a model with {shape.layers} layers and {counts} KV heads. "
                "Give a share for each layer, or for each head of each layer."
            )
        shares = self._shares_at(mean)
        sharing = {
            layer: shares[layer] * (heads[layer] // len(shares[layer]))
            for layer in sharing_layers(shape, mean)
        }
        usual = fmean([share for row in sharing.values() for share in row] or [0])
        if shape.uneven_heads and usual:
            # A wide head's slots take more bytes, and no allocation may take more than even heads do.
            widths = [shape.heads[layer].head_dim for layer, row in sharing.items() for _ in row]
            usual = max(usual, fmean(chain(*sharing.values()), widths))
        return [
            tuple(least + int((mean - least) * share / usual + 1e-9) for share in sharing[layer])
            if layer in sharing and usual
            else (mean,) * heads[layer]
            for layer in range(shape.layers)
        ]

    def _shares_at(self, mean: int) -> Rows:
        if not self.by_budget:
            return self.shares
        above = bisect([budget for budget, _ in self.by_budget], mean)
        if above in (0, len(self.by_budget)):
            return self.by_budget[max(0, above - 1)][1]
        (low, lower), (high, higher) = self.by_budget[above - 1 : above + 1]
        part = (mean - low) / (high - low)
        return tuple(
            tuple(first + part * (second - first) for first, second in zip(*rows, strict=True))
            for rows in zip(lower, higher, strict=True)
        )
