"""The text that stands between a probe's fact and its question."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from kvpop.data.layouts import content_of
from kvpop.data.readers import blocks_for, located
from kvpop.data.records import with_think_tags
from kvpop.data.sources import DataSource, open_source
from kvpop.errors import KvpopError

_DEFAULT = "builtin:held-out"
# Cases differ well enough with this much text, and a large corpus is not tokenized whole.
_CHARACTERS = 500_000
_CHARACTERS_PER_TOKEN = 16


def read_filler(data: Sequence[DataSource], tokenizer: Any, length: int) -> list[int]:
    """Tokenize the start of `data`, without special tokens, for cases of `length` tokens."""
    remaining = max(_CHARACTERS, _CHARACTERS_PER_TOKEN * length)
    parts = []
    for text in filter(str.strip, _texts(data or [_DEFAULT], remaining)):
        parts.append(text[:remaining].strip() + "\n\n")
        remaining -= len(parts[-1])
        if remaining <= 0:
            break
    if not parts:
        raise KvpopError(f"There is no text in {', '.join(map(str, data))}. Give data with text in it.")
    # A special token in the filler would end the user's turn.
    encoded = tokenizer("".join(parts), add_special_tokens=False, split_special_tokens=True, verbose=False)
    return list(encoded["input_ids"])


def _texts(data: Sequence[DataSource], characters: int) -> Iterator[str]:
    """Yield the texts in `data`. A file that is one text is read only as far as `characters`."""
    for source in [source for name in data for source in open_source(name)]:
        for entry in source.entries():
            if entry.blocks is not None:
                texts = ["".join(islice(entry.blocks(), blocks_for(characters)))]
            else:
                with located(entry.place):
                    messages, text, _ = content_of(entry.record)
                texts = (
                    [text or ""]
                    if messages is None
                    else [with_think_tags(each)["content"] for each in messages]
                )
            # Reasoning tags would make a template or a model take the filler for its own thought.
            yield from (text.replace("<think>", "").replace("</think>", "") for text in texts)
