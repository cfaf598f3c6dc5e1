"""One layer's storage."""

from typing import NamedTuple

import torch
from torch import Tensor


class Slots(NamedTuple):
    """Keys and values `[b, H, slots, D]`; float64 priorities and int32 positions `[b, H, slots]`.

    Slots are in no order, but the filled ones come first. An empty slot has position -1.
    """

    keys: Tensor
    values: Tensor
    priorities: Tensor
    positions: Tensor

    @classmethod
    def empty(cls, batch: int, slots: int, like: Tensor) -> "Slots":
        """Room for `slots` keys such as `like` `[b, H, T, D]`."""
        size = (batch, like.shape[1], slots)
        return cls(
            like.new_zeros(*size, like.shape[-1]),
            like.new_zeros(*size, like.shape[-1]),
            like.new_zeros(size, dtype=torch.float64),
            like.new_full(size, -1, dtype=torch.int32),
        )

    def of(self, rows: slice) -> "Slots":
        """Views of some sequences."""
        return Slots(*(tensor[rows] for tensor in self))

    def fullest(self) -> int:
        """The filled slots of the fullest head."""
        return int((self.positions >= 0).sum(-1).max())

    def take(self, index: Tensor) -> "Slots":
        """Copies of the slots `index` `[b, H, n]`."""
        return Slots(
            take_vectors(self.keys, index),
            take_vectors(self.values, index),
            self.priorities.gather(2, index),
            self.positions.gather(2, index),
        )

    def put(self, index: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> None:
        """Overwrite the slots `index` `[b, H, 1]` in place."""
        wide = index[..., None].expand_as(keys)
        self.keys.scatter_(2, wide, keys)
        self.values.scatter_(2, wide, values)
        self.positions.scatter_(2, index, positions)


def take_vectors(vectors: Tensor, index: Tensor) -> Tensor:
    """Rows `index` `[b, H, n]` of `vectors` `[b, H, N, D]`."""
    return vectors.gather(2, index[..., None].expand(-1, -1, -1, vectors.shape[-1]))
