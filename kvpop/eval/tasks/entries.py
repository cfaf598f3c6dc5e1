"""A benchmark's records, from the Hub or from files."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from kvpop.data.readers import located, lower_keys, reading
from kvpop.data.sources import Entry, open_source
from kvpop.errors import KvpopError

LIVECODEBENCH = "livecodebench/code_generation_lite"
_HUB_PARTS = re.compile(r"(hf:[^:@]*)(:[^@]*)?(@.*)?", re.DOTALL)
_RELEASE = re.compile(rf"hf:{LIVECODEBENCH}:(?P<all>release_)?v(?P<number>[1-9]\d?)@test")
_FILES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv")


def read_entries(name: str, usual: str) -> Iterator[Entry]:
    """The records of the source `name`. `usual` is the benchmark's own Hub name, with config and split."""
    name = _completed(name, usual)
    path = Path(name).expanduser()
    if name.startswith(f"hf:{LIVECODEBENCH}:"):
        for file in _release_files(name):
            yield from read_entries(file, usual)
    elif path.suffix.lower() == ".csv":
        yield from _csv_entries(path)
    elif path.is_file() and path.suffix.lower() not in _FILES:
        raise KvpopError(f"{path} has no extension that a benchmark is read from. Use {', '.join(_FILES)}.")
    else:
        for source in open_source(name):
            yield from source.entries()


def _completed(name: str, usual: str) -> str:
    """Without this, hf:openai/gsm8k:main would give the training split."""
    given, own = _HUB_PARTS.fullmatch(name), _HUB_PARTS.fullmatch(usual)
    if not given or not own or given[1].lower() != own[1].lower():
        return name
    return own[1] + (given[2] or own[2] or "") + (given[3] or own[3])


def _release_files(name: str) -> Iterator[str]:
    """That repository loads through a script, which `datasets` no longer runs, so its files are fetched."""
    from huggingface_hub import hf_hub_download

    release = _RELEASE.fullmatch(name)
    if release is None:
        raise KvpopError(
            f"{name!r} names no release. Write hf:{LIVECODEBENCH}:v6, or :release_v6 for v1 to v6."
        )
    last = int(release["number"])
    for number in range(1 if release["all"] else last, last + 1):
        try:
            yield hf_hub_download(
                LIVECODEBENCH, f"test{number if number > 1 else ''}.jsonl", repo_type="dataset"
            )
        except OSError as error:
            raise KvpopError(f"Cannot load {name}: {error} Check the release and the network.") from error


def _csv_entries(path: Path) -> Iterator[Entry]:
    fix = "Save it as comma-separated values, with the field names in the first row."
    with reading(path), path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(file, strict=True, skipinitialspace=True)
        try:
            rows = [(n, row) for n, row in enumerate(reader, 1) if "".join(row).strip()]
        except csv.Error as error:
            raise KvpopError(f"{path} is not valid CSV ({error}). {fix}") from error
    if len(rows) < 2:
        raise KvpopError(f"{path} has no records. {fix}")
    header = rows[0][1]
    if len(header) == 1:
        raise KvpopError(f"The first row of {path} has no commas. {fix}")
    for number, row in rows[1:]:
        place = f"{path}, row {number}"
        with located(place):
            if len(row) != len(header):
                raise KvpopError(f"It has {len(row)} cell(s), and the header has {len(header)}. {fix}")
            record = lower_keys(dict(zip(header, row, strict=True)))
        yield Entry(f"{path.name}:{number}", place, record)
