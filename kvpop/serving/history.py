"""The text of recent requests, which tells where a new one is worth a snapshot. This file needs no vLLM."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvpop.serving.prefixes import PrefixIndex

_SCOPE_BYTES = 16
_TOKEN_BYTES = 4
_MOST_BYTES = 2**27
_MOST_TEXTS = 2**16
# What one turn's evidence is worth after the next turn's.
_FADING = 0.95


@dataclass(frozen=True)
class Text:
    """Tokens as a key. Two texts share a beginning only if they have the same scope, such as a `cache_salt`."""

    key: bytes

    @classmethod
    def of(cls, tokens: Sequence[int], scope: str = "") -> "Text":
        scoped = hashlib.sha256(scope.encode(errors="surrogatepass")).digest()[:_SCOPE_BYTES]
        return cls(scoped + array("I", tokens).tobytes())

    def __len__(self) -> int:
        return _tokens_in(len(self.key))

    def first(self, count: int) -> "Text":
        return Text(self.key[: _SCOPE_BYTES + count * _TOKEN_BYTES])

    def begins_with(self, other: "Text") -> bool:
        return self.key.startswith(other.key)


class Turn(NamedTuple):
    """A request's text, with its reply once it has one."""

    text: Text
    reply_start: int
    """A later turn repeats at least this many of its tokens."""
    protected: int


class Resemblance(NamedTuple):
    """How a text relates to the recent request that is most like it."""

    shared: int = 0
    earlier_turn: Turn | None = None
    """That request, if it is an earlier turn of the same conversation."""


class History:
    """Holds the latest turn of each conversation, whether or not a page of it is left."""

    def __init__(self) -> None:
        self._turns: PrefixIndex[Turn] = PrefixIndex()
        self._bytes = 0
        # Tokens that a finished page alone would have saved, and lost, against a snapshot before the reply.
        self._saved = 0.0
        self._lost = 0.0

    @property
    def replies_come_back(self) -> bool:
        """Whether it pays to count on the next turn repeating a reply, token for token."""
        return self._saved >= self._lost

    def compare(self, text: Text) -> Resemblance:
        turn, shared_bytes = self._turns.nearest(text.key)
        shared = _tokens_in(shared_bytes)
        return Resemblance(shared, turn if turn and shared >= turn.reply_start else None)

    def note_outcome(self, earlier: Turn, came_back: bool) -> None:
        """Take note of whether a later turn could go on from all of an `earlier` one."""
        self._saved *= _FADING
        self._lost *= _FADING
        if came_back:
            self._saved += len(earlier.text) - earlier.reply_start
        else:
            self._lost += earlier.reply_start

    def add(self, turn: Turn, in_place_of: Turn | None) -> None:
        if in_place_of:
            self._forget(in_place_of.text.key)
        self._forget(turn.text.key)
        self._turns.add(turn.text.key, turn)
        self._bytes += len(turn.text.key)
        while self._bytes > _MOST_BYTES or len(self._turns) > _MOST_TEXTS:
            self._forget(self._turns.oldest())

    def _forget(self, key: bytes) -> None:
        if self._turns.get(key):
            self._turns.remove(key)
            self._bytes -= len(key)


def _tokens_in(key_bytes: int) -> int:
    return max(0, key_bytes - _SCOPE_BYTES) // _TOKEN_BYTES
