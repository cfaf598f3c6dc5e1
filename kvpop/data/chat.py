"""A conversation as text: the model's chat template, without the losses that templates cause."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from kvpop.data.channels import Channel, Render
from kvpop.data.records import Message, checked_text, clean_messages, clean_tools
from kvpop.errors import KvpopError

_Mark = Callable[[Message, str], Message | None]

_END_OF_REASONING = "</think>"
# Noncharacters, which Unicode keeps for internal use, hide the tags from templates that cut at them.
_DISGUISES = {"<think>": "\ufdd0think\ufdd0", _END_OF_REASONING: "\ufdd0/think\ufdd0"}


def render_chat(
    tokenizer: Any,
    messages: Sequence[Message],
    *,
    tools: Sequence[dict[str, Any]] | None = None,
    add_generation_prompt: bool = False,
    **template_variables: Any,
) -> str:
    """Render a conversation as text, special tokens included. Tokenize it with `add_special_tokens=False`.

    Reasoning, system messages, tools, their calls and their results take the template's own form where it has
    one, and are written into the messages where it would drop them.
    """
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise KvpopError(
            f"The tokenizer {tokenizer.name_or_path!r} has no chat template, so it cannot render `messages`. "
            "Use an instruction-tuned model, or give plain `text`."
        )
    offered = clean_tools(tools)

    def render(
        conversation: list[Message],
        tools: list[Message] | None = offered,
        continued: bool = add_generation_prompt,
    ) -> str:
        try:
            return tokenizer.apply_chat_template(
                conversation,
                tools=tools,
                tokenize=False,
                add_generation_prompt=continued,
                **template_variables,
            )
        except (TemplateError, TypeError) as error:
            # Many templates insist that the roles take turns.
            joined = _join_neighbours(conversation)
            if len(joined) < len(conversation):
                return render(joined, tools, continued)
            raise KvpopError(
                f"The model's chat template refuses this conversation ({error}). "
                "Change the messages to a form that the model takes, or give plain `text`."
            ) from error

    channel = Channel(lambda conversation: render(conversation, None, continued=False))
    turns = _kept(channel.sorted_out(clean_messages(messages)), _TOOL_FALLBACKS, render)
    for index in reversed(_dropped(turns, _mark_system, render)):
        turns[index : index + 2] = _write_system_into_next(*turns[index : index + 2])
    # Reasoning comes last: whether a template keeps it depends on the turns around it.
    turns = _kept(channel.filled(turns, render), _REASONING_FALLBACKS, render)
    text = render(turns)
    if offered and text == render(turns, None):
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in offered)
        text = render([_prepend(f"<tools>\n{listed}\n</tools>", turns[0]), *turns[1:]])
    for tag, disguise in _DISGUISES.items():
        text = text.replace(disguise, tag)
    return checked_text(channel.restored(text), "messages")


def _join_neighbours(turns: list[Message]) -> list[Message]:
    """Make one turn of each run of turns that have the same role."""
    joined = []
    for _, neighbours in groupby(turns, lambda turn: turn["role"]):
        run = list(neighbours)
        content = "\n".join(turn["content"] for turn in run if turn["content"])
        calls = [call for turn in run for call in turn.get("tool_calls", ())]
        joined.append({**run[0], "content": content} | ({"tool_calls": calls} if calls else {}))
    return joined


def _kept(
    turns: list[Message], fallbacks: Sequence[tuple[_Mark, Callable[[Message], Message]]], render: Render
) -> list[Message]:
    """Rewrite the turns of which the template would leave a part out."""
    turns = list(turns)
    for mark, fallback in fallbacks:
        for index in _dropped(turns, mark, render):
            turns[index] = fallback(turns[index])
    return turns


def _dropped(turns: list[Message], mark: _Mark, render: Render) -> list[int]:
    """Find the turns whose marked part the template leaves out, by rendering them: their place can matter."""
    markers = [f"kvpopmark{index}x" for index in range(len(turns))]
    marked = [mark(turn, marker) for turn, marker in zip(turns, markers, strict=True)]
    if not any(marked):
        return []
    try:
        text = render([probe or turn for probe, turn in zip(marked, turns, strict=True)])
    except KvpopError:
        # Some templates refuse calls or results but take them as text. If not, the last rendering says so.
        text = ""
    kept = set(re.findall(r"kvpopmark\d+x", text))
    return [index for index, probe in enumerate(marked) if probe and markers[index] not in kept]


def _mark_calls(turn: Message, marker: str) -> Message | None:
    if "tool_calls" not in turn:
        return None
    *earlier, last = turn["tool_calls"]
    return {**turn, "tool_calls": [*earlier, {**last, "function": {**last["function"], "name": marker}}]}


def _mark_text_beside_calls(turn: Message, marker: str) -> Message | None:
    if "tool_calls" not in turn or not turn["content"]:
        return None
    return {**turn, "content": turn["content"] + marker}


def _mark_result(turn: Message, marker: str) -> Message | None:
    return {**turn, "content": marker} if turn["role"] == "tool" else None


def _mark_system(turn: Message, marker: str) -> Message | None:
    return {**turn, "content": marker} if turn["role"] == "system" and turn["content"] else None


def _mark_reasoning(turn: Message, marker: str) -> Message | None:
    reasoning, tag, reply = turn["content"].partition(_END_OF_REASONING)
    return {**turn, "content": reasoning + marker + tag + reply} if tag else None


def _mark_disguised(turn: Message, marker: str) -> Message | None:
    return _mark_text_beside_calls(turn, marker) if _DISGUISES[_END_OF_REASONING] in turn["content"] else None


def _write_calls_as_text(turn: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]]
    parts = [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(part for part in parts if part)}


def _write_result_as_user(turn: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}


def _write_system_into_next(system: Message, following: Message | None = None) -> list[Message]:
    if following is not None and following["role"] == "user":
        return [_prepend(system["content"], following)]
    as_user = {"role": "user", "content": system["content"]}
    return [as_user, following] if following else [as_user]


def _prepend(text: str, turn: Message) -> Message:
    return {**turn, "content": f"{text}\n\n{turn['content']}"}


def _disguise_reasoning(turn: Message) -> Message:
    content = turn["content"]
    for tag, disguise in _DISGUISES.items():
        content = content.replace(tag, disguise)
    return {**turn, "content": content}


_TOOL_FALLBACKS = (
    (_mark_calls, _write_calls_as_text),
    (_mark_text_beside_calls, _write_calls_as_text),
    (_mark_result, _write_result_as_user),
)
_REASONING_FALLBACKS = ((_mark_reasoning, _disguise_reasoning), (_mark_disguised, _write_calls_as_text))
