"""One call's tokens: flat, with no padding, each request's in one range."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvpop.kernels import Requests

Derived = TypeVar("Derived")


class Group(NamedTuple):
    """Requests whose tokens are arranged as rows, for a policy that needs each request's together."""

    requests: Requests
    tokens: Tensor | None
    """Each row's tokens, `[R, longest]`, filled up with its last. None if the call is just those rows, in order."""

    @classmethod
    def of(cls, requests: Requests) -> "Group":
        if requests.longest == 1:
            return Group(requests, requests.start[:, None])
        offsets = torch.arange(requests.longest, device=requests.table.device)
        last = (requests.count[:, None] - 1).clamp(min=0)
        return Group(requests, requests.start[:, None] + offsets.minimum(last))

    def rows(self, flat: Tensor) -> Tensor:
        """Arrange `[T, ...]` as `[R, longest, ...]`."""
        return flat.unflatten(0, (-1, self.requests.longest)) if self.tokens is None else flat[self.tokens]

    def put(self, flat: Tensor, rows: Tensor) -> None:
        """Undo `rows`. `flat` has one more entry than the call has tokens, which takes the filler."""
        if self.tokens is None:
            flat[:-1] = rows.flatten(0, 1)
            return
        offsets = torch.arange(self.requests.longest, device=flat.device)
        flat[self.tokens.where(offsets < self.requests.count[:, None], len(flat) - 1)] = rows


class Places(NamedTuple):
    """Where each of a call's tokens belongs, as `[T]`."""

    request: Tensor
    """Its row of the table, or -1 for a token of no request."""
    position: Tensor


class Batch:
    """A call's requests, and what follows from them alone. That is worked out once, for all layers.

    Args:
        counts: The host's copy of that column. Without it, all rows are one group.
        regular: Whether the requests are all alike, in order, and have every token of the call.
    """

    def __init__(
        self, requests: Requests, counts: Sequence[int] | None = None, regular: bool = False
    ) -> None:
        self.requests = requests
        self.counts = counts
        self.regular = regular
        self._derived: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, requests: Requests, counts: Sequence[int]) -> "Batch":
        """Put the requests with at most one token last. They come in the order of their tokens, with their `counts`."""
        chunks = [count for count in counts if count > 1]
        steps = [count for count in counts if count <= 1]
        if not (chunks and steps):
            # It keeps the caller's table, whose address a CUDA graph may hold.
            return cls(Requests(requests.table, max(chunks, default=1)), counts)
        is_step = torch.tensor([count <= 1 for count in counts], device="cpu")
        order = is_step.argsort(stable=True).to(requests.table.device, non_blocking=True)
        return cls(Requests(requests.table[order], max(chunks), len(steps)), chunks + steps)

    def once(self, key: Hashable, derive: Callable[[], Derived]) -> Derived:
        """Return what `derive` gave when first asked. Not for a step that a CUDA graph may record at its second use."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    def to(self, device: torch.device) -> "Batch":
        if device == self.requests.table.device:
            return self
        return self.once(device, lambda: Batch(self.requests.to(device), self.counts, self.regular))

    def whole(self) -> Group:
        """Return all requests as one group."""
        return Group(self.requests, None) if self.regular else Group.of(self.requests)

    def groups(self) -> list[Group]:
        """Return the requests in groups whose lengths differ less than fourfold, which bounds their filler."""
        return self.once("groups", self._group)

    def places(self, tokens: int) -> Places:
        return self.once("places", lambda: self._place(tokens))

    def _group(self) -> list[Group]:
        if self.counts is None:
            return [self.whole()]
        table = self.requests.table
        counts, order = torch.tensor(self.counts, device="cpu").clamp(min=1).sort()
        by_length = table[order.to(table.device, non_blocking=True)]
        alike = [list(run) for _, run in groupby(counts.tolist(), _power_of_four)]
        tables = by_length.split([len(run) for run in alike])
        return [Group.of(Requests(own, run[-1])) for own, run in zip(tables, alike, strict=True)]

    def _place(self, tokens: int) -> Places:
        """Take a running sum, to which a request adds its numbers at its first token, until after its last."""
        requests = self.requests
        start = requests.start
        numbers = torch.arange(1, len(start) + 1, dtype=start.dtype, device=start.device)
        marks = torch.stack([numbers, requests.seen - start])
        changes = marks.new_zeros(2, tokens + 1)
        changes.index_add_(1, start, marks)
        changes.index_add_(1, start + requests.count, marks, alpha=-1)
        number, shift = changes[:, :tokens].cumsum(1, dtype=torch.int32)
        return Places(number - 1, shift + torch.arange(tokens, dtype=torch.int32, device=start.device))


def _power_of_four(count: int) -> int:
    return ((count - 1).bit_length() + 1) // 2
