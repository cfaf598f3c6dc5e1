"""The tokens that a model wrote, which a trace holds beside their text.

Text cannot give them back: templates rewrite replies, and a model may spell a word in other tokens than its tokenizer.
"""

from functools import cached_property
from typing import Any

from kvpop.data.layouts import content_of
from kvpop.data.readers import Record
from kvpop.digests import digest

_FIELD = "verbatim"


class Verbatim:
    """Ties a reply's tokens to its text and to a tokenizer. If either changes, the text is what counts."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def added_to(self, record: Record, tokens: list[int]) -> Record:
        return {**record, _FIELD: {"tokens": tokens, "digest": self._digest(record, tokens)}}

    def tokens_of(self, record: Record) -> list[int] | None:
        """Return the tokens of the record's last reply, if it has any that hold."""
        stored = record.get(_FIELD)
        if not isinstance(stored, dict) or stored.get("digest") != self._digest(record, stored.get("tokens")):
            return None
        return list(stored["tokens"])

    def _digest(self, record: Record, tokens: Any) -> str:
        messages, text, _ = content_of(record)
        reply = messages[-1] if messages else [text, record.get("prompt_characters")]
        return digest("verbatim reply", 1, {"tokenizer": self._identity, "reply": reply, "tokens": tokens})

    @cached_property
    def _identity(self) -> str:
        vocabulary = self._tokenizer.get_vocab()
        description = {
            "vocabulary": "\n".join(sorted(vocabulary, key=vocabulary.get)),
            "template": self._tokenizer.chat_template,
        }
        return digest("tokenizer", 1, description)
