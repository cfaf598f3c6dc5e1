"""One layer's storage."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.policy import LayerRule, Part

# The position of a slot that a head does not have. It counts as newer than the window, so nothing is written there.
ABSENT = torch.iinfo(torch.int32).max


class Slots(NamedTuple):
    """Keys and values `[b, H, slots, D]`; float64 priorities and int32 positions `[b, H, slots]`.

    Slots are in no order, but the filled ones come first. An empty slot has position -1.
    Where heads differ in their slots, keys and values lie head after head in `[b, 1, all slots, D]`, and only
    the bookkeeping is padded to the largest head.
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

    @classmethod
    def under(cls, rule: LayerRule, batch: int, like: Tensor) -> "Slots":
        if rule.head_slots is None:
            return cls.empty(batch, rule.capacity, like)
        packed = cls.empty(batch, int(rule.full_at(like.device).clamp(max=rule.capacity).sum()), like[:, :1])
        padded = cls.empty(batch, rule.capacity, like[..., :0])
        padded.positions.masked_fill_(
            torch.arange(rule.capacity, device=like.device) >= rule.full_at(like.device), ABSENT
        )
        return padded._replace(keys=packed.keys, values=packed.values)

    def part(self, part: Part) -> "Slots":
        """Views of some heads, in the regular shape."""
        if part.heads.stop is None:
            return self
        heads, slots = part.heads.stop - part.heads.start, part.rule.capacity
        vectors = (
            x[:, 0, part.start : part.start + heads * slots].unflatten(1, (heads, slots)) for x in self[:2]
        )
        return Slots(*vectors, *(x[:, part.heads, :slots] for x in self[2:]))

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

    def vectors_at(self, index: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
        """The key and value `[b, H, 1, D]` in slots `index` `[b, H, 1]`. Packed heads lie between `bounds`."""
        if bounds is None:
            return take_vectors(self.keys, index), take_vectors(self.values, index)
        keys, values = self.vectors_at((index + bounds[:-1, None]).mT, None)
        return keys.transpose(1, 2), values.transpose(1, 2)

    def put(
        self, index: Tensor, bounds: Tensor | None, keys: Tensor, values: Tensor, positions: Tensor
    ) -> None:
        """Overwrite the slots `index` `[b, H, 1]` in place."""
        self.positions.scatter_(2, index, positions)
        if bounds is not None:
            index, keys, values = (index + bounds[:-1, None]).mT, keys.transpose(1, 2), values.transpose(1, 2)
        wide = index[..., None].expand_as(keys)
        self.keys.scatter_(2, wide, keys)
        self.values.scatter_(2, wide, values)


def take_vectors(vectors: Tensor, index: Tensor) -> Tensor:
    """Rows `index` `[b, H, n]` of `vectors` `[b, H, N, D]`."""
    return vectors.gather(2, index[..., None].expand(-1, -1, -1, vectors.shape[-1]))
