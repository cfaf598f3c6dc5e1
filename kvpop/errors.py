"""The error that kvpop raises for bad input."""

from collections.abc import Iterable
from difflib import get_close_matches


class KvpopError(ValueError):
    """Input that kvpop cannot work with. The message names the cause and the fix."""


def headline(error: Exception) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


def check_names(given: Iterable[str], known: Iterable[str]) -> None:
    """Of keyword arguments that a function takes as `**settings`."""
    known = list(known)
    for name in (name for name in given if name not in known):
        choices = get_close_matches(name, known) or known
        raise KvpopError(f"There is no setting {name!r}. Choose from: {', '.join(choices)}.")
