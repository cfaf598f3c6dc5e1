"""Evens out keys before they are rounded, in plain PyTorch.

Rounding errs in proportion to a key's length. In some layers most of that length is a bias that all keys share, or a
few large channels, and what tells one key from another would drown. So a key is stored as `(key - centre) * factors`.
The centre is the head's mean key, rotated by RoPE to the key's position, so it takes no room in a slot. A query is
divided by the factors, and its product with the centre is added back.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

FACTOR, AMPLITUDE, PHASE, STEP = range(4)
"""The rows of a `Smoothing.table`."""
REVOLUTION = 2**32
"""Angles are whole numbers that wrap round as an int32 does, so that every device finds the same centre."""
# The largest fp32 that fits an int32.
_LARGEST_ANGLE = 2**31 - 128


class Smoothing(NamedTuple):
    """One layer's factors and centres.

    `table` is fp32 `[H, 4, D]`, or `[4, D]` for one head. A dimension of the centre at position `p` is
    `amplitude * cos(phase + p * step)`. Positions here are those that the model was given: see `Rope`.
    """

    table: Tensor

    @classmethod
    def of(cls, factors: Tensor, means: Tensor, frequencies: Tensor) -> "Smoothing":
        """Build it from `factors` and mean keys before RoPE, both `[H, D]`, and `Rope.frequencies`."""
        pairs = len(frequencies)
        first, second, rest = means.double().tensor_split([pairs, 2 * pairs], -1)
        lengths = first.hypot(second)
        angles = second.atan2(first)
        amplitudes = torch.cat([lengths, lengths, rest], -1)
        phases = torch.cat([angles, angles - math.pi / 2, torch.zeros_like(rest)], -1)
        steps = torch.zeros_like(phases)
        steps[:, : 2 * pairs] = frequencies.repeat(2)
        rows = [factors.double(), amplitudes, _whole_angles(phases), _whole_angles(steps)]
        return cls(torch.stack(rows, 1).float())

    def of_heads(self, heads: int | slice) -> "Smoothing":
        return Smoothing(self.table[heads])

    def centres(self, positions: Tensor) -> Tensor:
        """Return the centres at `positions` `[..., n]`, as fp32 `[..., n, D]`."""
        phases = self._row(PHASE).long() + positions[..., None].long() * self._row(STEP).long()
        angles = (phases % REVOLUTION).double() * (2 * math.pi / REVOLUTION)
        return self._row(AMPLITUDE) * angles.cos().float()

    def smoothed(self, keys: Tensor, positions: Tensor) -> Tensor:
        """Return what is rounded in place of `keys` `[..., n, D]`, as fp32."""
        return (keys.float() - self.centres(positions)) * self._row(FACTOR)

    def restored(self, smoothed: Tensor, positions: Tensor) -> Tensor:
        """Undo `smoothed`."""
        return smoothed / self._row(FACTOR) + self.centres(positions)

    def _row(self, row: int) -> Tensor:
        return self.table[..., row, None, :]


def _whole_angles(radians: Tensor) -> Tensor:
    revolutions = (radians / (2 * math.pi) + 0.5) % 1 - 0.5
    return (revolutions * REVOLUTION).round().clamp(max=_LARGEST_ANGLE)
