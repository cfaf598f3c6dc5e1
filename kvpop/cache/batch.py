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
        return Group(self.requests.to(device), self.regular)

    def rows(self, *flat: Tensor) -> tuple[Tensor, ...]:
        """Arrange each `[T, ...]` as `[R, longest, ...]`. A shorter request's row is filled with its last token."""
        requests = self.requests
        if self.regular:
            return tuple(tokens.unflatten(0, (-1, requests.longest)) for tokens in flat)
        index = requests.start[:, None]
        if requests.longest > 1:
            offsets = torch.arange(requests.longest, device=index.device)
            index = index + offsets.minimum(requests.count[:, None] - 1)
        index = index.clamp(0, len(flat[0]) - 1)
        return tuple(tokens[index] for tokens in flat)


class Batch(NamedTuple):
    """A call's requests, in groups. Those with at most one token are one group, whose step has static shapes."""

    groups: list[Group]

    @classmethod
    def of(cls, requests: Requests, counts: Sequence[int]) -> "Batch":
        """Group `requests` by their `counts` of tokens, which are the host's copy of that column."""
        rows_by_length = defaultdict(list)
        for row, count in enumerate(counts):
            # Lengths in a group differ less than fourfold, which bounds its filler.
            power_of_four = (max(0, count - 1).bit_length() + 1) // 2
            rows_by_length[power_of_four].append(row)
        groups = []
        for rows in rows_by_length.values():
            # A lone group keeps the caller's table, whose address a CUDA graph may hold.
            table = requests.table if len(rows_by_length) == 1 else requests.table[rows]
            longest = max(1, *(counts[row] for row in rows))
            groups.append(Group(Requests(table, longest)))
        return cls(groups)
