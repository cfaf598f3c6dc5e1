"""From the name of a source to its records, and to a digest that changes when they do."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kvpop.data.builtin import BUILTIN
from kvpop.data.readers import Record, read_parquet, read_records, read_text, reading, table_record
from kvpop.errors import KvpopError

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_SPREADSHEETS = (".csv", ".tsv", ".xlsx")
# Without .json, which in a folder of data is usually metadata.
_READ_IN_FOLDERS = (".jsonl", ".ndjson", ".parquet", ".txt", ".md", ".rst")
_HUB_NAME = re.compile(r"hf:(?P<name>[\w-][\w.-]*/[\w.-]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")


class Entry(NamedTuple):
    default_id: str
    place: str  # for error messages
    record: Record


class Source(NamedTuple):
    digest: str  # covers all that decides the entries' ids and records
    entries: Callable[[], Iterator[Entry]]


class Held(str):
    """The name of records that are in memory. It goes wherever a file's would, and takes them along."""

    records: Any


def named(data: Any) -> Any:
    """A source's name, or a list of them, from paths, `datasets.Dataset`s and lists of records."""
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
    name = Held(f"<{len(data)} records>")
    name.records = data
    return name


def open_source(name: str) -> list[Source]:
    """The source that `name` stands for; a folder gives one for each file."""
    if isinstance(name, Held):
        return [_table_source(name, name.records)]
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
        return [_file_source(path / file, file.as_posix()) for file in _data_files(path)]
    return [_file_source(path, path.name)]


def _data_files(folder: Path) -> list[Path]:
    found = [
        file.relative_to(folder)
        for file in folder.rglob("*")
        if file.suffix.lower() in _READ_IN_FOLDERS and not file.is_dir()
    ]
    visible = sorted(file for file in found if not any(part.startswith(".") for part in file.parts))
    if not visible:
        raise KvpopError(
            f"The folder {folder} has no {', '.join(_READ_IN_FOLDERS)} file. Add one, or name each file."
        )
    return visible


def _file_source(path: Path, label: str) -> Source:
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise KvpopError(f"{path} is a spreadsheet. Convert it to JSON Lines or Parquet with a `text` field.")
    if not path.is_file():
        # It is read twice, for the digest and for the records, which a pipe does not allow.
        raise KvpopError(f"{path} is not a regular file. Save the data to a file and give its path.")

    def entries() -> Iterator[Entry]:
        if suffix in _JSON_LINES:
            for line, record in read_records(path):
                yield Entry(f"{label}:{line}", f"{path}, line {line}", record)
        elif suffix == ".parquet":
            for row, record in read_parquet(path):
                yield Entry(f"{label}:{row}", f"{path}, row {row}", record)
        else:
            yield Entry(label, str(path), {"text": read_text(path)})

    with reading(path), path.open("rb") as file:
        return Source(f"{label}:{hashlib.file_digest(file, 'sha256').hexdigest()}", entries)


def _builtin_source(name: str) -> Source:
    kind = name.removeprefix("builtin:")
    if kind not in BUILTIN:
        known = ", ".join(f"builtin:{known}" for known in BUILTIN)
        raise KvpopError(f"There is no data source {name!r}. Choose from: {known}.")
    texts = BUILTIN[kind]()

    def entries() -> Iterator[Entry]:
        for title, text in texts.items():
            yield Entry(f"{name}/{title}", f"{name}/{title}", {"text": text})

    return Source(f"{name}:{hashlib.sha256(json.dumps(texts).encode()).hexdigest()}", entries)


def _hub_source(name: str) -> Source:
    import datasets

    parts = _HUB_NAME.fullmatch(name)
    if parts is None:
        raise KvpopError(f"{name!r} does not name a Hub data set. Write hf:owner/name[:config][@split].")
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
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise KvpopError(f'{name}, row {number} is no record. Write a text as {{"text": ...}}.')
            yield Entry(f"{name}:{number}", f"{name}, row {number}", table_record(dict(row)))

    digest = (
        getattr(rows, "_fingerprint", None)
        or hashlib.sha256(json.dumps(rows, default=repr).encode()).hexdigest()
    )
    return Source(f"{name}:{digest}", entries)
