"""Which of a call's flat tokens go to which page."""

from typing import NamedTuple

import torch
from torch import Tensor

COLUMNS = 5
PAGE, START, COUNT, SEEN, PROTECTED = range(COLUMNS)
"""For compiled code, which indexes the table itself."""


class Requests(NamedTuple):
    """A call's requests. Build them with `of`; each column is a view, int32 `[R]`.

    A request with no tokens is left alone. One that has seen nothing blanks its page first, so a page may come dirty.
    """

    table: Tensor
    """int32 `[R, COLUMNS]`: one tensor, so that it reaches a device in one copy and has one address in a graph."""
    longest: int
    """No request has more tokens."""
    steps: int = 0
    """So many of the last rows have at most one token. The rows before them are in the order of their tokens."""

    @classmethod
    def of(
        cls, *, page: Tensor, start: Tensor, count: Tensor, seen: Tensor, protected: Tensor, longest: int
    ) -> "Requests":
        """Build the table from integer columns `[R]`."""
        columns = {PAGE: page, START: start, COUNT: count, SEEN: seen, PROTECTED: protected}
        return Requests(torch.stack([columns[index] for index in range(COLUMNS)], 1).int(), longest)

    @classmethod
    def idle(cls, rows: int, device: torch.device) -> "Requests":
        """Return so many requests that have no tokens."""
        return Requests(torch.zeros(rows, COLUMNS, dtype=torch.int32, device=device), 1)

    @property
    def page(self) -> Tensor:
        """The index of each request's page."""
        return self.table[:, PAGE]

    @property
    def start(self) -> Tensor:
        """The index of its first token in the call. With no tokens, that of any token."""
        return self.table[:, START]

    @property
    def count(self) -> Tensor:  # type: ignore[override]
        """How many tokens it has in the call."""
        return self.table[:, COUNT]

    @property
    def seen(self) -> Tensor:
        """How many it had before, which is the position of its first new token."""
        return self.table[:, SEEN]

    @property
    def protected(self) -> Tensor:
        """How many of its leading tokens are never evicted."""
        return self.table[:, PROTECTED]

    def to(self, device: torch.device) -> "Requests":
        return Requests(self.table.to(device), self.longest, self.steps)

    def only_chunks(self) -> "Requests":
        return Requests(self.table[: len(self.table) - self.steps], self.longest)

    def only_steps(self) -> "Requests":
        return Requests(self.table[len(self.table) - self.steps :], 1)
