"""From a probe's words to a case's tokens."""

from collections.abc import Sequence
from functools import cache
from itertools import cycle, islice, pairwise
from random import Random
from typing import Any

from kvpop.data import render_chat
from kvpop.errors import KvpopError
from kvpop.eval.tasks.probes.judges import holds
from kvpop.eval.tasks.probes.probe import Filler, Probe, Script
from kvpop.eval.tasks.task import Case

_OPENING = "Read this text. A question follows it.\n\n"
_PLACEHOLDER = "kvpopbody"
_SAMPLE = 50
_ATTEMPTS = 200
# Past the sinks and any protected opening.
_FIRST_START = 73
# The least filler that the statements' places vary over, and that the longest script leaves after them.
_MIN_SPREAD = 8
_MIN_DISTANCE = 16


class Builder:
    """Builds a probe's cases. It joins tokens, not text, so that lengths and spans are exact."""

    def __init__(self, name: str, probe: Probe, tokenizer: Any, length: int) -> None:
        self._name = name
        self._probe = probe
        self._tokenizer = tokenizer
        self._length = length
        before, self._after = _turn(tokenizer)
        self._opening = self._encode(before + _OPENING, special=not tokenizer.chat_template)
        self._first = max(_FIRST_START, len(self._opening))
        # By fixed scripts, so that whether a length is refused does not depend on the cases drawn.
        min_length = self._min_length(probe.longest or probe.sample(_SAMPLE)) + _MIN_DISTANCE
        if length < min_length:
            raise KvpopError(
                f"{name} does not fit in {length} tokens. Give a length of {min_length} or more."
            )

    def case(self, number: int, filler: list[int]) -> Case:
        random = Random(f"{self._name}/{number}")

        @cache
        def stretch() -> list[int]:
            offset = int(random.random() * len(filler))
            return list(islice(cycle(filler), offset, offset + self._length))

        script = self._script(random, cache(lambda: self._tokenizer.decode(stretch())))
        text = stretch()
        statements = self._statements(script)
        closing = self.closing(script)
        last = min(self._length * self._probe.reach // 100, self._length - len(closing) - _MIN_DISTANCE)
        spread = max(_MIN_SPREAD, last - self._first - sum(map(len, statements)))
        cuts = sorted(self._first - len(self._opening) + int(random.random() * spread) for _ in statements)
        tokens = list(self._opening)
        spans = []
        for statement, (start, end) in zip(statements, pairwise([0, *cuts]), strict=True):
            tokens += text[start:end]
            spans.append((len(tokens), len(tokens) + len(statement)))
            tokens += statement
        missing = self._length - len(tokens) - len(closing)
        tokens += text[cuts[-1] :][:missing]
        tokens += closing
        fact = None if script.fact is None else spans[script.fact]
        return Case(f"{self._name}/{number}", tokens, len(self._opening), script.answer, fact)

    def _script(self, random: Random, filler: Filler) -> Script:
        """Draw scripts until one fits, and the filler does not give its values away."""
        for _ in range(_ATTEMPTS):
            script = self._probe.write(random, filler)
            fits = self._min_length([script]) <= self._length
            if fits and not any(holds(filler(), value) for value in script.values):
                return script
        raise KvpopError(f"The filler holds the values that {self._name} would ask for. Give other data.")

    def _min_length(self, scripts: Sequence[Script]) -> int:
        """Count the tokens that any of `scripts` fits in, with its question right after its last statement."""
        statement_tokens = max(sum(map(len, self._statements(script))) for script in scripts)
        closing_tokens = max(len(self.closing(script)) for script in scripts)
        return self._first + _MIN_SPREAD + statement_tokens + closing_tokens

    def _statements(self, script: Script) -> list[list[int]]:
        return [self._encode(f"\n{statement}\n") for statement in script.statements]

    def closing(self, script: Script) -> list[int]:
        return self._encode(f"\n\n{script.question}{self._after}{script.lead_in}")

    def _encode(self, text: str, special: bool = False) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=special)["input_ids"])


def _turn(tokenizer: Any) -> tuple[str, str]:
    """Return what comes before a user's text, and between it and a reply that has no reasoning."""
    if not tokenizer.chat_template:
        return "", "\n"
    messages = [{"role": "user", "content": _PLACEHOLDER}]
    text = render_chat(tokenizer, messages, add_generation_prompt=True, enable_thinking=False)
    before, _, after = text.partition(_PLACEHOLDER)
    if after.rstrip().endswith("<think>"):
        after += "\n</think>\n\n"
    return before, after
