"""Attributes that one object has only for the length of a block, such as an attached model's methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from kvpop.errors import KvpopError


@contextmanager
def patched(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    earlier = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - earlier.keys():
            del vars(owner)[name]
        vars(owner).update(earlier)


def refuse_copy(*_: Any) -> NoReturn:
    """A copy's methods would still be the original's, and compute with its weights."""
    raise KvpopError("An attached model cannot be copied or pickled. Do that outside the kvpop.attach block.")
