"""Putting reasoning where a chat template has a place for it. The template is asked, by rendering marks."""

import re
from collections.abc import Callable
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from kvpop.data.records import REASONING, REASONING_KEYS, Message, with_think_tags
from kvpop.errors import KvpopError

Render = Callable[[list[Message]], str]

_THINK_BLOCK = re.compile(r"\s*<think>(?!\s*</think>)(.*?)</think>\n*", re.DOTALL)
_THOUGHT = "kvpopthought{}x"
_ANCHOR = "kvpopanchor{}x"
_QUESTION = {"role": "user", "content": "."}
_ANSWER = {"role": "assistant", "content": "."}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}


class _Opening(NamedTuple):
    """What a template writes before a reply's first words, from where its two ways to do so part."""

    plain: str
    before_reasoning: str
    after_reasoning: str


class Channel:
    """A template's place for reasoning. `probe` renders a conversation that has no tools and is not continued."""

    def __init__(self, probe: Render) -> None:
        self._probe = probe
        self._field: str | None = None
        self._replacements: dict[str, str] = {}

    def sorted_out(self, turns: list[Message]) -> list[Message]:
        """Set all reasoning apart from the content or, if the template reads no field for it, inside `<think>` tags."""
        separate = list(map(_without_think_tags, turns))
        if any(REASONING in turn for turn in separate):
            self._field = _field_of_reasoning(self._probe)
        return separate if self._field else list(map(with_think_tags, turns))

    def filled(self, turns: list[Message], render: Render) -> list[Message]:
        """Hand the template its field. Where it would leave that out, set a mark for `restored`."""
        field = self._field
        if field is None:
            return turns
        thoughts = {index: turn[REASONING] for index, turn in enumerate(turns) if REASONING in turn}
        placed = [{key: value for key, value in turn.items() if key != REASONING} for turn in turns]
        marked = [
            {**_anchored(turn, index), field: _THOUGHT.format(index)} if index in thoughts else turn
            for index, turn in enumerate(placed)
        ]
        text = _attempt(render, marked)
        openings = {calls: _opening(self._probe, field, calls) for calls in (False, True)}
        for index, thought in thoughts.items():
            opening = openings[_opens_with_call(turns[index])]
            anchor = _ANCHOR.format(index)
            if _THOUGHT.format(index) in text:
                placed[index][field] = thought
            elif opening and opening.plain + anchor in text:
                placed[index] = _anchored(placed[index], index)
                whole = opening.before_reasoning + thought.strip("\n") + opening.after_reasoning
                self._replacements[opening.plain + anchor] = whole
                # The name of a call may be repeated beside its result.
                self._replacements.setdefault(anchor, "")
            else:
                placed[index] = with_think_tags(turns[index])
        return placed

    def restored(self, text: str) -> str:
        """Most templates show reasoning only in the last turns. Write it into the others as into those."""
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return text


def _without_think_tags(turn: Message) -> Message:
    block = _THINK_BLOCK.match(turn["content"]) if "</think>" in turn["content"] else None
    if turn["role"] != "assistant" or REASONING in turn or not block:
        return turn
    return {**turn, REASONING: block[1].strip("\n"), "content": turn["content"][block.end() :]}


def _field_of_reasoning(render: Render) -> str | None:
    mark = _THOUGHT.format("")
    for field in REASONING_KEYS:
        for reply in (_ANSWER, _calling()):
            if mark in _attempt(render, [_QUESTION, {**reply, field: mark}]):
                return field
    return None


def _opening(render: Render, field: str, calls: bool) -> _Opening | None:
    """Compare a reply that is the last, and shows its reasoning, with one that is not."""
    mark, anchor = _THOUGHT.format(""), _ANCHOR.format(0)
    reply = _anchored(_calling() if calls else _ANSWER, 0)
    last = _attempt(render, [_QUESTION, {**reply, field: mark}]).partition(anchor)[0]
    earlier, found, _ = _attempt(render, [_QUESTION, reply, _QUESTION, _ANSWER]).partition(anchor)
    if mark not in last or not found:
        return None
    shared = sum(1 for _ in takewhile(bool, map(eq, last, earlier)))
    before, _, after = last[shared:].partition(mark)
    return _Opening(earlier[shared:], before, after)


def _calling() -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [_CALL]}


def _opens_with_call(turn: Message) -> bool:
    return "tool_calls" in turn and not turn["content"]


def _anchored(turn: Message, index: int) -> Message:
    """Put a mark before a reply's first words, by which it is found in the text."""
    anchor = _ANCHOR.format(index)
    if not _opens_with_call(turn):
        return {**turn, "content": anchor + turn["content"]}
    first, *rest = turn["tool_calls"]
    function = {**first["function"], "name": anchor + first["function"]["name"]}
    return {**turn, "tool_calls": [{**first, "function": function}, *rest]}


def _attempt(render: Render, turns: list[Message]) -> str:
    try:
        return render(turns)
    except KvpopError:
        return ""
