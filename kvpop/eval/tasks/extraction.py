"""Finding the answer in a reply: in LaTeX's boxes, or in blocks of code."""

import re
from textwrap import dedent

_PARTS = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\[\\{}]|[{}]|\\boxed\s*\Z")
_BLOCK = re.compile(r"```(?P<language>[\w+#-]*)[ \t]*\r?\n(?P<code>.*?)(?:```|\Z)", re.DOTALL)
_PYTHON = ("python", "python3", "py")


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


def code_blocks(reply: str) -> list[str]:
    """The blocks marked as Python; failing that the unmarked ones; failing that the whole reply."""
    blocks = [(block["language"].lower(), block["code"]) for block in _BLOCK.finditer(reply)]
    marked = [code for language, code in blocks if language in _PYTHON]
    return marked or [code for language, code in blocks if not language] or [reply]


def last_defining(blocks: list[str], function: str) -> str | None:
    """The last block that defines `function`. Replies often end with a block that only shows its use."""
    definition = re.compile(rf"^[ \t]*def\s+{re.escape(function)}\s*\(", re.MULTILINE)
    return next((dedent(block) for block in reversed(blocks) if definition.search(block)), None)
