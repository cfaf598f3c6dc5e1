"""Words beside a number: units, which leave its value alone, and those that change it, which math-verify drops."""

import re
from fractions import Fraction

NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+|/0*[1-9]\d*)?|-?\\[dt]?frac\{\d+\}\{0*[1-9]\d*\}"
_LONGEST_BOX = 200
_WORDS = r"(?:[^\W\d_](?:[-/'](?=[^\W\d_]))?|[\s.,:!])*"
_WORDED = re.compile(
    rf"(?P<before>(?:{_WORDS}[\s:])?)(?P<number>(?:{NUMBER}))(?P<percent>(?:\s*\\?%)?)(?P<after>(?:\s{_WORDS})?\.?)"
)
_STYLED = re.compile(r"\\(?:text[a-z]*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_SPACE = re.compile(r"\\[ ,;:]|\\q?quad|~")
_CURRENCY = re.compile(r"\\?[$€£]")
# Fewer letters are more likely a product of variables.
_WORD = re.compile(r"(?:[^\W\d_][-/]?){3}")
_MULTIPLES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_MULTIPLES |= {"trillion": 10**12, "lakh": 10**5, "crore": 10**7}
_PARTS = {"halve": 2, "third": 3, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7, "eighth": 8, "ninth": 9}
_PARTS |= {"tenth": 10, "twelfth": 12, "hundredth": 100, "thousandth": 1000, "millionth": 10**6}
_FACTORS = _MULTIPLES | {word: Fraction(1, parts) for word, parts in _PARTS.items()}
# "5 third graders" are five.
_FACTOR = rf"(?:{'|'.join(_MULTIPLES)})s?\b|(?:{'|'.join(_PARTS)})(?:s\b|\b(?!\s*-?\s*(?!of\b)[a-z]))"
_SCALED = re.compile(rf"(?<![\w.,])(?P<number>{NUMBER})(?P<factors>(?:[ -]+(?:{_FACTOR}))+)", re.IGNORECASE)
_NEGATED = re.compile(r"\b(?:minus|negative)\s+(?=\d)|\s+(?:degrees?\s+)?below\s+zero\b", re.IGNORECASE)
_BOUND = r"or\s+(?:more|less|fewer|so|higher|lower|greater|above|below)|and\s+(?:up|above|over)|at\s+(?:least|most)"
_LAST_IS_A_BOUND = re.compile(rf"\d[ $*]+(?:{_BOUND})\b\D*\Z", re.IGNORECASE)
_COUNTS = "two|three|four|five|six|seven|eight|nine|ten"
# With one of these, the box does not say that its number is the answer.
_CHANGES_THE_VALUE = re.compile(
    rf"\b(?:{_FACTOR}|{_BOUND})"
    r"|\b(?:or|not|minus|negative|plus|half|twice|doubled|tripled|halved|[a-z]+illion|root|sqrt|factorial"
    r"|pi|sin|cos|tan|log|exp|mod|abc|xyz)s?\b"
    rf"|\b(?:below zero|quarters? of|and a quarter|(?:times|over|point|out of|by|to) (?:{_COUNTS}))\b"
    r"|\b(?:than|over|under|above|below|up to)\s+-?\d|\d\s+(?:squared|cubed)\b",
    re.IGNORECASE,
)
_CONJUNCTION = re.compile(r"\\(?:text[a-z]*|mbox)\s*\{[\s,]*(?:and|or)\s*\}(?=\s*\S)")
# As in "5 \text{ hours } 30 \text{ minutes}". An exponent belongs to the unit.
_SECOND_NUMBER = re.compile(r"\d.*\\(?:text|mbox)\s*\{\s*[^\W\d_].*(?<!\^)(?<!\^\{)(?<!\^\{-)\d")


def value_of(number: str) -> Fraction:
    """Return the value of a text that matches `NUMBER`."""
    return Fraction(re.sub(r"\\[dt]?frac|[{},]", "", number.replace("}{", "/")))


def plain_answer(answer: str) -> str:
    """Return a published answer without the words that it sets beside a number."""
    return (_STYLED.search(answer) and _number_in(answer)) or answer


def plain_box(box: str, answer: str) -> str | None:
    """Return what math-verify should read in place of `box`, or None if its words say that it is another value.

    math-verify would read each letter of "7 DVDs" as a variable. Unless `answer` is a number, they may be, and stay.
    """
    is_number = re.fullmatch(NUMBER, answer)
    result = _CONJUNCTION.sub(",", box.rpartition("=")[2])
    if len(box) > _LONGEST_BOX:
        return None if is_number and _STYLED.search(result) else box
    if is_number and (number := _number_in(result)):
        return number
    if not _STYLED.search(result) or _changes_the_value(answer):
        return box
    return None if _changes_the_value(result) or (is_number and _SECOND_NUMBER.search(result)) else box


def plain_prose(reply: str) -> str | None:
    """As `plain_box`, for a reply with no box."""
    return None if _LAST_IS_A_BOUND.search(reply) else _SCALED.sub(_multiplied, reply)


def _changes_the_value(latex: str) -> bool:
    # Commands such as \pi are mathematics, which math-verify reads.
    return bool(_CHANGES_THE_VALUE.search(re.sub(r"\\[a-zA-Z]+", " ", _as_text(latex))))


def _as_text(latex: str) -> str:
    text = _STYLED.sub(r" \1 ", latex.replace("{,}", ","))
    return " ".join(_CURRENCY.sub("", _SPACE.sub(" ", text)).split())


def _number_in(latex: str) -> str | None:
    """Return the number that `latex` gives with words, such as "7 DVDs" or "3 million"."""
    worded = _as_text(latex)
    text, negations = _NEGATED.subn("", _SCALED.sub(_multiplied, worded))
    found = _WORDED.fullmatch(text)
    if not found or not _WORD.search(worded) or _CHANGES_THE_VALUE.search(text):
        return None
    if text == worded and not _WORD.search(f"{found['before']} {found['after']}"):
        return None
    return "-" * negations + found["number"] + found["percent"]


def _multiplied(scaled: re.Match[str]) -> str:
    value = value_of(scaled["number"])
    for word in re.findall("[a-z]+", scaled["factors"].lower()):
        value *= _FACTORS[word.removesuffix("s")]
    return str(value)
