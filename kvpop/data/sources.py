"""From the name of a source to its records, and to a digest that changes when they do."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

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


def open_source(name: str) -> list[Source]:
    """The source that `name` stands for; a folder gives one for each file."""
    if name.startswith("hf:"):
        return [_hub_source(name)]
    if name.startswith("builtin:"):
        return [_builtin_source(name)]
    path = Path(name).expanduser()
    if not name or not path.exists():
        raise KvpopError(
            f"The data source {name!r} does not exist. Give a file, a folder, "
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

    def entries() -> Iterator[Entry]:
        for number, row in enumerate(dataset, start=1):
            yield Entry(f"{name}:{number}", f"{name}, row {number}", table_record(row))

    return Source(f"{name}:{dataset._fingerprint}", entries)
