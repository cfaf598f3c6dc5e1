"""Files of prompts for batch generation."""

from pathlib import Path
from typing import NamedTuple

from kvpop.data.readers import PathLike, Record, located, read_records
from kvpop.data.records import Message, checked_text, clean_messages, first_field, record_id
from kvpop.errors import KvpopError


class Prompt(NamedTuple):
    """Either a conversation to answer or raw text to continue."""

    id: str
    messages: list[Message] | None
    text: str | None


def read_prompts(path: PathLike) -> list[Prompt]:
    """The prompts in a JSON Lines file of `messages`, `prompt` (a user turn) or `text` records."""
    prompts = []
    line_of: dict[str, int] = {}
    for line, record in read_records(path):
        with located(f"{path}, line {line}"):
            prompt = _prompt(record, record_id(record, f"{Path(path).name}:{line}"))
            # Results are matched to prompts by id.
            if line_of.setdefault(prompt.id, line) != line:
                raise KvpopError(f"Line {line_of[prompt.id]} has the id {prompt.id!r} too. Change one.")
        prompts.append(prompt)
    return prompts


def _prompt(record: Record, name: str) -> Prompt:
    field = first_field(record, ("messages", "prompt", "text"))
    value = record[field]
    if field == "messages" or (field == "prompt" and isinstance(value, list)):
        return Prompt(name, clean_messages(value), None)
    if not checked_text(value, field).strip():
        raise KvpopError(f"`{field}` is empty. Fill it in or remove the line.")
    if field == "prompt":
        return Prompt(name, [{"role": "user", "content": value}], None)
    return Prompt(name, None, value)
