"""Holds the tokens that `generate` is given against what a cache has seen. It only reads, and decides."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.cache.history import REWRITTEN
from kvpop.cache.sequences import Sequences
from kvpop.errors import KvpopError


class ResumePoint(NamedTuple):
    """The state that each row goes on from."""

    source: Sequences
    rows: Tensor | None
    """For each row given, its sequence in `source`. None if each has its own."""
    reads_again: bool = False
    """Whether only those sequences' protection is kept, and their tokens are read again from the start."""


def check_something_is_new(sequences: Sequences, input_ids: Tensor | None, real: Tensor) -> None:
    lengths = real.sum(1, keepdim=True)
    seen_whole = sequences.rows.seen_in(input_ids, real) & (sequences.rows.lengths == lengths)
    if seen_whole.any(1).all():
        raise KvpopError(
            f"The cache has seen all {real.shape[1]} tokens that generate() was given, so none is new. Pass the "
            "whole conversation with its new tokens (after cache.prefill, leave the prompt's last token for "
            "generate), or call cache.reset() to start another."
        )


def continuation_of(sequences: Sequences, input_ids: Tensor | None, real: Tensor) -> ResumePoint | None:
    """Return where the rows go on, if each continues one of `sequences`. After a beam search, that is the winner."""
    seen = sequences.rows
    matches = seen.seen_in(input_ids, real) & (seen.lengths < real.sum(1, keepdim=True))
    if not matches.any(1).all():
        return None
    if len(real) == len(sequences) and matches.diagonal().all():
        return ResumePoint(sequences, None)
    longest = (matches * (1 + seen.lengths)).argmax(1)
    return ResumePoint(sequences, longest)


def restart_of(sequences: Sequences, input_ids: Tensor | None, real: Tensor) -> ResumePoint:
    """Return the conversations that the rows are edits of, or refuse rows that are other conversations."""
    matches = None if input_ids is None else sequences.rows.opening_in(input_ids, real)
    if matches is None or not matches.any(1).all():
        raise KvpopError(
            "The first tokens given to generate(), or their attention mask, are not those that the cache has seen. "
            "Pass the whole conversation, from its first prompt on, or call cache.reset() to start another."
        )
    # Of openings that match, a row's own is the longest, or else the one in its own place.
    own_place = torch.eye(*matches.shape).to(matches)
    preference = 1 + 2 * sequences.rows.opening_lengths + own_place
    return ResumePoint(sequences, (matches * preference).argmax(1), reads_again=True)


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
