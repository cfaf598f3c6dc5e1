"""Whether a reply gives a probe's values, whole."""

import re

_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")


def holds(text: str, value: str) -> bool:
    """Whether `value` stands in `text` as words of its own, in any case and across any spaces."""
    return _whole(value).search(text) is not None


def first_number_is(answer: str, reply: str) -> bool:
    number = re.search(r"\d+(?:,\d{3})*", reply)
    return number is not None and number[0].replace(",", "") == answer


def first_identifier_is(answer: str, reply: str) -> bool:
    return re.findall(r"\w+", reply)[:1] == [answer]


def first_date_is(answer: str, reply: str) -> bool:
    """Whether the reply begins with the answer's day, month and year, in any order."""
    bare = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|\b(?:the|of)\b", "", reply.lower())
    parts = re.findall(r"\w+", bare)
    return sorted(parts[:3]) == sorted(re.findall(r"\w+", answer.lower()))


def quotes(answer: str, reply: str) -> bool:
    """Whether the words before the first punctuation are the answer's, and no more."""
    return re.split(r"[^\w\s]", reply)[0].lower().split() == answer.split()


def mentions(answer: str, reply: str) -> bool:
    return holds(reply, answer)


def all_before_any_rival(answer: dict[str, list[str]], reply: str) -> bool:
    """Whether all wanted values come before any rival, about which a model may go on once it has answered."""
    for rival in answer["rivals"]:
        reply = _whole(rival).split(reply)[0]
    return all(holds(_THOUSANDS.sub("", reply), value) for value in answer["wanted"])


def _whole(value: str) -> re.Pattern[str]:
    words = r"\s+".join(map(re.escape, value.split()))
    return re.compile(rf"(?<!\w){words}(?!\w)", re.IGNORECASE)
