"""From each head's damage at some budgets to the allocation with the least damage in all."""

import numpy as np
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from kvpop.policy import Allocation, ModelShape
from kvpop.policy.allocation import sharing_layers

_CHOICES = 200
_BISECTIONS = 60


def share_slots(
    damage: Tensor, shape: ModelShape, rungs: list[int], length: int, mean: int, by_layer: bool
) -> Allocation | None:
    """`damage` is `[layers, H, rungs]`, and none at `length` slots. None if eviction does no damage anywhere."""
    layers = sharing_layers(shape, mean)
    if not layers:
        return None
    measured = damage.double().cpu().numpy()
    if by_layer:
        measured = measured.mean(1, keepdims=True)
    # More slots never hurt: what looks otherwise is noise.
    measured = np.minimum.accumulate(np.pad(measured, ((0, 0), (0, 0), (0, 1))), axis=-1)
    choices = np.geomspace(rungs[0], length, _CHOICES)
    curves = PchipInterpolator(np.log([*rungs, length]), np.sqrt(measured), axis=-1)(np.log(choices)) ** 2

    def slots_at(log_price: float) -> np.ndarray:
        return choices[(curves + np.exp(log_price) * choices).argmin(-1)]

    # At the right price for a slot, each head buys what pays, and together they buy the budget.
    cheap, dear = -100.0, 100.0
    for _ in range(_BISECTIONS):
        middle = (cheap + dear) / 2
        cheap, dear = (middle, dear) if slots_at(middle)[layers].mean() > mean else (cheap, middle)
    shares = (slots_at(cheap) - rungs[0]).round()
    return Allocation.of(shares.tolist()) if shares.any() else None
