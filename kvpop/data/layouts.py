"""The ways in which data sets lay out a record, brought into one: a text, or messages with their tools."""

from typing import NamedTuple

from kvpop.data.readers import Record
from kvpop.data.records import Message, checked_text, clean_messages, clean_tools, first_field
from kvpop.errors import KvpopError

_CONVERSATIONS = ("conversations", "conversation")
_REPLIES = ("output", "response", "completion")
_DOCUMENT_FIELDS = ("messages", "text", *_CONVERSATIONS, "instruction", "prompt")
_PROMPT_FIELDS = ("messages", "prompt", *_CONVERSATIONS, "text", "instruction")
_MATERIAL = ("input", "context")


class Content(NamedTuple):
    """What a record holds: either `messages` or `text`."""

    messages: list[Message] | None
    text: str | None
    tools: list[Record] | None = None


def has_layout(record: Record) -> bool:
    return any(record.get(name) is not None for name in _DOCUMENT_FIELDS)


def content_of(record: Record, *, as_prompt: bool = False) -> Content:
    """Read a record in any layout. `as_prompt` leaves out its last reply."""
    field = first_field(record, _PROMPT_FIELDS if as_prompt else _DOCUMENT_FIELDS)
    if as_prompt and field == "text" and record.get("instruction") and any(map(record.get, _REPLIES)):
        # Alpaca's `text` is the other fields written out, with the reply.
        field = "instruction"
    system = checked_text(record.get("system") or record.get("system_prompt") or "", "system")
    tools = clean_tools(record.get("tools") or record.get("functions"))
    if field == "text":
        text = checked_text(record["text"], "text")
        _check_written_into(text, system, tools, _material(record, "context") if as_prompt else "")
        return Content(None, text)
    if field in ("instruction", "prompt"):
        messages = _prompt_turns(record, field)
        if not as_prompt:
            reply = first_field(record, _REPLIES)
            messages += _turns(record[reply], reply, "assistant")
    else:
        messages = clean_messages(record[field])
        if as_prompt:
            messages = _with_material(messages, record)
    if as_prompt:
        messages = _before_last_reply(messages)
    if system and not any(each["role"] == "system" and system in each["content"] for each in messages):
        own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([system, *own])})
    return Content(messages, None, tools)


def _prompt_turns(record: Record, field: str) -> list[Message]:
    """Read the turns before the reply.

    Alpaca's layout has earlier turns as pairs, and puts what an instruction is about in a field of its own.
    """
    history = record.get("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise KvpopError("`history` must be a list of [question, answer] pairs.")
    earlier = [
        turn
        for pair in history
        for text, role in zip(pair, ("user", "assistant"), strict=True)
        for turn in _turns(text, "history", role)
    ]
    question = record[field]
    if field == "instruction":
        parts = (_material(record, name) for name in (field, *_MATERIAL))
        question = "\n\n".join(filter(None, parts))
    if isinstance(question, str) and not question.strip():
        raise KvpopError(f"`{field}` is empty. Fill it in or remove the record.")
    return earlier + _with_material(_turns(question, field, "user"), record)


def _material(record: Record, name: str) -> str:
    """Read a field that holds a text, or a list of passages."""
    value = record.get(name) or ""
    return "\n\n".join(checked_text(part, name) for part in (value if isinstance(value, list) else [value]))


def _with_material(messages: list[Message], record: Record) -> list[Message]:
    """Add the record's `input` and `context` to the last question, unless the messages quote them."""
    questions = [message for message in messages if message["role"] == "user"]
    for name in _MATERIAL:
        text = _material(record, name)
        if any(text.strip() in message["content"] for message in messages):
            continue
        if not questions:
            raise KvpopError(
                f"There is no user's message for `{name}` to go with. Add one, or remove `{name}`."
            )
        questions[-1]["content"] += f"\n\n{text}"
    return messages


def _before_last_reply(messages: list[Message]) -> list[Message]:
    asked = list(messages)
    while asked and asked[-1]["role"] == "assistant":
        asked.pop()
    if not asked:
        raise KvpopError(
            "This prompt has only an assistant's messages. Add the user's, or remove the record."
        )
    return asked


def _turns(value: object, name: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return clean_messages(value)
    return [{"role": role, "content": checked_text(value, name)}]


def _check_written_into(text: str, system: str, tools: list[Record] | None, context: str) -> None:
    functions = [tool.get("function", tool) for tool in tools or ()]
    names = [str(each.get("name") if isinstance(each, dict) else each) for each in functions]
    for field, parts in (("system", [system.strip()]), ("tools", names), ("context", [context.strip()])):
        if not all(part in text for part in parts):
            raise KvpopError(
                f"A plain `text` has no place for its record's `{field}`. Give `messages` instead, or remove `{field}`."
            )
