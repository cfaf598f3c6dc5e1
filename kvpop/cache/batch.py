"""One call's tokens: flat, with no padding, each request's in one range."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import Requests


class Request(NamedTuple):
    """`tokens` of a call from its token `first` on, after the `seen` of earlier calls. The first `protected` stay."""

    page: int
    first: int
    tokens: int
    seen: int
    protected: int


class Group(NamedTuple):
    """Requests that are scored together. They are `regular` if they are the call's only ones, in order and alike."""

    requests: Requests
    regular: bool = False

    def to(self, device: torch.device) -> "Group":
        return Group(Requests(self.requests.table.to(device), self.requests.longest), self.regular)

    def rows(self, tokens: Tensor) -> Tensor:
        """`[T, ...]` as `[requests, longest, ...]`. A shorter request's row is filled with its last token."""
        table, longest = self.requests
        if self.regular:
            return tokens.unflatten(0, (-1, longest))
        offsets = torch.arange(longest, device=table.device).minimum(table[:, 2:3] - 1)
        return tokens[(table[:, 1:2] + offsets).clamp(0, len(tokens) - 1)]


class Batch(NamedTuple):
    """The requests with at most one token, whose step has static shapes, and those with more."""

    steps: Group | None
    chunks: Group | None

    @classmethod
    def of(cls, requests: Sequence[Request], device: torch.device) -> "Batch":
        def group(members: list[Request]) -> Group:
            table = torch.tensor(members, dtype=torch.int32, device=device)
            return Group(Requests(table, max(1, *(member.tokens for member in members))))

        kinds = ([each for each in requests if (each.tokens > 1) == longer] for longer in (False, True))
        return cls(*(group(members) if members else None for members in kinds))
