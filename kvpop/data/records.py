"""The fields of a record, checked and brought into the one form that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from kvpop.data.readers import Record, located, lower_keys
from kvpop.errors import KvpopError, shown

Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")
_KEYS_BESIDE_CONTENT = {"role", "name", "tool_call_id"}


def record_id(record: Record, default: str) -> str:
    given = record.get("id")
    return shown(default if given in (None, "") else str(given))


def first_field(record: Record, names: tuple[str, ...]) -> str:
    """Return the first of `names` that the record fills."""
    for name in names:
        if record.get(name) is not None:
            return name
    if empty := [name for name in names if name in record]:
        raise KvpopError(f"`{empty[0]}` has no value. Fill it in, or remove the record.")
    wanted = " or ".join(f"`{name}`" for name in names)
    filled = [key for key, value in record.items() if value is not None]
    raise KvpopError(
        f"A record needs {wanted}, but this one has only {filled}. Add or rename a field. "
        "If this is a CSV file, remove any title above the row of field names."
    )


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise KvpopError(f"`{name}` must be a string, not {value!r:.40}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        # JSON can spell half of a surrogate pair, and tokenizers refuse that without saying why.
        half = value[error.start]
        raise KvpopError(f"`{name}` holds half of a Unicode character ({half!a}). Remove it.") from error
    return value


def clean_messages(messages: Any) -> list[Message]:
    """Copy messages, with known roles, string content, one key for reasoning, and uniform tool calls."""
    cleaned = []
    for number, message in enumerate(_objects(messages, "messages"), start=1):
        with located(f"Message {number}"):
            cleaned.append(_clean_message(lower_keys(message)))
    if not cleaned:
        raise KvpopError("`messages` is empty. Give at least one message.")
    return cleaned


def with_think_tags(message: Message) -> Message:
    """Move a clean message's reasoning to the start of its content."""
    if REASONING not in message:
        return message
    rest = {key: value for key, value in message.items() if key != REASONING}
    return {**rest, "content": f"<think>\n{message[REASONING].strip()}\n</think>\n\n{message['content']}"}


def clean_tools(tools: Any) -> list[Record] | None:
    if not tools:
        return None
    return _objects(tools, "tools") or None


def _clean_message(message: Message) -> Message:
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    speaker = str(message.get("role")).strip().lower()
    role = _ROLES.get(speaker)
    if role is None:
        found = f"the role {message['role']!r}" if "role" in message else f"only the keys {list(message)}"
        raise KvpopError(f"`role` must be system, user, assistant or tool, but the message has {found}.")
    # Before there were lists of calls, a message had one; in ShareGPT's layout it is a turn of its own.
    single = message.pop("content" if speaker == "function_call" else "function_call", None)
    calls = [
        *_objects(message.pop("tool_calls", None) or [], "tool_calls"),
        *_objects(single or [], "function_call", or_one=True),
    ]
    spellings = [message.pop(key, None) for key in REASONING_KEYS]
    reasoning = next(filter(None, spellings), None)
    if "content" not in message and not calls and not reasoning and set(message) - _KEYS_BESIDE_CONTENT:
        raise KvpopError(f"There is no `content` among the keys {list(message)}. Rename the text's field.")
    if role == "user" and message.get("content") in (None, []):
        raise KvpopError("A user's message has no `content`. Fill it in, or remove the message.")
    content, thought_in_parts = _text_and_reasoning(message.get("content"))
    thought = checked_text(reasoning or thought_in_parts, REASONING)
    # Templates test for a key's presence, so a null must not stay.
    cleaned = {key: value for key, value in message.items() if value is not None}
    cleaned.update(role=role, content=content)
    if thought.strip() and not ("</think>" in content and thought.strip() in content):
        cleaned[REASONING] = thought
    if calls:
        cleaned["tool_calls"] = [_clean_call(call) for call in calls]
    return cleaned


def _text_and_reasoning(content: Any) -> tuple[str, str]:
    if not isinstance(content, list):
        return checked_text("" if content is None else content, "content"), ""
    thoughts = [part for part in content if isinstance(part, dict) and part.get("type") == "thinking"]
    text = "".join(_part_text(part) for part in content if part not in thoughts)
    return text, "".join(checked_text(part.get("thinking"), "thinking") for part in thoughts)


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return checked_text(part, "content")
    part = lower_keys(part)
    if "text" not in part:
        raise KvpopError(f"A content part of type {part.get('type')!r} has no `text`. Keep only text parts.")
    return checked_text(part["text"], "text")


def _clean_call(call: Record) -> Record:
    call = lower_keys(call)
    function = lower_keys(call["function"]) if isinstance(call.get("function"), dict) else call
    if not function.get("name"):
        raise KvpopError('A tool call has no name. Write it as {"function": {"name": …, "arguments": …}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # A model's malformed arguments are part of the trace, and stay as written.
        with suppress(json.JSONDecodeError):
            arguments = json.loads(arguments)
    name = checked_text(function["name"], "name")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _objects(value: Any, name: str, or_one: bool = False) -> list[Record]:
    if isinstance(value, str):
        # Tables often hold nested fields as JSON strings.
        with suppress(json.JSONDecodeError):
            value = json.loads(value)
    if or_one and isinstance(value, dict):
        value = [value]
    if not isinstance(value, list | tuple) or not all(isinstance(item, dict) for item in value):
        raise KvpopError(f"`{name}` must be a list of objects, not {value!r:.40}.")
    return list(value)
