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
    """Some templates open the reasoning themselves, and the reply then only closes it."""
    return next((found[0] for found in _OPENING.finditer(prompt) if not prompt[found.end() :].strip()), "")


def final_reply(text: str, truncated: bool) -> str:
    """What follows the reasoning: nothing, if the reasoning never ended."""
    *reasoning, reply = _CLOSING.split(text)
    # The opening may be in the prompt, and some models reason without marks.
    return "" if _OPENING.search(reply) or (truncated and not reasoning) else reply
