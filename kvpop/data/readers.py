"""The one place where files become text and records."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvpop.errors import KvpopError

PathLike = str | os.PathLike[str]
Record = dict[str, Any]

_NOT_UTF8 = (
    "{path} is not UTF-8 text: it has NUL or invalid bytes (binary, compressed or UTF-16?). Save it as UTF-8."
)
_PARQUET_BATCH_ROWS = 64


def read_text(path: PathLike) -> str:
    """The text of a UTF-8 file, without a BOM and with `\\n` line ends."""
    with reading(path):
        text = Path(path).read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise KvpopError(_NOT_UTF8.format(path=path))
    if not text.strip():
        raise KvpopError(f"{path} is empty. Give a file with text in it.")
    return text


def read_records(path: PathLike) -> Iterator[tuple[int, Record]]:
    """(line number, record) for each line of a JSON Lines file. Top-level keys come in lower case."""
    empty = True
    with reading(path), Path(path).open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, start=1):
            if "\0" in line:
                raise KvpopError(_NOT_UTF8.format(path=path))
            if line.strip():
                empty = False
                with located(f"{path}, line {number}"):
                    record = _parse_line(line)
                yield number, record
    if empty:
        raise KvpopError(f"{path} is empty. Give a JSON Lines file with one JSON object a line.")


def read_parquet(path: PathLike) -> Iterator[tuple[int, Record]]:
    """(row number, record) for each row of a Parquet file."""
    import pyarrow
    import pyarrow.parquet

    try:
        with reading(path), pyarrow.parquet.ParquetFile(path) as file:
            if not file.metadata.num_rows:
                raise KvpopError(f"{path} is empty. Give a Parquet file with at least one row.")
            rows = (row for batch in file.iter_batches(_PARQUET_BATCH_ROWS) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield number, table_record(row)
    except pyarrow.ArrowException as error:
        raise KvpopError(f"{path} is not a whole Parquet file ({error}). Write or fetch it again.") from error


def table_record(row: Record) -> Record:
    """An Arrow row as the record it was written from: Arrow fills each key that a row lacks with null."""
    return lower_keys(_without_nulls(row))


def lower_keys(record: Record) -> Record:
    lowered = {key.strip().lower(): value for key, value in record.items()}
    if len(lowered) < len(record):
        raise KvpopError(f"Two of the keys {list(record)} differ only in case or spaces. Remove one.")
    return lowered


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn the ways in which reading a file fails into messages."""
    try:
        yield
    except FileNotFoundError as error:
        raise KvpopError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise KvpopError(f"Cannot read {path}: {error.strerror or error}. Give a readable file.") from error
    except UnicodeDecodeError as error:
        raise KvpopError(_NOT_UTF8.format(path=path)) from error


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any complaint about a record."""
    try:
        yield
    except KvpopError as error:
        raise KvpopError(f"{place}: {error}") from error


def _parse_line(line: str) -> Record:
    fix = "JSON Lines holds one whole JSON object a line; fix or remove this one."
    if line.lstrip().startswith("["):
        raise KvpopError("Found a JSON array. Write its items one a line, for example with jq -c '.[]'.")
    try:
        record = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise KvpopError(f"Not valid JSON ({cause} at column {error.colno}). {fix}") from error
    if not isinstance(record, dict):
        raise KvpopError(f"Found {line.strip()[:30]!r}, which is not an object. {fix}")
    return lower_keys(record)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
