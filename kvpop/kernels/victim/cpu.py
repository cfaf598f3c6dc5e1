"""The choice of a slot on CPU: one pass over the slots, where torch takes nine."""

import numpy as np
import torch
from torch import Tensor

from kvpop.kernels.cpu_compile import compiled


def victim_slot(
    priorities: Tensor,
    positions: Tensor,
    now: Tensor,
    protected: Tensor,
    window: int,
    horizon: int | None = None,
) -> Tensor:
    """The CPU path of `kvpop.kernels.victim_slot`."""
    victims = torch.zeros(*positions.shape[:2], 1, dtype=torch.int64)
    arrays = (tensor.numpy() for tensor in (victims, priorities, positions, now, protected))
    _choose(*arrays, window, horizon or torch.iinfo(positions.dtype).max)
    return victims


@compiled
def _choose(
    victims: np.ndarray,
    priorities: np.ndarray,
    positions: np.ndarray,
    now: np.ndarray,
    protected: np.ndarray,
    window: int,
    horizon: int,
) -> None:
    for row, head in np.ndindex(positions.shape[:2]):
        oldest_visible = max(0, now[row, 0, 0] - horizon + 1)
        first_contested, last_contested = protected[row, 0, 0], now[row, 0, 0] - window
        lowest, oldest = np.inf, positions[row, head, 0]
        for slot in range(positions.shape[2]):
            position, priority = positions[row, head, slot], priorities[row, head, slot]
            if position < oldest_visible:
                priority = -np.inf
            elif not first_contested <= position <= last_contested:
                priority = np.inf
            if priority < lowest or (priority == lowest and position < oldest):
                victims[row, head, 0], lowest, oldest = slot, priority, position
