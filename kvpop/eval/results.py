"""Finished rows, kept in `rows.jsonl` as they arrive."""

from dataclasses import asdict
from pathlib import Path

from kvpop.errors import KvpopError
from kvpop.eval.rows import FORMAT, FORMAT_VERSION, Row
from kvpop.journal import Journal


class Results:
    """Without a folder, rows are only held in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._journal = None if folder is None else Journal(folder / "rows.jsonl", FORMAT, FORMAT_VERSION)
        self.rows: dict[str, Row] = {}
        if self._journal is not None:
            try:
                self.rows = {record["key"]: Row(**record) for record in self._journal.read()}
            except (KeyError, TypeError) as error:
                raise KvpopError(
                    f"{self._journal.path} has a damaged row ({error}). Remove that line."
                ) from error

    def add(self, row: Row) -> None:
        self.rows[row.key] = row
        if self._journal is not None:
            self._journal.append([asdict(row)])
