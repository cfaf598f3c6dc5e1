"""The marks with which models set their reasoning apart from their reply."""

import re

_WORD = r"(?:\w+:)?(?:think|thinking|thought|reasoning|reflection|scratchpad)"
_OPENING = re.compile(
    rf"<{_WORD}>|\[{_WORD}\]|◁think▷|<\|(?:begin_of_thought|start_thinking)\|>|<\|channel\|>analysis",
    re.IGNORECASE,
)
_CLOSING = re.compile(
    rf"</{_WORD}>|\[/{_WORD}\]|◁/think▷|<\|(?:end_of_thought|end_thinking)\|>|<\|channel\|>final",
    re.IGNORECASE,
)


def is_mark(token: str) -> bool:
    return token == "<|channel|>" or bool(_OPENING.fullmatch(token) or _CLOSING.fullmatch(token))


def opening_at_end(prompt: str) -> str:
    """Return the mark that opens reasoning, if `prompt` ends in one. The reply then only closes it."""
    return next((found[0] for found in _OPENING.finditer(prompt) if not prompt[found.end() :].strip()), "")


def final_reply(text: str, truncated: bool) -> str:
    """Return what follows the reasoning: nothing, if the reasoning never ended."""
    *reasoning, reply = _CLOSING.split(text)
    # The opening may be in the prompt, and some models reason without marks.
    may_still_reason = truncated and not reasoning
    return "" if may_still_reason or _OPENING.search(reply) else reply
