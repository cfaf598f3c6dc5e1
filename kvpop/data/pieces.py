"""From records to pieces: runs of at most `length` tokens."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from kvpop.data.chat import render_chat
from kvpop.data.layouts import content_of
from kvpop.data.readers import BLOCK, Record, located
from kvpop.data.records import Message, record_id
from kvpop.data.sources import Entry
from kvpop.data.tokens import blocks_of, tokenize, tokenize_blocks

# The tokenizer spreads these over the cores.
_RECORDS_AT_ONCE = 64
# Where only a file's start is used, its first 16 million characters tell it from others.
_IDENTIFYING_BLOCKS = 256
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
    text: str | Iterator[str]  # a long one comes in blocks
    prompt: str | None  # None for plain text
    group: int


class Cutter:
    """Cuts records into pieces. With `lazy` it reads no further ahead than it must, for a caller that stops early."""

    def __init__(self, tokenizer: Any, length: int, lazy: bool) -> None:
        self._tokenizer = tokenizer
        self._length = length
        self._lazy = lazy
        self._names = _UniqueNames()
        self._start = _start_of_text(tokenizer)

    def pieces(self, entries: Iterator[Entry]) -> Iterator[Piece]:
        batch_size = 1 if self._lazy else _RECORDS_AT_ONCE
        while batch := [self._render(entry) for entry in islice(entries, batch_size)]:
            short_texts = [item.text if isinstance(item.text, str) else "" for item in batch]
            short = tokenize(self._tokenizer, short_texts)
            for item, tokens in zip(batch, short, strict=True):
                runs = [tokens] if isinstance(item.text, str) else tokenize_blocks(self._tokenizer, item.text)
                yield from self._cut(item, runs)

    def _cut(self, item: _Rendered, runs: Iterable[np.ndarray]) -> Iterator[Piece]:
        name = self._names.claim(item.name)
        if item.prompt is None:
            for number, tokens in enumerate(_rechunk(self._length - len(self._start), runs)):
                yield Piece(f"{name}#{number}", np.concatenate([self._start, tokens]), None, item.group)
            return
        no_tokens = self._start[:0]
        prompt_runs = tokenize_blocks(self._tokenizer, blocks_of(item.prompt))
        prompt = next(_rechunk(self._length, prompt_runs), no_tokens)
        kept = next(_rechunk(self._length, runs), no_tokens)
        yield Piece(f"{name}#0", kept, _shared_prefix_length(prompt, kept), item.group)

    def _render(self, entry: Entry) -> _Rendered:
        name = record_id(entry.record, entry.default_id)
        if entry.blocks is not None:
            identifying = islice(entry.blocks(), _IDENTIFYING_BLOCKS if self._lazy else None)
            return _Rendered(name, entry.blocks(), None, digest64(map(str.encode, identifying)))
        with located(entry.place):
            messages, text, tools = content_of(entry.record)
            prompt = None
            question = text
            if messages is not None:
                text, prompt = _conversation(self._tokenizer, messages, tools)
                user_texts = (message["content"] for message in messages if message["role"] == "user")
                question = next(user_texts, text).strip()
        assert text is not None and question is not None
        group = digest64([question.encode()])
        return _Rendered(name, text if len(text) <= BLOCK else blocks_of(text), prompt, group)


def _rechunk(length: int, runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Regroup the tokens of `runs` into arrays of `length`. The last may be shorter."""
    rest = np.zeros(0, np.int32)
    for run in runs:
        rest = np.concatenate([rest, run])
        while len(rest) >= length:
            yield rest[:length]
            rest = rest[length:]
    if len(rest):
        yield rest


def digest64(parts: Iterable[bytes]) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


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


def _conversation(tokenizer: Any, messages: list[Message], tools: list[Record] | None) -> tuple[str, str]:
    """Render a conversation, and its prompt: what comes before the first reply."""
    render = partial(render_chat, tokenizer, tools=tools, date_string=_TEMPLATE_DATE)
    text = render(messages)
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        return text, text
    opening = messages[: roles.index("assistant")]
    prompt = render(opening, add_generation_prompt=True) if opening else ""
    return text, prompt


def _start_of_text(tokenizer: Any) -> np.ndarray:
    """Return [BOS] if the tokenizer puts one before plain text, and else no token."""
    first = tokenizer("a")["input_ids"][:1]
    return np.array(first if first == [tokenizer.bos_token_id] else [], dtype=np.int32)


def _shared_prefix_length(prompt: np.ndarray, tokens: np.ndarray) -> int:
    """Count the leading tokens that the two share.

    A generation prompt can end in tokens that the recorded reply lacks, such as an opening `<think>`.
    """
    shorter = min(len(prompt), len(tokens))
    differences = np.flatnonzero(prompt[:shorter] != tokens[:shorter])
    return int(differences[0]) if len(differences) else shorter
