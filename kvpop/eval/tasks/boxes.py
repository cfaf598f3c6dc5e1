"""LaTeX's boxes, in which a model is asked to put its answer."""

import re

_PARTS = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\[\\{}]|[{}]|\\boxed\s*\Z")


def boxes(reply: str) -> list[str] | None:
    """What each holds, in the order in which they close. None if the last one is unfinished."""
    found = []
    is_open = False
    starts: list[int | None] = []
    for part in _PARTS.finditer(reply):
        if part["box"] or part[0] == "{":
            starts.append(part.end() if part["box"] else None)
            is_open |= bool(part["box"])
        elif part[0] == "}" and starts and (start := starts.pop()) is not None:
            found.append(reply[start : part.start()])
            is_open = False
        elif part[0].startswith("\\boxed"):
            is_open = True
    return None if is_open else found
