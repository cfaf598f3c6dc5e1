"""From records to pieces: runs of at most `length` tokens."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from kvpop.data.chat import render_chat
from kvpop.data.readers import located
from kvpop.data.records import checked_text, clean_messages, first_field, record_id
from kvpop.data.sources import Entry

# Llama 3's templates print today's date unless given one.
# Tokens that changed overnight would stop a run from resuming.
_TEMPLATE_DATE = "01 Jan 2025"


class Piece(NamedTuple):
    id: str
    tokens: np.ndarray
    prompt_length: int | None
    group: int  # pieces that share it stay on one side of a split
    source: int = 0  # its place among the sources that the user named


class _Rendered(NamedTuple):
    name: str
    text: str
    prompt: str | None  # None for plain text
    group: int


def cut_pieces(
    sources: Iterable[Iterator[Entry]], tokenizer: Any, length: int, records_at_once: int
) -> Iterator[Piece]:
    """The pieces of each entry, in order. The tokenizer spreads `records_at_once` records over the cores."""
    names = _UniqueNames()
    for source, entries in enumerate(sources):
        for piece in _cut(entries, tokenizer, length, records_at_once, names):
            yield piece._replace(source=source)


def _cut(
    entries: Iterator[Entry], tokenizer: Any, length: int, records_at_once: int, names: "_UniqueNames"
) -> Iterator[Piece]:
    start = _start_of_text(tokenizer)
    step = length - len(start)
    while batch := [_render(entry, tokenizer) for entry in islice(entries, records_at_once)]:
        texts = _tokenize(tokenizer, [item.text for item in batch])
        prompts = _tokenize(tokenizer, [item.prompt or "" for item in batch])
        for item, tokens, prompt in zip(batch, texts, prompts, strict=True):
            name = names.claim(item.name)
            if item.prompt is not None:
                kept = tokens[:length]
                yield Piece(f"{name}#0", kept, _shared_prefix_length(prompt, kept), item.group)
                continue
            for number, offset in enumerate(range(0, len(tokens), step)):
                piece = np.concatenate([start, tokens[offset : offset + step]])
                yield Piece(f"{name}#{number}", piece, None, item.group)


def digest64(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


class _UniqueNames:
    """Numbers the repeats of a name: ids recur across files, and across samples of one question."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def claim(self, name: str) -> str:
        unique = name
        while unique in self._uses:
            self._uses[name] += 1
            unique = f"{name}~{self._uses[name]}"
        self._uses[unique] = 1
        return unique


def _render(entry: Entry, tokenizer: Any) -> _Rendered:
    record = entry.record
    name = record_id(record, entry.default_id)
    with located(entry.place):
        if first_field(record, ("messages", "text")) == "text":
            text = checked_text(record["text"], "text")
            return _Rendered(name, text, None, digest64(text.encode()))
        messages = clean_messages(record["messages"])
        options: dict[str, Any] = {"tools": record.get("tools"), "date_string": _TEMPLATE_DATE}
        text = render_chat(tokenizer, messages, **options)
        roles = [message["role"] for message in messages]
        if "assistant" not in roles:
            prompt = text
        elif opening := messages[: roles.index("assistant")]:
            prompt = render_chat(tokenizer, opening, add_generation_prompt=True, **options)
        else:
            prompt = ""
    question = messages[roles.index("user")]["content"] if "user" in roles else text
    return _Rendered(name, text, prompt, digest64(question.strip().encode()))


def _tokenize(tokenizer: Any, texts: list[str]) -> list[np.ndarray]:
    # verbose=False: text beyond the model's context is expected here, and is cut afterwards.
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return [np.array(tokens, dtype=np.int32) for tokens in encoded["input_ids"]]


def _start_of_text(tokenizer: Any) -> np.ndarray:
    """[BOS] if the tokenizer puts one before plain text, else nothing."""
    first = tokenizer("a")["input_ids"][:1]
    return np.array(first if first == [tokenizer.bos_token_id] else [], dtype=np.int32)


def _shared_prefix_length(prompt: np.ndarray, tokens: np.ndarray) -> int:
    """A generation prompt can end in tokens that the recorded reply lacks, such as an opening `<think>`."""
    shorter = min(len(prompt), len(tokens))
    differences = np.flatnonzero(prompt[:shorter] != tokens[:shorter])
    return int(differences[0]) if len(differences) else shorter
