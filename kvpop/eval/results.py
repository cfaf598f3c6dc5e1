"""Finished rows, kept in `rows.jsonl` as they arrive."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kvpop.errors import KvpopError
from kvpop.eval.rows import FORMAT, FORMAT_VERSION, Row
from kvpop.files import exclusive
from kvpop.journal import Journal

_ROW = TypeAdapter(Row)


class Results:
    """Without a folder, rows are only held in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._journal = None if folder is None else Journal(folder / "rows.jsonl", FORMAT, FORMAT_VERSION)
        self.rows: dict[str, Row] = {}
        if self._journal is not None:
            rows = [
                _checked(record, number, self._journal.path)
                for number, record in enumerate(self._journal.read(), 1)
            ]
            self.rows = {row.key: row for row in rows}

    def exclusive(self) -> AbstractContextManager[None]:
        return nullcontext() if self._journal is None else exclusive(self._journal.path)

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
    if row.score < -1e-3 or (row.text is not None and row.score not in (0, 1)):
        raise KvpopError(f"{path}, row {number}, has the impossible score {row.score}. {fix}")
    return row
