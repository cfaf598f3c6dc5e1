"""GPQA: a question with four choices."""

import re
from random import Random

from kvpop.data.readers import Record
from kvpop.eval.tasks.problem import Problem, text_field

_LETTERS = "ABCD"
_CHOICES = ("correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3")
_REQUEST = "Work step by step, and end with the letter of your choice inside \\boxed{}."
_MARKUP = r"(?:[\s*$({\[]|\\(?:text|math)\w*|\\[(\[])*"
_LETTER = rf"{_MARKUP}([A-D])(?![\w'’-])"  # noqa: RUF001
# Not the article in "Answer: A photon is emitted".
_NO_ARTICLE = r"(?!(?<=A) (?!is\b|because\b)[a-z])"
# From the clearest statement of a choice to the weakest.
_STATEMENTS = (
    rf"\\boxed{_LETTER}(?!\)?,)",
    rf"(?i:answer|correct (?:choice|option))[\s*]*(?:is[\s*]*:?|:)(?:[\s*]*(?i:option|choice))?{_LETTER}{_NO_ARTICLE}",
    rf"\A{_LETTER}(?:[\s*$.)\]}}]*\Z|\**[.)][^\n]*\s*\Z)",
)


def problem(record: Record) -> Problem:
    question = text_field(record, "question").strip()
    choices = [text_field(record, name).strip() for name in _CHOICES]
    # Seeded by the question alone, so that every policy, seed and file sees the same order.
    order = Random(" ".join(question.split())).sample(range(len(choices)), len(choices))
    listed = "\n".join(f"({letter}) {choices[index]}" for letter, index in zip(_LETTERS, order, strict=True))
    return Problem(f"{question}\n\n{listed}\n\n{_REQUEST}", _LETTERS[order.index(0)])


def judge(answer: str, reply: str) -> bool:
    for statement in _STATEMENTS:
        if letters := re.findall(statement, reply):
            return letters[-1] == answer
    return False
