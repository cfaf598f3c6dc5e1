"""Finds the parts of a chat in its tokens, by the marks that the model's own template puts between messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from kvpop.errors import KvpopError

_SYSTEM = "Kq7system"
_TOOL = "kq7tool"
# They differ in their first and last letters, so that no mark is taken to include one.
_QUESTIONS = ("Alpha1", "Bravo2")
_ANSWER = "Charlie3"
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _TOOL,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
# A template adds few tokens after the mark of a reply, such as those that open the model's thinking.
_LONGEST_TAIL = 32
# Enough to name the role, and too few to reach a date.
_OPENING = 3
_PREAMBLE = 5


@dataclass(frozen=True)
class ChatMarks:
    """A mark is a run of tokens. It is empty if the template has none."""

    after_system: tuple[int, ...] = ()
    """The system message and the tools come before its first place."""
    before_reply: tuple[int, ...] = ()
    opening: tuple[int, ...] = ()
    """How a chat with a system message begins."""
    before_tools: tuple[int, ...] = ()
    """If the template puts only the tools into the first question: how that then begins."""

    @classmethod
    def of(cls, tokenizer: Any) -> "ChatMarks":
        """Learn them by rendering a few short chats."""
        if not getattr(tokenizer, "chat_template", None):
            return cls()
        first, second = _QUESTIONS
        turns = [_message("user", first), _message("assistant", _ANSWER), _message("user", second)]
        plain = _render(tokenizer, turns)
        instructed = _render(tokenizer, [_message("system", _SYSTEM), *turns]) or plain
        equipped = _render(tokenizer, [_message("system", _SYSTEM), *turns], _TOOLS) or instructed
        if not all(text in plain for text in (first, _ANSWER, second)):
            return cls()

        def encode(text: str) -> list[int]:
            # Whitespace at the end may merge with what follows.
            return tokenizer.encode(text.rstrip(), add_special_tokens=False)

        before_questions = [encode(plain.partition(question)[0])[::-1] for question in _QUESTIONS]
        before_question = _common(before_questions)[::-1]
        after_questions = [plain.partition(first)[2].partition(_ANSWER)[0], plain.partition(second)[2]]
        before_reply = _common([encode(text) for text in after_questions])

        tokens = encode(equipped)
        opening = tuple(encode(instructed.partition(_SYSTEM)[0])[:_OPENING])

        def comes_before(mark: tuple[int, ...], word: str) -> bool:
            end = _end_of_first(mark, tokens)
            return end > 0 and word not in tokenizer.decode(tokens[end:])

        if comes_before(before_question, _SYSTEM) and comes_before(before_question, _TOOL):
            return cls(before_question, before_reply, opening)
        if not (comes_before(before_reply, _SYSTEM) and comes_before(before_reply, _TOOL)):
            return cls((), before_reply)
        # The first question holds instructions, and goes with them. Only tools announce themselves there.
        start = _end_of_first(before_question, tokens)
        preamble = tuple(tokens[start : start + _PREAMBLE])
        if comes_before(before_question, _SYSTEM) and _TOOL[:3] not in tokenizer.decode(preamble):
            return cls(before_question, before_reply, opening, preamble)
        return cls(before_reply, before_reply, opening)

    def check_finds_system(self) -> None:
        if not self.after_system:
            raise KvpopError(
                'protect_prompt="system" needs a tokenizer whose chat template puts the system message and the tools '
                "first, and this model has none. Give protect_prompt a count of leading tokens."
            )

    def system_length(self, tokens: Sequence[int]) -> int:
        """Count the leading tokens that hold the system message and the tools. Text that is no chat has none."""
        is_chat = bool(self.opening) and tuple(tokens[: len(self.opening)]) == self.opening
        end = _end_of_first(self.after_system, tokens)
        if self.before_tools and tuple(tokens[end : end + _PREAMBLE]) == self.before_tools:
            end = _end_of_first(self.before_reply, tokens)
        # A chat with no question yet is all instructions.
        return end or is_chat * len(tokens)

    def reply_start(self, tokens: Sequence[int]) -> int:
        """Count the leading tokens of a prompt that a later turn will repeat, however the reply is rewritten."""
        tail = list(tokens[-_LONGEST_TAIL:])
        from_end = _end_of_first(self.before_reply[::-1], tail[::-1])
        return len(tokens) - from_end + len(self.before_reply) if from_end else len(tokens)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _render(tokenizer: Any, messages: list[dict[str, str]], tools: list[Any] | None = None) -> str:
    """Return nothing if the template refuses the chat, as some do a system message."""
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=True
        )
    except TemplateError:
        return ""


def _common(runs: list[list[int]]) -> tuple[int, ...]:
    """Return the beginning that all `runs` share."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*runs, strict=False))
    return tuple(column[0] for column in columns)


def _end_of_first(mark: tuple[int, ...], tokens: Sequence[int]) -> int:
    """Return where the first `mark` in `tokens` ends, or 0 if there is none."""
    start = 0
    while mark:
        try:
            start = tokens.index(mark[0], start)
        except ValueError:
            break
        if tuple(tokens[start : start + len(mark)]) == mark:
            return start + len(mark)
        start += 1
    return 0
