"""The error that kvpop raises for bad input."""


class KvpopError(ValueError):
    """Input that kvpop cannot work with. The message names the cause and the fix."""


def headline(error: Exception) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]
