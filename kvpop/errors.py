"""The error that kvpop raises for bad input."""

import re
from collections.abc import Iterable
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin


class KvpopError(ValueError):
    """Input that kvpop cannot work with. The message names the cause and the fix."""


class WriteError(KvpopError, OSError):
    """A file could not be written."""


def shown(text: str) -> str:
    """Escape whatever in `text` a terminal would obey, or a UTF-8 file could not hold."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def headline(error: Exception) -> str:
    """Return the first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


def check_names(given: Iterable[str], known: Iterable[str]) -> None:
    """Refuse unknown names among the keyword arguments that a function takes as `**settings`."""
    known = list(known)
    for name in given:
        if name not in known:
            choices = get_close_matches(name, known) or known
            raise KvpopError(f"There is no setting {name!r}. Choose from: {', '.join(choices)}.")


def check_choices(settings: Any, prefix: str = "") -> None:
    """Refuse a value that its `Literal` field does not allow, in a dataclass that no parser has checked."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        choices = get_args(field.type)
        if get_origin(field.type) is Literal and value not in choices:
            raise KvpopError(
                f"{prefix}{field.name} must be one of {', '.join(map(repr, choices))}; got {value!r}."
            )
