"""Amounts of memory as people write them."""

import re

from pydantic import ByteSize, TypeAdapter

from kvpop.errors import KvpopError


def parse_bytes(amount: int | str, name: str) -> int:
    """`name` is the setting's, for the error."""
    # pydantic alone would read 6,000,000 as 6.
    if not re.fullmatch(r"\s*[0-9]{1,18}(\.[0-9]+)? ?([kmgt]i?b|[kmgtb])?\s*", str(amount), re.IGNORECASE):
        raise KvpopError(f"{name} must be a count of bytes, or a size such as 6MB or 1.5GiB; got {amount!r}.")
    return int(TypeAdapter(ByteSize).validate_python(str(amount)))
