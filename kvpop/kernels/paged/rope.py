"""Keeps every distance between a query and a key below the length that the model was trained on, in plain PyTorch.

The model is given its positions modulo that length, the `period`. Tokens come in blocks of half a period, and a block
stops receding when its first token is `period - 1` back. Stored keys never change: the query is rotated to meet each
kind of key. There are four `KINDS`: a key's block is even or odd, and it still recedes (0, 1) or has stopped (2, 3).
"""

from typing import NamedTuple

import torch
from torch import Tensor

KINDS = 4


class Rope(NamedTuple):
    """One layer's rotary embedding."""

    frequencies: Tensor
    """fp32 `[pairs]`, in radians a position. Pair `i` is dimensions `i` and `i + pairs`; any others are not rotated."""
    period: int
    """The length that the model was trained on, as an even number."""

    def rotated(self, vectors: Tensor, shifts: Tensor) -> Tensor:
        """Return `vectors` `[..., D]` as fp32, as if they stood `shifts` `[...]` positions later."""
        pairs = len(self.frequencies)
        vectors = vectors.float()
        angles = shifts[..., None].double() * self.frequencies.to(vectors.device)
        cos = angles.cos().float()
        sin = angles.sin().float()
        first, second, rest = vectors.tensor_split([pairs, 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def kinds(self, query_positions: Tensor, positions: Tensor) -> Tensor:
        """Return the kinds of the keys at `positions`, for the queries at `query_positions`."""
        blocks = positions // (self.period // 2)
        return blocks % 2 + 2 * (query_positions // (self.period // 2) - blocks > 1)

    def shifts(self, query_positions: Tensor, kind: int | Tensor) -> Tensor:
        """Return how far the queries at `query_positions` are rotated to meet the keys of a `kind`."""
        half = self.period // 2
        phase = query_positions % self.period
        stopped = (kind % 2 * half + self.period - 1 - phase) * (kind >= 2)
        return stopped + self.period * ((phase < half) & (kind == 1))

    def products(self, queries: Tensor, query_positions: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
        """Multiply `queries` `[..., m, D]` by `keys` `[..., n, D]`, each at its positions: fp32 `[..., m, n]`."""
        products = queries.float() @ keys.float().mT
        kinds = self.kinds(query_positions[..., None], positions[..., None, :])
        for kind in range(1, KINDS):
            rotated = self.rotated(queries, self.shifts(query_positions, kind))
            products = products.where(kinds != kind, rotated @ keys.float().mT)
        return products
