"""Finding the answer in a reply: in LaTeX's boxes, or in blocks of code."""

import re
from textwrap import dedent

_PARTS = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\[\\{}]|[{}]|\\boxed\s*\Z")
_BLOCK = re.compile(r"```(?P<language>[\w+#-]*)[ \t]*\r?\n(?P<code>.*?)(?:```|\Z)", re.DOTALL)
_PYTHON = ("python", "python3", "py")


def boxes(reply: str) -> list[str] | None:
    """Return what each box holds, in the order in which they close, or None if the last one is unfinished."""
    spans = box_spans(reply)
    return None if spans is None else [reply[start:end] for start, end in spans]


def box_spans(reply: str) -> list[tuple[int, int]] | None:
    """As `boxes`, but where each box's content starts and ends."""
    found = []
    is_open = False
    # For each open brace, where its box's content starts; None if it opens no box.
    starts: list[int | None] = []
    for part in _PARTS.finditer(reply):
        if part["box"]:
            starts.append(part.end())
            is_open = True
        elif part[0] == "{":
            starts.append(None)
        elif part[0] == "}" and starts:
            start = starts.pop()
            if start is not None:
                found.append((start, part.start()))
                is_open = False
        elif part[0].startswith("\\boxed"):
            is_open = True
    return None if is_open else found


def code_blocks(reply: str) -> list[str]:
    """Return the blocks marked as Python; failing that the unmarked ones; failing that the whole reply."""
    blocks = [(block["language"].lower(), block["code"]) for block in _BLOCK.finditer(reply)]
    marked = [code for language, code in blocks if language in _PYTHON]
    unmarked = [code for language, code in blocks if not language]
    return marked or unmarked or [reply]


def last_defining(blocks: list[str], function: str) -> str | None:
    """Find the last block that defines `function`. Replies often end with one that only shows its use."""
    definition = re.compile(rf"^[ \t]*def\s+{re.escape(function)}\s*\(", re.MULTILINE)
    return next((dedent(block) for block in reversed(blocks) if definition.search(block)), None)
