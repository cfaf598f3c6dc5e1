"""Files of records, read one at a time. Top-level keys come in lower case.

Not through `datasets`, which converts a whole file before its first row, and guesses types: "007" would become 7.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kvpop.data.readers import (
    PathLike,
    Record,
    kind_of,
    located,
    lower_keys,
    opened,
    read_blocks,
    reading,
    without_nul,
)
from kvpop.errors import KvpopError

_ROWS_AT_ONCE = 64
_LONGEST_CELL = 2**31 - 1
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
Rows = Iterator[tuple[str, int, Any]]


class Numbered(NamedTuple):
    number: int
    place: str
    """For error messages."""
    record: Record


def read_records(path: PathLike) -> Iterator[Numbered]:
    """Read a file's records in the way that its extension says. An unknown one is taken for JSON Lines."""
    empty = True
    for unit, number, record in READERS.get(kind_of(path), _json_lines)(path):
        place = f"{path}, {unit} {number}"
        empty = False
        with located(place):
            if not isinstance(record, dict):
                raise KvpopError(
                    f'Found {record!r:.30}, which is not an object. Write a text as {{"text": ...}}.'
                )
            record = lower_keys(record)
        yield Numbered(number, place, record)
    if empty:
        raise KvpopError(f"{path} is empty. Give a file with at least one record.")


def without_nulls(value: Any) -> Any:
    """Restore the record that an Arrow row was written from: Arrow fills each key that it lacks with null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _json_lines(path: PathLike) -> Rows:
    with opened(path) as lines:
        for number, line in enumerate(lines, start=1):
            if not without_nul(line, path).strip():
                continue
            place = f"{path}, line {number}"
            if line.lstrip().startswith("["):
                raise KvpopError(
                    f"{place}: Found a JSON array. If that is the whole file, end its name in .json."
                )
            try:
                yield "line", number, json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                raise KvpopError(
                    f"{place}: Not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
                    "JSON Lines holds one whole JSON object a line; fix or remove this one."
                ) from error


def _json(path: PathLike) -> Rows:
    """Read an array of objects, or objects one after another."""
    blocks = read_blocks(path)
    decoder = json.JSONDecoder()
    line = 1
    items = 0
    text = next(blocks)
    at = 0
    if array := text.lstrip().startswith("["):
        at = text.index("[") + 1
        line += text.count("\n", 0, at)
    is_open = array
    while True:
        start = _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        if is_open and text.startswith("]", at):
            is_open = False
            at += 1
            continue
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # The record may go on in what has not been read. Doubling keeps a long one linear.
            if more := _at_least(blocks, len(text) - at):
                text = text[at:] + more
                at = 0
                continue
            if at == len(text) and not is_open:
                return
            where = line + text.count("\n", at, error.pos)
            cause = error.msg.removesuffix(" at") if at < len(text) else "the array is never closed"
            raise KvpopError(f"{path}, line {where}: Not valid JSON ({cause}). Fix it there.") from error
        items += 1
        yield ("item", items, record) if array else ("line", line, record)
        line += text.count("\n", at, end)
        at = end


def _at_least(blocks: Iterator[str], characters: int) -> str:
    """Read one block, and more until there are so many characters or the file ends."""
    taken = [next(blocks, "")]
    while taken[-1] and (characters := characters - len(taken[-1])) > 0:
        taken.append(next(blocks, ""))
    return "".join(taken)


def _delimited(path: PathLike) -> Rows:
    """Read CSV or TSV. Every cell is text, and an empty one is a missing field."""
    delimiter, name = ("\t", "tab") if kind_of(path) == ".tsv" else (",", "comma")
    fix = f"Save it as {name}-separated values, with the field names in the first row."
    csv.field_size_limit(_LONGEST_CELL)
    with opened(path) as file:
        lines = (without_nul(line, path) for line in file)
        cells = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        rows = ((number, row) for number, row in enumerate(cells, 1) if "".join(row).strip())
        try:
            _, header = next(rows, (0, []))
            if len(header) == 1 and re.search("[;|,\t]", header[0]):
                raise KvpopError(f"The first row of {path} has no {name}s. {fix}")
            named = [column for column in header if column]
            if len(named) > len(set(named)):
                raise KvpopError(f"Two columns of {path} have one name. Rename one.")
            for number, row in rows:
                if len(row) != len(header):
                    raise KvpopError(
                        f"{path}, row {number}: It has {len(row)} cell(s), and the header has {len(header)}. {fix}"
                    )
                yield "row", number, {key: cell or None for key, cell in zip(header, row, strict=True)}
        except csv.Error as error:
            raise KvpopError(f"{path} is not valid CSV ({error}). {fix}") from error


def _columnar(path: PathLike) -> Rows:
    import datasets
    import pyarrow.parquet

    arrow = kind_of(path) == ".arrow"
    try:
        with reading(path):
            batches = (
                datasets.Dataset.from_file(str(path)).data.table.to_batches(_ROWS_AT_ONCE)
                if arrow
                else pyarrow.parquet.ParquetFile(path).iter_batches(_ROWS_AT_ONCE)
            )
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield "row", number, without_nulls(row)
    except pyarrow.ArrowException as error:
        kind = "Arrow" if arrow else "Parquet"
        raise KvpopError(f"{path} is not a whole {kind} file ({error}). Write or fetch it again.") from error


READERS: dict[str, Callable[[PathLike], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson"), _json_lines),
    ".json": _json,
    **dict.fromkeys((".csv", ".tsv"), _delimited),
    **dict.fromkeys((".parquet", ".arrow"), _columnar),
}
