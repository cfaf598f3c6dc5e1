"""The error that kvpop raises for bad input."""


class KvpopError(ValueError):
    """Input that kvpop cannot work with. The message names the cause and the fix."""
