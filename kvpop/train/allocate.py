"""From each head's damage at some budgets to the allocation with the least damage in all."""

from bisect import bisect_left

import numpy as np
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from kvpop.policy import Allocation, ModelShape
from kvpop.policy.allocation import Rows, sharing_layers
from kvpop.train.damage import judged_length

_CHOICES = 200
_BISECTIONS = 60
_DOUBLINGS = 4
# A budget's shares are for texts of this many times its length, or up to twice that. In far longer ones a few heads
# take nearly all slots, which shorter texts then leave empty.
_REACH = 8


def share_slots(
    damage: Tensor, shape: ModelShape, grid: list[int], length: int, mean: int, by_layer: bool
) -> Allocation | None:
    """Return the allocation with the least damage, or None if eviction does none.

    `damage` is as `DamagePass` gives it, for documents of up to `length`.
    """
    measured = damage.double().cpu().numpy()
    heads = np.array([layer.kv_heads for layer in shape.heads])
    if by_layer:
        measured = measured.sum(1, keepdims=True) / heads[:, None, None, None]
    # How many heads each row of the damage stands for, and what their slots cost beside the widest head's.
    counts = heads[:, None] if by_layer else np.arange(shape.kv_heads) < heads[:, None]
    costs = np.array([[layer.head_dim / shape.head_dim] for layer in shape.heads])

    def shares_at(budget: int) -> Rows | None:
        count = min(len(grid), 1 + bisect_left(grid, max(_REACH * budget // 2, mean)))
        ends = [*grid[:count], judged_length(grid[count - 1], length)]
        curves, choices = _curves(measured[..., :count, count - 1], ends)
        layers = sharing_layers(shape, budget)
        shares = _best_shares(curves / costs[..., None], choices, layers, counts * costs, budget)
        return shares and tuple(row[:own] for row, own in zip(shares, heads, strict=True))

    # Past half of the length many heads would hold everything, which says nothing about longer texts.
    others = (round(mean * 2.0**power) for power in range(-_DOUBLINGS, _DOUBLINGS + 1))
    budgets = sorted({mean, *(other for other in others if 1.5 * grid[0] < other <= length / 2)})
    found = {budget: shares_at(budget) for budget in budgets}
    by_budget = tuple((budget, shares) for budget, shares in found.items() if shares)
    at_mean = found[mean]
    return Allocation(at_mean, by_budget) if at_mean else None


def _curves(damage: np.ndarray, slots: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate the damage at `slots` to many choices of slots, `[layers, H, choices]`. The last has none."""
    # More slots never hurt: what looks otherwise is noise.
    falling = np.minimum.accumulate(np.pad(damage, ((0, 0), (0, 0), (0, 1))), axis=-1)
    choices = np.geomspace(slots[0], slots[-1], _CHOICES)
    return PchipInterpolator(np.log(slots), np.sqrt(falling), axis=-1)(np.log(choices)) ** 2, choices


def _best_shares(
    curves: np.ndarray, choices: np.ndarray, layers: list[int], weights: np.ndarray, mean: int
) -> Rows | None:
    """Return each head's share, from its damage `curves` `[layers, H, choices]` with each of `choices` slots.

    The slots of the `layers` come to `mean`, on an average with these `weights` `[layers, H]`.
    """
    if not layers:
        return None

    def slots_at(log_price: float) -> np.ndarray:
        return choices[(curves + np.exp(log_price) * choices).argmin(-1)]

    # At the right price for a slot, each head buys what pays, and together they buy the budget.
    cheap = -100.0
    dear = 100.0
    for _ in range(_BISECTIONS):
        middle = (cheap + dear) / 2
        if np.average(slots_at(middle)[layers], weights=weights[layers]) > mean:
            cheap = middle
        else:
            dear = middle
    shares = (slots_at(cheap) - choices[0]).round()
    return tuple(map(tuple, shares.tolist())) if shares.any() else None
