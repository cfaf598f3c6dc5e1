"""GPQA: a question with four choices."""

import re
import unicodedata
from random import Random

from kvpop.data.readers import Record
from kvpop.eval.tasks.entries import Problem, text_field
from kvpop.eval.tasks.extraction import boxes

_LETTERS = "ABCD"
_CHOICES = ("correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3")
_REQUEST = "Work step by step, and end with the letter of your choice inside \\boxed{}."
_TYPESETTING = re.compile(r"\\[a-zA-Z]+|\\[,;:! ()\[\]]|[{}*$`~]|(?<!\w)_+|_+(?!\w)")
_LEAD = r"(?i:(?:the\s+)?(?:final\s+|correct\s+)?(?:answer|option|choice)(?:\s+is)?[\s:]*)*"
_ANY_LETTER = re.compile(r"(?<![\w'-])[A-D](?![\w'-])")
# A letter alone; or one that is set off from the words of its choice, which name no other.
_IN_A_BOX = (
    re.compile(rf"{_LEAD}[(\[\s]*([A-Da-d])[\s)\].:]*"),
    re.compile(
        rf"{_LEAD}[(\[\s]*([A-D])\s*(?:[)\].:]|\s-\s)(?!\s*(?:,|or\b|and\b|/))(?!.*\([A-D]\)).*", re.DOTALL
    ),
)
_LETTER = r"[\s(\[]*([A-D]|[a-d](?=\s*[).]|\s*\Z))(?![\w'\u2019-])(?![\s)]*(?:or|and|/)[\s(]*[A-D]\b)"
# Not the article in "Answer: A photon is emitted".
_NO_ARTICLE = r"(?!(?<=A) +(?!is\b|because\b)[a-z])"
# From the clearest statement of a choice to the weakest.
_STATEMENTS = (
    rf"(?i:answer|correct (?:choice|option))\s*(?:is\s*:?|:)(?:\s*(?i:option|choice))?{_LETTER}{_NO_ARTICLE}",
    rf"\A{_LETTER}(?:[\s.)\]]*\Z|\s*[.)][^\n]*\s*\Z)",
)


def problem(record: Record) -> Problem:
    question = text_field(record, "question").strip()
    choices = [text_field(record, name).strip() for name in _CHOICES]
    # Seeded by the question alone, so that every policy, seed and file sees the same order.
    order = Random(" ".join(question.split())).sample(range(len(choices)), len(choices))
    listed = "\n".join(f"({letter}) {choices[index]}" for letter, index in zip(_LETTERS, order, strict=True))
    return Problem(f"{question}\n\n{listed}\n\n{_REQUEST}", _LETTERS[order.index(0)])


def judge(answer: str, reply: str) -> bool:
    return _choice(reply).upper() == answer


def _choice(reply: str) -> str:
    """Return the letter that the reply chooses, or "" if it makes no one choice. The last box with one decides."""
    found = boxes(reply)
    if found is None:
        return ""
    for box in map(_without_markup, reversed(found)):
        for form in _IN_A_BOX:
            if named := form.fullmatch(box.strip()):
                return named[1]
        if _ANY_LETTER.search(box):
            return ""
    text = _without_markup(reply)
    for statement in _STATEMENTS:
        if letters := re.findall(statement, text):
            return letters[-1]
    return ""


def _without_markup(text: str) -> str:
    """Remove LaTeX and Markdown, and put ordinary letters for bold, wide or circled ones."""
    text = re.sub(r"\\(?:text)?color\{\w+\}", "", unicodedata.normalize("NFKC", text))
    return _TYPESETTING.sub(" ", text)
