"""A benchmark's record as a question and its answer."""

from typing import Any, NamedTuple

from kvpop.data.readers import Record
from kvpop.data.records import checked_text, first_field
from kvpop.errors import KvpopError


class Problem(NamedTuple):
    question: str
    """The whole user turn."""
    answer: Any


def text_field(record: Record, *names: str) -> str:
    """The first of `names` that the record fills, as text. Tables store some answers as numbers."""
    name = first_field(record, names)
    value = record[name]
    text = checked_text(str(value) if type(value) in (int, float) else value, name)
    if not text.strip():
        raise KvpopError(f"`{name}` is empty. Fill it in or remove the record.")
    return text
