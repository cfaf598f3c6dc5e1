"""Batches as a function of (seed, index, rank), so that resuming needs no loader state."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from kvpop.data.corpus import Corpus, Document, seeded_order
from kvpop.errors import KvpopError


class Span(NamedTuple):
    """Where a document lies in a batch: `input_ids[row, start:stop]`."""

    row: int
    start: int
    stop: int
    prompt_length: int | None  # counted from `start`


class TrainingBatch(NamedTuple):
    """Rows of documents. Whatever lies outside the spans is padding: token 0 at position 0."""

    input_ids: torch.Tensor  # [batch, S]
    position_ids: torch.Tensor  # [batch, S], from 0 in each span
    spans: list[Span]

    @classmethod
    def of(cls, tokens: torch.Tensor) -> "TrainingBatch":
        """Make a batch of one text `[S]` with no prompt."""
        positions = torch.arange(len(tokens), device=tokens.device)
        return cls(tokens[None], positions[None], [Span(0, 0, len(tokens), None)])


def collate(rows: Sequence[Sequence[Document]]) -> TrainingBatch:
    """Lay each row's documents end to end, and pad on the right to the longest row."""
    width = max((sum(len(document.tokens) for document in row) for row in rows), default=0)
    input_ids = torch.zeros(len(rows), width, dtype=torch.long)
    position_ids = torch.zeros_like(input_ids)
    spans = []
    for row, documents in enumerate(rows):
        start = 0
        for document in documents:
            stop = start + len(document.tokens)
            input_ids[row, start:stop] = document.tokens
            position_ids[row, start:stop] = torch.arange(stop - start)
            spans.append(Span(row, start, stop, document.prompt_length))
            start = stop
    return TrainingBatch(input_ids, position_ids, spans)


class Batches:
    """An endless series of batches: epoch after epoch, each a permutation of the rows from (seed, epoch)."""

    def __init__(self, corpus: Corpus, *, batch_size: int, length: int, packing: bool, seed: int) -> None:
        if batch_size < 1:
            raise KvpopError(f"The batch size must be 1 or more, not {batch_size}.")
        if not len(corpus):
            raise KvpopError("There are no documents to make batches from. Add data or raise the limit.")
        lengths = corpus.lengths
        if lengths.max() > length:
            raise KvpopError(
                f"A document of {lengths.max()} tokens does not fit a row of {length}. "
                "Load the corpus with the same length."
            )
        self._corpus = corpus
        self._batch_size = batch_size
        self._seed = seed
        self._packed = pack(lengths, length) if packing else None

    @property
    def rows(self) -> int:
        """The number of rows in an epoch."""
        return len(self._corpus if self._packed is None else self._packed)

    def get(self, index: int, rank: int = 0, world_size: int = 1, skip: int = 0) -> TrainingBatch:
        """Return one rank's batch number `index`, counted after `skip` rows.

        Together, the ranks see what one rank with a larger batch would.
        """
        if index < 0 or not 0 <= rank < world_size:
            raise KvpopError(f"There is no batch {index} for rank {rank} of {world_size}: both count from 0.")
        first = skip + (index * world_size + rank) * self._batch_size
        return collate([self._documents(number) for number in range(first, first + self._batch_size)])

    def _documents(self, row_number: int) -> list[Document]:
        epoch, place = divmod(row_number, self.rows)
        row = int(_epoch_order(self.rows, self._seed, epoch)[place])
        if self._packed is None:
            return [self._corpus[row]]
        return [self._corpus[index] for index in self._packed[row]]


@lru_cache(maxsize=4)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return seeded_order(rows, seed, epoch)


def pack(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Fit documents into rows of `capacity` tokens by best-fit decreasing. A row lists indices into `lengths`."""
    rows: list[list[int]] = []
    # Rows are filed under their free space, so a search covers at most `capacity` values.
    rows_with_space: dict[int, list[list[int]]] = {}
    spaces: list[int] = []
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        tightest = bisect_left(spaces, length)
        if tightest < len(spaces):
            space = spaces[tightest]
            row = rows_with_space[space].pop()
            if not rows_with_space[space]:
                del rows_with_space[space]
                del spaces[tightest]
        else:
            space = capacity
            row = []
            rows.append(row)
        row.append(index)
        left = space - length
        if left not in rows_with_space:
            insort(spaces, left)
        rows_with_space.setdefault(left, []).append(row)
    return rows
