"""Tokenized documents in a memory-mapped Arrow file, and selections of them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kvpop.data.pieces import Piece, digest64
from kvpop.errors import KvpopError

_ROWS_PER_WRITE = 256


class Document(NamedTuple):
    """One sequence of tokens: a conversation, or a piece of a text."""

    id: str
    tokens: torch.Tensor  # int64, [n]
    prompt_length: int | None  # tokens before the first assistant reply; None for plain text


class Corpus:
    """An ordered selection of the documents in an Arrow file. Tokens stay on disk until they are used."""

    def __init__(
        self, dataset: Any, rows: np.ndarray, edit: Callable[[Document], Document] | None = None
    ) -> None:
        self._dataset = dataset
        self._rows = rows
        self._edit = edit

    @classmethod
    def open(cls, path: Path) -> "Corpus":
        """Open all the documents in a file from `write_corpus`."""
        import datasets

        dataset = datasets.Dataset.from_file(str(path))
        return cls(dataset, np.arange(len(dataset)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Document:
        row = int(self._rows[index])
        table = self._dataset.data
        tokens = table["tokens"][row].values.to_numpy().astype(np.int64)
        document = Document(
            table["id"][row].as_py(), torch.from_numpy(tokens), table["prompt_length"][row].as_py()
        )
        return document if self._edit is None else self._edit(document)

    def __iter__(self) -> Iterator[Document]:
        return (self[index] for index in range(len(self)))

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document."""
        return self._column("length")

    @property
    def fingerprint(self) -> str:
        """A digest of the tokens and prompt lengths, in order. Ids, paths and dates have no part in it."""
        return hashlib.sha256(self._column("digest").tobytes()).hexdigest()[:32]

    def take(self, count: int) -> "Corpus":
        """Select the first `count` documents, or all if there are fewer."""
        if count < 0:
            raise KvpopError(f"Cannot take {count} documents. Give a count of 0 or more.")
        return self._select(slice(count))

    def shuffled(self, seed: int) -> "Corpus":
        return self._select(seeded_order(len(self), seed))

    def balanced(self) -> "Corpus":
        """Take one document from each source in turn, until it runs out. Each source keeps its order."""
        sources = self._column("source")
        turns = np.zeros_like(sources)
        for source in np.unique(sources):
            from_source = sources == source
            turns[from_source] = np.arange(from_source.sum())
        return self._select(np.lexsort((sources, turns)))

    def edited(self, edit: Callable[[Document], Document]) -> "Corpus":
        """Apply `edit` to a document whenever it is read. It must keep the document's length."""
        return Corpus(self._dataset, self._rows, edit)

    def split(self, fraction: float, seed: int) -> tuple["Corpus", "Corpus"]:
        """Split into (train, validation), with about `fraction` in validation and neither side empty.

        Pieces of one text stay together, and so do conversations with the same first user message.
        """
        if not 0 < fraction < 1:
            raise KvpopError(f"The validation fraction must lie between 0 and 1, not {fraction}.")
        _, group_of, sizes = np.unique(self._column("group"), return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            raise KvpopError(
                "Cannot split off validation data: all the data comes from a single document (one text, or "
                "conversations with one first user message). Add documents, or set data.validation."
            )
        order = seeded_order(len(sizes), seed)
        held_out_sizes = np.cumsum(sizes[order])[:-1]
        group_count = 1 + np.abs(held_out_sizes - fraction * len(self)).argmin()
        held_out = np.isin(group_of, order[:group_count])
        return self._select(~held_out), self._select(held_out)

    def _select(self, selection: np.ndarray | slice) -> "Corpus":
        return Corpus(self._dataset, self._rows[selection], self._edit)

    def _column(self, name: str) -> np.ndarray:
        return self._dataset.data[name].to_numpy()[self._rows]


def seeded_order(count: int, *seeds: int) -> np.ndarray:
    """Return a permutation of `range(count)` that depends on the seeds alone."""
    # NumPy promises a fixed stream for its bit generators, but not for Generator.permutation.
    keys = np.random.PCG64([int(seed) % 2**64 for seed in seeds]).random_raw(count)
    return np.argsort(keys, kind="stable")


def write_corpus(pieces: Iterable[Piece], path: Path) -> None:
    import pyarrow

    numbers = [(name, pyarrow.int64()) for name in ("prompt_length", "group", "source", "length", "digest")]
    schema = pyarrow.schema([("id", pyarrow.string()), ("tokens", pyarrow.list_(pyarrow.int32())), *numbers])
    rows = map(_row, pieces)
    with path.open("wb") as file, pyarrow.ipc.new_stream(file, schema) as writer:
        while batch := list(islice(rows, _ROWS_PER_WRITE)):
            writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, schema))


def _row(piece: Piece) -> dict[str, Any]:
    digest = digest64([f"{piece.prompt_length}:".encode(), piece.tokens.tobytes()])
    return {**piece._asdict(), "length": len(piece.tokens), "digest": digest}
