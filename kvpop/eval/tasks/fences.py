"""Finding the code in a reply."""

import re
from textwrap import dedent

_BLOCK = re.compile(r"```(?P<language>[\w+#-]*)[ \t]*\r?\n(?P<code>.*?)(?:```|\Z)", re.DOTALL)
_PYTHON = ("python", "python3", "py")


def code_blocks(reply: str) -> list[str]:
    """The blocks marked as Python; failing that the unmarked ones; failing that the whole reply."""
    blocks = [(block["language"].lower(), block["code"]) for block in _BLOCK.finditer(reply)]
    marked = [code for language, code in blocks if language in _PYTHON]
    return marked or [code for language, code in blocks if not language] or [reply]


def last_defining(blocks: list[str], function: str) -> str | None:
    """The last block that defines `function`. Replies often end with a block that only shows its use."""
    definition = re.compile(rf"^[ \t]*def\s+{re.escape(function)}\s*\(", re.MULTILINE)
    return next((dedent(block) for block in reversed(blocks) if definition.search(block)), None)
