"""Files of prompts for batch generation."""

from pathlib import Path
from typing import NamedTuple

from kvpop.data.layouts import content_of
from kvpop.data.readers import PathLike, Record, located
from kvpop.data.records import Message, record_id
from kvpop.data.tables import read_records
from kvpop.errors import KvpopError


class Prompt(NamedTuple):
    """Either a conversation to answer or raw text to continue."""

    id: str
    messages: list[Message] | None
    text: str | None
    tools: list[Record] | None = None


def read_prompts(path: PathLike) -> list[Prompt]:
    prompts = []
    first_places: dict[str, str] = {}
    for number, place, record in read_records(path):
        with located(place):
            name = record_id(record, f"{Path(path).name}:{number}")
            prompt = Prompt(name, *content_of(record, as_prompt=True))
            if prompt.text is not None and not prompt.text.strip():
                raise KvpopError("`text` is empty. Fill it in or remove the record.")
            # Results are matched to prompts by id.
            first_place = first_places.setdefault(prompt.id, place)
            if first_place != place:
                within_file = first_place.rpartition(", ")[2]
                raise KvpopError(f"{within_file.capitalize()} has the id {prompt.id!r} too. Change one.")
        prompts.append(prompt)
    return prompts
