"""From records to pieces: runs of at most `length` tokens."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from kvpop.data.chat import render_chat
from kvpop.data.layouts import content_of
from kvpop.data.readers import BLOCK, Record, located
from kvpop.data.records import Message, record_id
from kvpop.data.sources import Entry
from kvpop.data.tokens import blocks_of, tokenize, tokenize_blocks
from kvpop.data.verbatim import Verbatim

# The tokenizer spreads these over the cores.
_RECORDS_AT_ONCE = 64
# Where only a file's start is used, its first 16 million characters tell it from others.
_IDENTIFYING_BLOCKS = 256
# Llama 3's templates print today's date unless given one.
# Tokens that changed overnight would stop a run from resuming.
_TEMPLATE_DATE = "01 Jan 2025"
# The share of a piece that a system prompt may take from the turns: if an earlier chat had it too, and if not.
_REPEATED_PREAMBLE = 0.25
_NEW_PREAMBLE = 0.75
_FIRST_WORDS = "kvpopfirstwords"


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
    preamble: str = ""  # the start of a chat: its system prompt and tools
    written: list[int] | None = None  # a trace's reply, which follows the text


class Cutter:
    """Cuts records into pieces. With `lazy` it reads no further ahead than it must, for a caller that stops early."""

    def __init__(self, tokenizer: Any, length: int, lazy: bool) -> None:
        self._tokenizer = tokenizer
        self._length = length
        self._lazy = lazy
        self._names = _UniqueNames()
        self._start = _start_of_text(tokenizer)
        self._verbatim = Verbatim(tokenizer)
        self._preambles: set[int] = set()

    def pieces(self, entries: Iterator[Entry]) -> Iterator[Piece]:
        batch_size = 1 if self._lazy else _RECORDS_AT_ONCE
        while batch := [self._render(entry) for entry in islice(entries, batch_size)]:
            short_texts = [item.text if isinstance(item.text, str) else "" for item in batch]
            short = tokenize(self._tokenizer, short_texts)
            for item, tokens in zip(batch, short, strict=True):
                runs = [tokens] if isinstance(item.text, str) else tokenize_blocks(self._tokenizer, item.text)
                yield from self._cut(item, chain(runs, [np.array(item.written or [], np.int32)]))

    def _cut(self, item: _Rendered, runs: Iterable[np.ndarray]) -> Iterator[Piece]:
        name = self._names.claim(item.name)
        if item.prompt is None:
            for number, tokens in enumerate(_rechunk(self._length - len(self._start), runs)):
                yield Piece(f"{name}#{number}", np.concatenate([self._start, tokens]), None, item.group)
            return
        preamble = _first(sys.maxsize, self._runs(item.preamble))
        reach = len(preamble) + self._length
        tokens = _first(reach, runs)
        prompt = _first(reach, self._runs(item.prompt))
        left_out = self._surplus(tokens, _shared_prefix_length(preamble, tokens))
        tokens, prompt = (np.delete(each, left_out)[: self._length] for each in (tokens, prompt))
        yield Piece(f"{name}#0", tokens, _shared_prefix_length(prompt, tokens), item.group)

    def _runs(self, text: str) -> Iterable[np.ndarray]:
        return tokenize_blocks(self._tokenizer, blocks_of(text)) if text else []

    def _surplus(self, tokens: np.ndarray, preamble: int) -> slice:
        """Find the part of a preamble that must make room for the turns: its middle, which has no template's marks."""
        identity = digest64([tokens[:preamble].tobytes()])
        share = _REPEATED_PREAMBLE if identity in self._preambles else _NEW_PREAMBLE
        self._preambles.add(identity)
        if preamble <= share * self._length or len(tokens) <= self._length:
            return slice(0)
        count = min(preamble - int(_REPEATED_PREAMBLE * self._length), len(tokens) - self._length)
        start = (preamble - count) // 2
        return slice(start, start + count)

    def _render(self, entry: Entry) -> _Rendered:
        name = record_id(entry.record, entry.default_id)
        if entry.blocks is not None:
            identifying = islice(entry.blocks(), _IDENTIFYING_BLOCKS if self._lazy else None)
            return _Rendered(name, entry.blocks(), None, digest64(map(str.encode, identifying)))
        with located(entry.place):
            messages, text, tools = content_of(entry.record)
            written = self._verbatim.tokens_of(entry.record)
            prompt = None
            preamble = ""
            question = text
            if messages is not None:
                text, prompt, preamble = _conversation(self._tokenizer, messages, tools, written is not None)
                user_texts = (message["content"] for message in messages if message["role"] == "user")
                question = next(user_texts, text).strip()
            elif text is not None and written is not None:
                text = text[: entry.record["prompt_characters"]]
        assert text is not None and question is not None
        group = digest64([question.encode()])
        return _Rendered(
            name, text if len(text) <= BLOCK else blocks_of(text), prompt, group, preamble, written
        )


def _first(count: int, runs: Iterable[np.ndarray]) -> np.ndarray:
    return next(_rechunk(count, runs), np.zeros(0, np.int32))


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


def _conversation(
    tokenizer: Any, messages: list[Message], tools: list[Record] | None, up_to_last_reply: bool
) -> tuple[str, str, str]:
    """Render a conversation, what comes before its first reply, and what comes before its first turn's words."""
    render = partial(render_chat, tokenizer, tools=tools, date_string=_TEMPLATE_DATE)
    text = render(messages[:-1], add_generation_prompt=True) if up_to_last_reply else render(messages)
    roles = [message["role"] for message in messages]
    prompt = text
    if "assistant" in roles:
        opening = messages[: roles.index("assistant")]
        prompt = render(opening, add_generation_prompt=True) if opening else ""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(system) == len(messages) or not (system or tools):
        return text, prompt, ""
    preamble = render([*system, {"role": "user", "content": _FIRST_WORDS}]).partition(_FIRST_WORDS)[0]
    return text, prompt, preamble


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
