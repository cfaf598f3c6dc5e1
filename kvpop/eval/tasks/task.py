"""What the runner sees of a task that is scored by its generated text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvpop.data.reasoning import final_reply


class TokenizedQuestion(NamedTuple):
    """A prompt and then its answer."""

    tokens: list[int]
    answer_start: int


@dataclass(frozen=True)
class Case:
    id: str
    tokens: list[int]
    """The whole prompt, ready for generation."""
    prompt_length: int | None
    """The leading tokens that prompt protection keeps; None for plain text."""
    answer: Any
    """What the task's judge compares a reply with. JSON can hold it; for code it is the tests, and large."""
    fact: tuple[int, int] | None = None
    """In a probe, `tokens[start:end]` states the fact that the question asks for."""
    questions: tuple[TokenizedQuestion, ...] = ()
    """In the task `lookup`, whose `tokens` are a document."""


@dataclass(frozen=True)
class Task:
    name: str
    cases: list[Case]
    judge: Callable[[Any, str], bool]
    """Whether a reply, without its reasoning, agrees with a case's answer."""
    max_new_tokens: int
    greedy: bool = False
    """If not, the model's own sampling settings apply."""
    counts_truncation: bool = True
    """False where a reply is expected to run into max_new_tokens."""

    def grade(self, case: Case, text: str, truncated: bool) -> bool:
        reply = final_reply(text, truncated and self.counts_truncation)
        return bool(reply.strip()) and self.judge(case.answer, reply)
