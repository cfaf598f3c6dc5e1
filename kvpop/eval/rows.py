"""The rows of an evaluation, each one case under one policy, budget and seed, and the file that keeps them."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kvpop.errors import KvpopError
from kvpop.files import exclusive
from kvpop.journal import Journal
from kvpop.policy import EVEN

FORMAT = "kvpop-results"
FORMAT_VERSION = 1
DENSE = "dense"
RANDOM_BASELINE = "random"
LOOKUP = "lookup"
ROWS_FILE = "rows.jsonl"


@dataclass(frozen=True)
class Row:
    task: str
    case: str
    """Rows of one case are one cluster in the statistics."""
    policy: str
    """The name in tables. Several seeds of one training recipe share it."""
    budget: int | None
    """None for the dense model, as are `sinks` and `window`."""
    seed: int
    sample: int
    score: float
    """The mean KL for the task `kl`, the answers' mean loss for `lookup`, and else 1 if right and 0 if wrong."""
    model: str
    identity: str
    """The policy with all its options, or a digest of its weights."""
    sinks: int | None
    window: int | None
    protect_prompt: bool | int
    tokens: int
    """Tokens that the model saw: what a dense cache would hold."""
    peak_slots: int
    """The most that any KV head held."""
    nbytes: int
    """All state of this one sequence, the policy's own included."""
    evicted: bool
    settings: dict[str, Any]
    """Whatever else decides the result: the weights' fingerprint, dtype, length, sampling."""
    versions: dict[str, str]
    top1: float | None = None
    generated: int | None = None
    truncated: bool | None = None
    text: str | None = None
    allocation: str = EVEN
    """How the heads share the budget: even, or by layer or by head, with a digest of the shares."""
    key: str = ""
    """A digest of all that decides this row. A run skips the keys that it finds finished."""
    dense_loss: float | None = None
    """For `lookup`: the answers' loss with the whole document."""
    blind_loss: float | None = None
    """The same without it."""

    @property
    def help(self) -> float:
        """For `lookup`: by how much the whole document lowers the answers' loss."""
        assert self.dense_loss is not None and self.blind_loss is not None
        return self.blind_loss - self.dense_loss

    @property
    def gain(self) -> float:
        """The same of what the cache has kept of it."""
        assert self.blind_loss is not None
        return self.blind_loss - self.score


_ROW = TypeAdapter(Row)


class Results:
    """Finished rows by key, kept in `rows.jsonl` as they arrive. Without a folder, they are only held in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._journal = None if folder is None else Journal(folder / ROWS_FILE, FORMAT, FORMAT_VERSION)
        self.rows: dict[str, Row] = {}
        if self._journal is not None:
            for number, record in enumerate(self._journal.read(), 1):
                row = _checked(record, number, self._journal.path)
                # The KL of a model that overflowed is no result.
                if math.isfinite(row.score):
                    self.rows[row.key] = row

    def exclusive(self) -> AbstractContextManager[None]:
        """Refuse other runs that would write these rows, until the block ends."""
        return nullcontext() if self._journal is None else exclusive(self._journal.path)

    def reuse(self, rows: Mapping[str, Row]) -> None:
        """Take in `rows` that were found among the stored ones. One whose grade has changed is stored again."""
        for key, row in rows.items():
            if self.rows.setdefault(key, row).score != row.score:
                self.add(row)

    def add(self, row: Row) -> None:
        self.rows[row.key] = row
        if self._journal is not None:
            self._journal.append([asdict(row)])


def _checked(record: dict[str, Any], number: int, path: Path) -> Row:
    fix = "Remove that line, and it will be computed again."
    try:
        row = _ROW.validate_python(record)
    except ValidationError as error:
        problem = error.errors()[0]
        raise KvpopError(
            f"{path}, row {number}, has a bad {problem['loc'][0]}: {problem['msg']}. {fix}"
        ) from None
    # A KL may fall just below 0 by rounding.
    negative = row.score < -1e-3
    neither_right_nor_wrong = row.text is not None and row.score not in (0, 1)
    if negative or neither_right_nor_wrong:
        raise KvpopError(f"{path}, row {number}, has the impossible score {row.score}. {fix}")
    if row.task == LOOKUP and (row.dense_loss is None or row.blind_loss is None):
        raise KvpopError(f"{path}, row {number}, lacks its dense_loss or blind_loss. {fix}")
    return row
