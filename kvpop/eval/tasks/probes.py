"""Retrieval probes: a fact stated once, early in a long text, and asked for at its end."""

import re
from collections.abc import Sequence
from itertools import cycle, islice, pairwise
from random import Random
from typing import Any, NamedTuple

from kvpop.data import render_chat
from kvpop.errors import KvpopError
from kvpop.eval.tasks.filler import read_filler
from kvpop.eval.tasks.task import Case, Task


class Wording(NamedTuple):
    lead_in: str
    """Followed by a number it states the fact; alone it begins the reply."""
    question: str
    facts: int = 1


PROBES = {
    "passcode": Wording("The secret passcode is", "What is the secret passcode?"),
    "planted-fact": Wording("The {key} ship's number is", "What is the {key} ship's number?"),
    "multi-key": Wording("The {key} door's code is", "What is the {key} door's code?", facts=4),
}
_KEYS = ("red", "blue", "green", "black", "white", "yellow", "brown", "purple")
_OPENING = "Read this text. A question follows it.\n\n"
_PLACEHOLDER = "kvpopbody"
_CASES, _NEW_TOKENS, _CANDIDATES = 50, 8, 200
# Past the sinks and any protected opening.
_FIRST_START = 73
# The least filler that the facts' places vary over, and that follows the last fact.
_SPREAD, _DISTANCE = 8, 16


def load_probe(name: str, tokenizer: Any, data: Sequence[str], length: int, limit: int | None) -> Task:
    builder = _Builder(name, tokenizer, length)
    filler = read_filler(data, tokenizer, length)
    cases = [builder.case(number, filler) for number in range(limit or _CASES)]
    return Task(name, cases, first_number_is, _NEW_TOKENS, greedy=True, counts_truncation=False)


def first_number_is(answer: str, reply: str) -> bool:
    number = re.search(r"\d+(?:,\d{3})*", reply)
    return number is not None and number[0].replace(",", "") == answer


class _Builder:
    """Joins tokens, not text, so that lengths and spans are exact."""

    def __init__(self, name: str, tokenizer: Any, length: int) -> None:
        self._name, self._wording, self._tokenizer, self._length = name, PROBES[name], tokenizer, length
        before, self._after = _turn(tokenizer)
        self._opening = self._encode(before + _OPENING, special=not tokenizer.chat_template)
        self._first = max(_FIRST_START, len(self._opening))
        # By the longest wording, so that whether a length is refused does not depend on the cases drawn.
        facts = self._wording.facts * max(len(self._fact(key, "00000")) for key in _KEYS)
        least = self._first + _SPREAD + facts + _DISTANCE + max(len(self._closing(key)) for key in _KEYS)
        if length < least:
            raise KvpopError(f"{name} does not fit in {length} tokens. Give a length of {least} or more.")

    def case(self, number: int, filler: list[int]) -> Case:
        random = Random(f"{self._name}/{number}")
        keys = random.sample(_KEYS, self._wording.facts)
        asked = random.choice(keys)
        offset = int(random.random() * len(filler))
        text = list(islice(cycle(filler), offset, offset + self._length))
        written = self._tokenizer.decode(text)
        # Spare numbers, since one that the filler holds would be stated twice.
        values = map(str, random.sample(range(10_000, 100_000), _CANDIDATES))
        value_of = dict(zip(keys, (value for value in values if value not in written), strict=False))
        facts = {key: self._fact(key, value_of[key]) for key in keys}

        stated = sum(map(len, facts.values()))
        spread = max(_SPREAD, self._length // 5 - self._first - stated)
        cuts = sorted(self._first - len(self._opening) + int(random.random() * spread) for _ in keys)
        tokens, spans = list(self._opening), {}
        for key, (start, end) in zip(keys, pairwise([0, *cuts]), strict=True):
            tokens += text[start:end]
            spans[key] = (len(tokens), len(tokens) + len(facts[key]))
            tokens += facts[key]
        closing = self._closing(asked)
        tokens += text[cuts[-1] :][: self._length - len(tokens) - len(closing)] + closing
        return Case(f"{self._name}/{number}", tokens, len(self._opening), value_of[asked], spans[asked])

    def _fact(self, key: str, value: str) -> list[int]:
        return self._encode(f'\n{self._wording.lead_in.format(key=key)} "{value}".\n')

    def _closing(self, key: str) -> list[int]:
        question, lead_in = self._wording.question.format(key=key), self._wording.lead_in.format(key=key)
        # After an open quote the next token is a digit; after "is" a small model often goes on in words.
        return self._encode(f'\n\n{question}{self._after}{lead_in} "')

    def _encode(self, text: str, special: bool = False) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=special)["input_ids"])


def _turn(tokenizer: Any) -> tuple[str, str]:
    """What comes before a user's text, and between it and a reply that has no reasoning."""
    if not tokenizer.chat_template:
        return "", "\n"
    messages = [{"role": "user", "content": _PLACEHOLDER}]
    text = render_chat(tokenizer, messages, add_generation_prompt=True, enable_thinking=False)
    before, _, after = text.partition(_PLACEHOLDER)
    return before, after + "\n</think>\n\n" if after.rstrip().endswith("<think>") else after
