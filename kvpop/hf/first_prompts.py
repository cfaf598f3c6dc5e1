"""Tells a later turn of a conversation from a new prompt that only begins like the first one.

It matters under `protect_prompt=True`, which goes on protecting a conversation's first prompt, but all of a new one.
"""

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from kvpop.cache.history import REWRITTEN

# Tokens of the first reply by which it is recognised: from its start or up to its end, and anywhere else in it.
_AT_AN_END = 2
_ANYWHERE = 8


class FirstPrompts(NamedTuple):
    """The tokens of a cache's first call, row by row, and of the replies to them if that call was `generate`."""

    prompts: Sequence[list[int]] = ()
    replies: Sequence[list[int]] = ()

    def answered(self, new_tokens: Tensor, stops: Collection[int]) -> "FirstPrompts":
        """Add the replies `[rows, T]`. What follows one of `stops` is padding."""
        replies = []
        for tokens in new_tokens.tolist():
            end = next((index + 1 for index, token in enumerate(tokens) if token in stops), None)
            replies.append(tokens[:end])
        return self._replace(replies=replies)

    def length_for(self, tokens: list[int]) -> int | None:
        """Return the length of the first prompt that `tokens` are a later turn of, or None."""
        replies = self.replies or [[]] * len(self.prompts)
        # Beams and several samples give each prompt a run of replies.
        each = len(replies) // max(1, len(self.prompts))
        lengths = [
            len(prompt)
            for row, prompt in enumerate(self.prompts)
            if any(_goes_on(tokens, prompt, reply) for reply in replies[row * each : (row + 1) * each])
        ]
        return max(lengths, default=None)


def unpadded(input_ids: Tensor, real: Tensor) -> list[list[int]]:
    return [row[own].tolist() for row, own in zip(input_ids.cpu(), real.cpu(), strict=True)]


def _goes_on(tokens: list[int], prompt: list[int], reply: list[int]) -> bool:
    """Say whether `tokens` hold the prompt and then its reply, as a chat template may have rewritten the two."""
    pairs = zip(tokens, prompt + reply, strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if shared >= len(prompt) + min(len(reply), _AT_AN_END):
        return True
    if shared < len(prompt) - REWRITTEN:
        return False
    # The template has dropped the start of the reply, such as its thinking, and perhaps the end of the prompt.
    rest = tokens[shared : shared + _ANYWHERE]
    pieces = (reply[start : start + _ANYWHERE] for start in range(len(reply) - _AT_AN_END + 1))
    return any(rest[: len(piece)] == piece for piece in pieces)
