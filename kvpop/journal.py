"""A JSON Lines file that a long job appends to, and reads back after a kill."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kvpop.errors import KvpopError
from kvpop.files import atomic_path, check_format, check_writable, writing


class Journal:
    """A file of records, in which every line also carries the format's `name` and `version`.

    It starts as private as the files `like` it.
    """

    def __init__(self, path: Path, name: str, version: int, like: Sequence[Path] = ()) -> None:
        check_writable(path)
        self.path = path
        self._like = like
        self._header = {"format": name, "format_version": version}
        self._name = name
        self._version = version
        self._whole_bytes: int | None = None
        self._size = 0

    def read(self) -> Iterator[dict[str, Any]]:
        """Yield the records so far. A last line that a kill cut short is left out, and `append` overwrites it."""
        whole_bytes = 0
        opening = json.dumps(self._header)[:-1].encode()
        if self.path.exists():
            self._size = self.path.stat().st_size
            with self.path.open("rb") as file:
                # An editor may have changed the line ends, or removed the last.
                lines = (line for chunk in file for line in chunk.splitlines(keepends=True))
                for number, line in enumerate(lines, 1):
                    begins_as_ours = line[: len(opening)] == opening[: len(line)]
                    is_ended = line.endswith((b"\n", b"\r"))
                    if begins_as_ours and not is_ended and not _is_json(line):
                        break
                    whole_bytes += len(line)
                    if line.strip():
                        yield self._record(number, line)
        self._whole_bytes = whole_bytes

    def append(self, records: Iterable[dict[str, Any]]) -> None:
        assert self._whole_bytes is not None, "read() comes first: it finds where the whole lines end."
        if not self.path.exists():
            with atomic_path(self.path, like=self._like) as draft:
                draft.touch()
        with writing(self.path):
            self._append(records, self._whole_bytes)

    def _append(self, records: Iterable[dict[str, Any]], whole_bytes: int) -> None:
        with self.path.open("a+b") as file:
            if file.tell() != self._size:
                raise KvpopError(
                    f"Another run is writing to {self.path}. Let it end, or give this one its own output."
                )
            file.truncate(whole_bytes)
            lines = "".join(json.dumps(self._header | record) + "\n" for record in records)
            file.seek(max(whole_bytes - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                lines = "\n" + lines
            self._size = whole_bytes + file.write(lines.encode())
            self._whole_bytes = self._size
            file.flush()
            os.fsync(file.fileno())

    def _record(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(line)
        except ValueError as error:
            raise KvpopError(
                f"{self.path}, line {number}, is not JSON. Remove it, or write elsewhere."
            ) from error
        check_format(self.path, record, self._name, self._version)
        return {key: value for key, value in record.items() if key not in self._header}


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
