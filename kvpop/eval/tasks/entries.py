"""A benchmark's records, from the Hub or from files, and the questions and answers in them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvpop.data.delimited import has_decimal_commas
from kvpop.data.readers import Record, kind_of
from kvpop.data.records import checked_text, first_field
from kvpop.data.sources import DataSource, Entry, Records, open_source
from kvpop.data.tables import READERS
from kvpop.errors import KvpopError
from kvpop.transfers import transferring

LIVECODEBENCH = "livecodebench/code_generation_lite"
_HUB_PARTS = re.compile(r"(hf:[^:@]*)(:[^@]*)?(@.*)?", re.DOTALL)
_RELEASE = re.compile(rf"hf:{LIVECODEBENCH}:(?P<all>release_)?v(?P<number>[1-9]\d?)@test")
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]+,\d+\s*")


class Problem(NamedTuple):
    question: str
    """The whole user turn."""
    answer: Any


def text_field(record: Record, *names: str) -> str:
    """Return the first of `names` that the record fills, as text. Tables store some answers as numbers."""
    name = first_field(record, names)
    value = record[name]
    if isinstance(value, float) and not math.isfinite(value):
        raise KvpopError(
            f"`{name}` is {value}, which marks a missing value. Fill it in or remove the record."
        )
    text = checked_text(str(value) if type(value) in (int, float) else value, name)
    if not text.strip():
        raise KvpopError(f"`{name}` is empty. Fill it in or remove the record.")
    return text


def read_entries(name: DataSource, usual: str) -> Iterator[Entry]:
    """Read the records of the source `name`. `usual` is the benchmark's own Hub name, with config and split."""
    if isinstance(name, Records):
        yield from open_source(name)[0].entries()
        return
    name = _completed(name, usual)
    path = Path(name).expanduser()
    if name.startswith(f"hf:{LIVECODEBENCH}:"):
        for file in _release_files(name):
            yield from read_entries(file, usual)
    elif path.is_file() and kind_of(path) not in READERS:
        raise KvpopError(f"{path} has no extension that a benchmark is read from. Use {', '.join(READERS)}.")
    else:
        entries = (entry for source in open_source(name) for entry in source.entries())
        yield from (
            map(_without_decimal_comma, entries) if path.is_file() and has_decimal_commas(path) else entries
        )


def _without_decimal_comma(entry: Entry) -> Entry:
    """Refuse an answer such as 1,5, which would be graded as two numbers."""
    for name in ("answer", "expected_answer"):
        if _DECIMAL_COMMA.fullmatch(answer := entry.record.get(name) or ""):
            raise KvpopError(
                f"{entry.place}: The answer {answer} may be one number or two. "
                "Write a decimal point, or a space after the comma."
            )
    return entry


def _completed(name: str, usual: str) -> str:
    """Fill in the benchmark's own config and split. Else hf:openai/gsm8k:main would give the training split."""
    given = _HUB_PARTS.fullmatch(name)
    own = _HUB_PARTS.fullmatch(usual)
    if not given or not own or given[1].lower() != own[1].lower():
        return name
    config = given[2] or own[2] or ""
    split = given[3] or own[3]
    return own[1] + config + split


def _release_files(name: str) -> Iterator[str]:
    """Download a release of LiveCodeBench. It loads through a script, which `datasets` no longer runs."""
    from huggingface_hub import hf_hub_download

    release = _RELEASE.fullmatch(name)
    if release is None:
        raise KvpopError(
            f"{name!r} names no release. Write hf:{LIVECODEBENCH}:v6, or :release_v6 for v1 to v6."
        )
    last = int(release["number"])
    first = 1 if release["all"] else last
    for number in range(first, last + 1):
        file = "test.jsonl" if number == 1 else f"test{number}.jsonl"
        with transferring(f"Cannot load {name}"):
            try:
                yield hf_hub_download(LIVECODEBENCH, file, repo_type="dataset")
            except OSError as error:
                raise KvpopError(f"Cannot load {name}: {error} Check the release and the network.") from error
