"""Files of records, read one at a time. Top-level keys come in lower case.

Not through `datasets`, which converts a whole file before its first row, and guesses types: "007" would become 7.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kvpop.data.columnar import columnar_rows
from kvpop.data.delimited import delimited_rows
from kvpop.data.readers import PathLike, Record, Rows, kind_of, located, lower_keys, read_lines
from kvpop.errors import KvpopError

_START_OF_VALUE = re.compile(r"[^\s,]")
# Python refuses to convert a number of thousands of digits.
_LONGEST_INTEGER = 640
_JSON = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) <= _LONGEST_INTEGER else digits)


class NoRecordsError(KvpopError):
    """A file can be read, but holds something other than records."""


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
        if not isinstance(record, dict):
            raise NoRecordsError(
                f'{place}: Found {record!r:.30}, which is not an object. Write a text as {{"text": ...}}.'
            )
        with located(place):
            record = lower_keys(record)
        yield Numbered(number, place, record)
    if empty:
        raise NoRecordsError(f"{path} is empty. Give a file with at least one record.")


def _json_lines(path: PathLike) -> Rows:
    filled = ((number, line) for number, line in enumerate(read_lines(path), start=1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index == 0 and line.lstrip().startswith("["):
            # One array, under the name of JSON Lines.
            yield from _json(path)
            return
        with located(f"{path}, line {number}"):
            try:
                record = _JSON.decode(line.rstrip())
            except json.JSONDecodeError as error:
                raise KvpopError(
                    f"{_not_json(error)} JSON Lines holds one whole JSON object a line; fix or remove this one."
                ) from error
        yield "line", number, record


def _json(path: PathLike) -> Rows:
    """Read an array of objects, or objects one after another. A value that spans lines is read with all the rest."""
    lines = read_lines(path)
    for number, line in enumerate(lines, start=1):
        try:
            with located(f"{path}, line {number}"):
                try:
                    values = list(_json_values(line, number))
                except json.JSONDecodeError:
                    values = list(_json_values(line + "".join(lines), number))
        except json.JSONDecodeError as error:
            raise KvpopError(
                f"{path}, line {number + error.lineno - 1}: {_not_json(error)} Fix it there."
            ) from error
        for start, value in values:
            if isinstance(value, list):
                yield from (("item", item, record) for item, record in enumerate(value, start=1))
            else:
                yield "line", start, value


def _json_values(text: str, line: int) -> Iterator[tuple[int, Any]]:
    """Yield each value in `text`, which begins at `line`, with the line on which the value begins."""
    counted = end = 0
    while found := _START_OF_VALUE.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        value, end = _JSON.raw_decode(text, found.start())
        yield line, value


def _not_json(error: json.JSONDecodeError) -> str:
    if not error.doc[error.pos :].strip():
        return "Not valid JSON (a bracket is never closed)."
    return f"Not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."


READERS: dict[str, Callable[[PathLike], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson"), _json_lines),
    ".json": _json,
    **dict.fromkeys((".csv", ".tsv"), delimited_rows),
    **dict.fromkeys((".parquet", ".arrow"), columnar_rows),
}
