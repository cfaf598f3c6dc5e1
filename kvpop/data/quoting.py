"""Training text that needs no data: documents whose last third quotes pieces of the rest.

To quote a line, the model must look it up, so scorers learn what is needed to find any line again. KVzip
(arXiv 2505.23416) scores tokens by that idea. No wording here is that of a task in `kvpop eval`.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import count, cycle
from random import Random
from typing import Any

from kvpop.data.builtin import documentation_topics, library_modules
from kvpop.data.readers import Record

_BODY_SHARE = 2 / 3
_SYSTEM_SHARE = 0.1
_MOST_QUOTED_LINES = 3
_CUE_WORDS = 4
# For a template's marks around a message, and for a default system message.
_MESSAGE_TOKENS = 6
_LEVELS = ("DEBUG", "INFO", "INFO", "WARNING", "ERROR")

Lines = Callable[[Random], Iterator[str]]


def quoting_records(tokenizer: Any, documents: int, length: int) -> list[Record]:
    """Write so many documents of about `length` tokens. A quarter are chats, if the model has a template."""
    writer = _Writer(tokenizer, length)
    kinds = cycle(
        [_prose, _code, _table, _log, _settings, _prose, _code, _table, _log, _settings, _prose, _code]
    )
    records = []
    for number in range(documents):
        random = Random(f"quoting/{number}")
        is_chat = number % 4 == 3 and tokenizer.chat_template
        records.append(writer.chat(random) if is_chat else writer.text(random, next(kinds)))
    return records


class _Writer:
    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer = tokenizer
        self._length = length

    def text(self, random: Random, kind: Lines) -> Record:
        body = self._fitting(kind(random), int(_BODY_SHARE * self._length))
        room = self._length - sum(map(self._count, body)) - 1
        return {"text": "".join([*body, *self._fitting(_quotes(random, body), room)])}

    def chat(self, random: Random) -> Record:
        """Its system message holds a record, which the last turns ask for as they do for earlier replies."""
        notes = self._fitting(
            random.choice([_table, _log, _settings])(random), int(_SYSTEM_SHARE * self._length)
        )
        messages = [
            {"role": "system", "content": "You are an assistant. You have these notes.\n" + "".join(notes)}
        ]
        replies: list[str] = []
        used = sum(map(self._count, notes))
        while used < self._length:
            if used < _BODY_SHARE * self._length or not replies:
                lines = self._fitting(
                    random.choice([_prose, _prose, _code])(random), random.randrange(40, 400)
                )
                replies += lines
                question, answer = f"Tell me about {_word(random)}.", "".join(lines)
            else:
                answer = next(_quotes(random, notes if random.random() < 1 / 3 else replies))
                question = f"Say again the part that starts with: {' '.join(answer.split()[:_CUE_WORDS])}"
            messages += [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer.strip()},
            ]
            used += self._count(question) + self._count(answer) + 2 * _MESSAGE_TOKENS
        return {"messages": messages}

    def _fitting(self, lines: Iterable[str], room: int) -> list[str]:
        """Take the first lines that fit in so many tokens, and at least one."""
        taken: list[str] = []
        for line in lines:
            room -= self._count(line)
            if room < 0 and taken:
                break
            taken.append(line)
        return taken

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _quotes(random: Random, lines: list[str]) -> Iterator[str]:
    """Yield runs of `lines` in a shuffled order, each once before any comes again."""
    while True:
        pieces = []
        start = 0
        while start < len(lines):
            end = start + random.randint(1, _MOST_QUOTED_LINES)
            pieces.append("".join(lines[start:end]))
            start = end
        yield from random.sample(pieces, len(pieces))


@cache
def _lines_of(texts: Callable[[], dict[str, str]]) -> list[str]:
    return [f"{line}\n" for text in texts().values() for line in text.splitlines() if line.strip()]


@cache
def _vocabulary() -> list[str]:
    return sorted(set(re.findall(r"\b[a-z]{4,10}\b", "".join(_lines_of(documentation_topics)))))


def _word(random: Random) -> str:
    return random.choice(_vocabulary())


def _excerpt(random: Random, lines: list[str]) -> Iterator[str]:
    return (lines[index % len(lines)] for index in count(random.randrange(len(lines))))


def _prose(random: Random) -> Iterator[str]:
    return _excerpt(random, _lines_of(documentation_topics))


def _code(random: Random) -> Iterator[str]:
    return _excerpt(random, _lines_of(library_modules))


def _value_maker(random: Random) -> Callable[[], str]:
    """Choose one kind of value."""
    return random.choice(
        [
            lambda: _word(random),
            lambda: f"{_word(random)}_{_word(random)}",
            lambda: f"{_word(random).title()} {_word(random).title()}",
            lambda: str(random.randrange(10 ** random.randint(2, 7))),
            lambda: f"{random.uniform(0, 1000):.2f}",
            lambda: f"{random.randrange(1990, 2030)}-{random.randint(1, 12):02}-{random.randint(1, 28):02}",
            lambda: "".join(random.choices("ABCDEFGHJKLMNPQRSTUVWXYZ23456789", k=6)),
            lambda: f"/{_word(random)}/{_word(random)}",
        ]
    )


def _table(random: Random) -> Iterator[str]:
    separator = random.choice([",", " | ", "\t"])
    columns = [_value_maker(random) for _ in range(random.randint(2, 4))]
    yield separator.join(_word(random) for _ in range(len(columns) + 1)) + "\n"
    for _ in count():
        yield separator.join([f"{_word(random)}.{_word(random)}", *(value() for value in columns)]) + "\n"


def _log(random: Random) -> Iterator[str]:
    events = [(_word(random), _word(random), _value_maker(random)) for _ in range(6)]
    for _ in count():
        event, field, value = random.choice(events)
        yield f"[{random.choice(_LEVELS)}] job {random.randrange(10**5)} {event}: {field}={value()}\n"


def _settings(random: Random) -> Iterator[str]:
    is_json = random.random() < 0.5
    for _ in count():
        name = f"{_word(random)}_{_word(random)}"
        value = _value_maker(random)()
        yield f"  {json.dumps(name)}: {json.dumps(value)},\n" if is_json else f"{name} = {value}\n"
