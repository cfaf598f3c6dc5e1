"""Boxes that give a number with words, as in \\boxed{7 DVDs}. math-verify would read each letter as a variable."""

import re

from kvpop.eval.tasks.boxes import boxes

_LONGEST_BOX = 200
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+|/\d+)?|-?\\[dt]?frac\{\d+\}\{\d+\}"
_WORDS = r"(?:[^\W\d_](?:[-/'](?=[^\W\d_]))?|[\s.,:!])*"
_WORDED = re.compile(
    rf"(?P<before>(?:{_WORDS}[\s:])?)(?P<number>(?:{_NUMBER})(?:\s*\\?%)?)(?P<after>(?:\s{_WORDS})?\.?)"
)
_STYLED = re.compile(r"\\(?:text[a-z]*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_SPACE = re.compile(r"\\[ ,;:]|\\q?quad|~")
_CURRENCY = re.compile(r"\\?[$€£]")
# Fewer letters are more likely a product of variables.
_WORD = re.compile(r"(?:[^\W\d_][-/]?){3}")
# With one of these, the box does not say that its number is the answer.
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|minus|negative|plus|half|twice|hundred|thousand|[a-z]+illion|squared|cubed|root|sqrt|factorial"
    r"|pi|sin|cos|tan|log|exp|mod|abc|xyz)s?\b|\b(?:than|least|most|over|under|up to)\s+-?\d",
    re.IGNORECASE,
)


def without_words(answer: str, reply: str) -> str:
    """`reply`, with only the number left in such boxes. Unless `answer` is a number, letters may be variables."""
    if not re.fullmatch(_NUMBER, answer):
        return reply
    for box in dict.fromkeys(boxes(reply) or []):
        working, equals, result = box.rpartition("=")
        if len(box) <= _LONGEST_BOX and (number := _number_in(result)):
            reply = reply.replace(f"{{{box}}}", f"{{{working}{equals}{number}}}")
    return reply


def _number_in(latex: str) -> str | None:
    text = _STYLED.sub(r" \1 ", latex.replace("{,}", ","))
    text = _CURRENCY.sub("", _SPACE.sub(" ", text)).strip()
    found = _WORDED.fullmatch(text)
    if not found or _CHANGES_THE_VALUE.search(text):
        return None
    return found["number"] if _WORD.search(f"{found['before']} {found['after']}") else None
