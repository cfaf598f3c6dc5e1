"""One call's tokens: flat, with no padding, each request's in one range."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import Requests


class Group(NamedTuple):
    """Requests that are scored together. They are `regular` if they are the call's only ones, in order and alike."""

    requests: Requests
    regular: bool = False

    def to(self, device: torch.device) -> "Group":
        return Group(Requests(self.requests.table.to(device), self.requests.longest), self.regular)

    def rows(self, *flat: Tensor) -> tuple[Tensor, ...]:
        """Each `[T, ...]` as `[requests, longest, ...]`. A shorter request's row is filled with its last token."""
        table, longest = self.requests
        if self.regular:
            return tuple(tokens.unflatten(0, (-1, longest)) for tokens in flat)
        index = table[:, 1:2]
        if longest > 1:
            index = index + torch.arange(longest, device=table.device).minimum(table[:, 2:3] - 1)
        index = index.clamp(0, len(flat[0]) - 1)
        return tuple(tokens[index] for tokens in flat)


class Batch(NamedTuple):
    """The requests with at most one token are one group, whose step has static shapes."""

    groups: list[Group]

    @classmethod
    def of(cls, table: Tensor, tokens: Sequence[int]) -> "Batch":
        """`table` is that of `Requests`, and `tokens` the host's copy of each row's count."""
        alike = defaultdict(list)
        for row, count in enumerate(tokens):
            # Lengths in a group differ less than fourfold, which bounds its filler.
            alike[(max(0, count - 1).bit_length() + 1) // 2].append(row)
        parts = ((table[rows] if len(alike) > 1 else table, rows) for rows in alike.values())
        return cls([Group(Requests(part, max(1, *(tokens[row] for row in rows)))) for part, rows in parts])
