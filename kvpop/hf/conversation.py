"""Holds the tokens that `generate` is given against what a cache has seen. It only reads, and decides."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.cache.history import REWRITTEN
from kvpop.cache.sequences import Sequences


def continued_rows(sequences: Sequences, input_ids: Tensor | None, real: Tensor) -> Tensor | None:
    """Return, for each row given, the one of `sequences` that it continues. None unless every row continues one.

    After a beam search, that is the beam that won.
    """
    seen = sequences.rows
    matches = seen.seen_in(input_ids, real) & (seen.lengths < real.sum(1, keepdim=True))
    if not matches.any(1).all():
        return None
    if len(real) == len(sequences) and matches.diagonal().all():
        return torch.arange(len(real))
    return (matches * (1 + seen.lengths)).argmax(1).cpu()


def edited_rows(sequences: Sequences, input_ids: Tensor, real: Tensor) -> Tensor | None:
    """Return, for each row given, the one of `sequences` that has the same opening. None unless every row has one."""
    matches = sequences.rows.opening_in(input_ids, real)
    if not matches.any(1).all():
        return None
    return (matches * (1 + sequences.rows.opening_lengths)).argmax(1).cpu()


class Backlog(NamedTuple):
    """The tokens of a prompt `[b, T]` that a cache has not seen."""

    unseen: Tensor
    """bool `[b, T]`."""
    start: int
    """The first column with such a token."""
    cached_end: int
    """The column after the last that any row has seen."""

    @classmethod
    def of(cls, real: Tensor, lengths: Tensor) -> "Backlog":
        """`real` `[b, T]` is false on padding, and `lengths` `[b]` counts what each row has seen."""
        unseen = real & (real.cumsum(1) > lengths[:, None])
        start = int(unseen.any(0).byte().argmax())
        cached_columns = (real & ~unseen).any(0).cpu().nonzero()
        cached_end = int(cached_columns.max()) + 1 if len(cached_columns) else 0
        return cls(unseen, start, cached_end)

    def before_last_chunk(self, chunk_size: int) -> int:
        """Return the column after as many whole chunks as leave at least one token."""
        remaining = self.unseen.shape[1] - self.cached_end
        return self.cached_end + (remaining - 1) // chunk_size * chunk_size

    def before_template_tail(self) -> int:
        """Return the column from which a chat template may write the prompt anew in the next turn."""
        return max(self.cached_end, self.unseen.shape[1] - REWRITTEN)
