"""The cases of the task `lookup`: a document, and questions whose answers stand in it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from random import Random
from typing import Any, NamedTuple

from kvpop.data.builtin import held_out_modules
from kvpop.data.readers import located
from kvpop.data.records import record_id
from kvpop.data.sources import DataSource, Entry, open_source
from kvpop.errors import KvpopError
from kvpop.eval.tasks.probes.words import FIRST_NAMES, LAST_NAMES, PLACES
from kvpop.eval.tasks.task import Case, TokenizedQuestion

_DOCUMENTS = 8
_QUESTIONS = 12
SHORTEST = 192
# Room for a question and its answer.
_AFTER_DOCUMENT = 48
_VERBS = ("fetch", "cancel", "renew", "archive", "export", "approve", "merge", "rename", "restore", "verify")
_OBJECTS = ("invoice", "booking", "licence", "shipment", "voucher", "payslip", "contract", "rota", "survey")
_SHAPE = '{"text": "...", "questions": [{"prompt": "...", "answer": "..."}]}'


class _Statement(NamedTuple):
    """A line of a document. Its `prompt` tells it from all the others."""

    line: str
    prompt: str
    answer: str


def load_lookups(tokenizer: Any, data: Sequence[DataSource], length: int, limit: int | None) -> list[Case]:
    """Read the first `limit` documents of `data`, or without any, write documents of up to `length` tokens."""
    if limit is not None and limit < 1:
        raise KvpopError(f"limit must be 1 or more; got {limit}.")
    if not data:
        if length < SHORTEST:
            raise KvpopError(f"lookup does not fit in {length} tokens. Give a length of {SHORTEST} or more.")
        return [_generated(tokenizer, number, length) for number in range(limit or _DOCUMENTS)]
    entries = (entry for source in data for part in open_source(source) for entry in part.entries())
    cases = [_read(tokenizer, number, entry) for number, entry in enumerate(islice(entries, limit))]
    if not cases:
        raise KvpopError(f"The data for lookup holds no record. Give records such as {_SHAPE}.")
    return cases


def _read(tokenizer: Any, number: int, entry: Entry) -> Case:
    record = entry.record
    with located(entry.place):
        questions = record.get("questions")
        if not (_is_text(record.get("text")) and isinstance(questions, list) and questions):
            raise KvpopError(f"A record for lookup needs a text and questions, such as {_SHAPE}.")
        pairs = []
        for question in questions:
            fields = (
                {str(key).lower(): value for key, value in question.items()}
                if isinstance(question, dict)
                else {}
            )
            if not (_is_text(fields.get("prompt")) and _is_text(fields.get("answer"))):
                raise KvpopError(
                    f"Each question needs a prompt and an answer, both as text, such as in {_SHAPE}."
                )
            pairs.append((fields["prompt"], fields["answer"]))
    # Two files may give a document the same id, and statistics pair rows by it.
    return _case(tokenizer, f"{number}:{record_id(record, entry.default_id)}", record["text"], pairs)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _case(tokenizer: Any, name: str, text: str, pairs: list[tuple[str, str]]) -> Case:
    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False, verbose=False)

    questions = []
    for prompt, answer in pairs:
        # Together, as the model would meet them. A token that spans both counts as the answer's.
        tokens = encode(prompt + answer)
        shared = next(
            (n for n, pair in enumerate(zip(encode(prompt), tokens, strict=False)) if len(set(pair)) > 1),
            None,
        )
        start = len(encode(prompt)) if shared is None else shared
        questions.append(TokenizedQuestion(tokens, max(1, min(start, len(tokens) - 1))))
    if any(len(question.tokens) < 2 for question in questions):
        raise KvpopError(f"In {name}, a prompt and its answer are one token together. Lengthen the prompt.")
    return Case(name, tokenizer.encode(text, verbose=False), None, None, questions=tuple(questions))


def _generated(tokenizer: Any, number: int, length: int) -> Case:
    kind = list(_KINDS)[number % len(_KINDS)]
    random = Random(f"lookup/{number}")
    statements: dict[str, _Statement] = {}
    room = length - _AFTER_DOCUMENT
    for statement in _KINDS[kind](random):
        if statement.prompt in statements:
            continue
        room -= len(tokenizer.encode(statement.line, add_special_tokens=False, verbose=False))
        if room < 0 and statements:
            break
        statements[statement.prompt] = statement
    # The last fifth would be answered from any window.
    early = list(statements.values())[: max(1, len(statements) * 4 // 5)]
    asked = random.sample(early, min(_QUESTIONS, len(early)))
    text = "".join(statement.line for statement in statements.values())
    return _case(tokenizer, f"{kind}/{number}", text, [(each.prompt, each.answer) for each in asked])


def _plain(prompt: str, answer: str, ending: str) -> _Statement:
    return _Statement(prompt + answer + ending, prompt, answer)


def _person(random: Random) -> str:
    return f"{random.choice(FIRST_NAMES)} {random.choice(LAST_NAMES)}"


def _like_lines(random: Random) -> Iterator[_Statement]:
    for _ in count():
        yield _plain(f"{_person(random)} holds raffle stub", f" {random.randrange(10_000, 100_000)}", ".\n")


def _pairs(random: Random) -> Iterator[_Statement]:
    for _ in count():
        yield _plain(f"{random.getrandbits(32):08x} maps to", f" {random.getrandbits(24):06x}", "\n")


def _functions(random: Random) -> Iterator[_Statement]:
    for _ in count():
        verb, thing, place = (random.choice(words) for words in (_VERBS, _OBJECTS, PLACES))
        name = f" {verb}_{thing}_{random.choice(LAST_NAMES).lower()}"
        yield _plain(f"To {verb} the {thing} of the office in {place}, call", name, f"({thing}_id).\n")


def _among_text(random: Random) -> Iterator[_Statement]:
    filler = "".join(held_out_modules().values())
    for _ in count():
        start = random.randrange(len(filler))
        fact = _plain(f"{_person(random)} grew up in", f" {random.choice(PLACES)}", ".\n")
        yield fact._replace(line=f"{fact.line}{filler[start : start + random.randrange(20, 600)]}\n")


_KINDS: dict[str, Callable[[Random], Iterator[_Statement]]] = {
    "like-lines": _like_lines,
    "pairs": _pairs,
    "functions": _functions,
    "among-text": _among_text,
}
