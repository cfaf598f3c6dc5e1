"""From the name of a source to its records, and to a digest that changes when they do."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from kvpop.data.builtin import BUILTIN
from kvpop.data.columnar import ROWS_AT_ONCE, records_of
from kvpop.data.folders import data_files
from kvpop.data.readers import Record, kind_of, located, lower_keys, read_blocks, reading
from kvpop.data.tables import READERS, read_records
from kvpop.errors import KvpopError
from kvpop.transfers import transferring

_RECORDS = re.compile(
    r'\s*\[?\s*\{[^{]*"(text|messages|conversations|instruction|prompt)"\s*:', re.IGNORECASE
)
_HUB_NAME = re.compile(r"hf:(?P<name>[\w-][\w.-]*/[\w.-]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")


class Entry(NamedTuple):
    default_id: str
    place: str  # for error messages
    record: Record
    blocks: Callable[[], Iterator[str]] | None = None  # of a file that is one text, in place of a record


class Source(NamedTuple):
    digest: Callable[[], str]  # covers all that decides the entries' ids and records
    entries: Callable[[], Iterator[Entry]]


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    """Holds records that are in memory: a `datasets.Dataset`, or a list. It prints as their name."""

    rows: Any
    name: str = ""

    def __repr__(self) -> str:
        return self.name or f"<{len(self.rows)} records>"


DataSource: TypeAlias = str | Records


def named(data: Any) -> Any:
    """Return a `DataSource`, or a list of them, from paths, `datasets.Dataset`s and lists of records."""
    if isinstance(data, Records):
        return data
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    listed = isinstance(data, list | tuple)
    if listed and not any(isinstance(each, Mapping) for each in data):
        return list(map(named, data))
    if not (listed or hasattr(data, "_fingerprint")):
        raise KvpopError(
            f"Data is a path, hf:owner/name, a datasets.Dataset or a list of records; got a {type(data).__name__}. "
            'Of a DatasetDict, pick one split, such as data["train"].'
        )
    return Records(data)


def names_of(sources: DataSource | list[Any]) -> str | list[Any]:
    """Return what a config holds of a source, or of a list of them."""
    return list(map(names_of, sources)) if isinstance(sources, list) else str(sources)


def open_source(name: DataSource) -> list[Source]:
    """Open the source that `name` stands for. A folder gives one for each file."""
    if isinstance(name, Records):
        return [_table_source(str(name), name.rows)]
    if name.startswith("hf:"):
        return [_hub_source(name)]
    if name.startswith("builtin:"):
        return [_builtin_source(name)]
    path = Path(name).expanduser()
    if not name or not os.path.exists(path):  # noqa: PTH110, as Path.exists raises if given a long text
        raise KvpopError(
            f"The data source {name[:200]!r} does not exist. Give a file, a folder, "
            "hf:owner/name for a Hub data set, builtin:docs or builtin:code."
        )
    if path.is_dir():
        return [_file_source(path / file, file.as_posix()) for file in data_files(path)]
    return [_file_source(path, path.name)]


def _file_source(path: Path, label: str) -> Source:
    if kind_of(path) in (".xlsx", ".xls", ".ods"):
        raise KvpopError(f"{path} is a spreadsheet. Save it as CSV, with a `text` column.")
    if not path.exists():
        raise KvpopError(f"{path} is a link that leads nowhere. Mend or remove it.")
    if not path.is_file():
        # It is read more than once, which a pipe does not allow.
        raise KvpopError(f"{path} is not a regular file. Save the data to a file and give its path.")

    def entries() -> Iterator[Entry]:
        if kind_of(path) in READERS:
            for number, place, record in read_records(path):
                yield Entry(f"{label}:{number}", place, record)
        elif _RECORDS.match(next(read_blocks(path))):
            raise KvpopError(
                f"{path} holds JSON records, but is named as a plain text. End its name in .json."
            )
        else:
            yield Entry(label, str(path), {}, partial(read_blocks, path))

    def digest() -> str:
        with reading(path), path.open("rb") as file:
            return f"{label}:{hashlib.file_digest(file, 'sha256').hexdigest()}"

    return Source(digest, entries)


def _builtin_source(name: str) -> Source:
    kind = name.removeprefix("builtin:")
    if kind not in BUILTIN:
        known = ", ".join(f"builtin:{known}" for known in BUILTIN)
        raise KvpopError(f"There is no data source {name!r}. Choose from: {known}.")
    texts = BUILTIN[kind]()

    def entries() -> Iterator[Entry]:
        for title, text in texts.items():
            yield Entry(f"{name}/{title}", f"{name}/{title}", {"text": text})

    return Source(lambda: f"{name}:{hashlib.sha256(json.dumps(texts).encode()).hexdigest()}", entries)


def _hub_source(name: str) -> Source:
    import datasets

    parts = _HUB_NAME.fullmatch(name)
    if parts is None:
        raise KvpopError(f"{name!r} does not name a Hub data set. Write hf:owner/name[:config][@split].")
    with transferring(f"Cannot load {name}"):
        try:
            dataset = datasets.load_dataset(parts["name"], parts["config"], split=parts["split"] or "train")
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise KvpopError(
                f"Cannot load {name}: {error} Check the name, config and split (hf:owner/name[:config][@split]), "
                "the network and, for a gated data set, your login."
            ) from error
    return _table_source(name, dataset)


def _table_source(name: str, rows: Any) -> Source:
    def entries() -> Iterator[Entry]:
        stored = _is_stored(rows)
        records = (
            records_of(rows.with_format("arrow", rows.format["columns"]).iter(ROWS_AT_ONCE))
            if stored
            else rows
        )
        for number, row in enumerate(records, start=1):
            if not isinstance(row, Mapping):
                raise KvpopError(f'{name}, row {number} is no record. Write a text as {{"text": ...}}.')
            place = f"{name}, row {number}"
            with located(place):
                record = lower_keys(dict(row) if stored else _without_nulls(dict(row)))
            yield Entry(f"{name}:{number}", place, record)

    def digest() -> str:
        known = getattr(rows, "_fingerprint", None)
        return f"{name}:{known or hashlib.sha256(json.dumps(rows, default=repr).encode()).hexdigest()}"

    return Source(digest, entries)


def _is_stored(rows: Any) -> bool:
    """Tell whether `rows` is a `datasets.Dataset` with no transform, whose Arrow table holds its records."""
    return hasattr(rows, "format") and rows.format["type"] != "custom"


def _without_nulls(value: Any) -> Any:
    """Drop the keys that are null: records that came out of a table have every key that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
