"""Finding, among many runs of tokens, those that begin as another does."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy

Value = TypeVar("Value")


class PrefixIndex(Generic[Value]):
    """Values under keys of bytes. They are kept sorted, so the key that shares most with another is next to it."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._values: dict[bytes, Value] = {}

    def __len__(self) -> int:
        return len(self._sorted)

    def get(self, key: bytes) -> Value | None:
        return self._values.get(key)

    def add(self, key: bytes, value: Value) -> None:
        if key not in self._values:
            insort(self._sorted, key)
        self._values[key] = value

    def remove(self, key: bytes) -> None:
        del self._values[key]
        del self._sorted[bisect_left(self._sorted, key)]

    def oldest(self) -> bytes:
        return next(iter(self._values))

    def prefixes_of(self, key: bytes) -> Iterator[Value]:
        """Yield the values of the keys that `key` begins with, from the longest to the shortest."""
        while key and (place := bisect_right(self._sorted, key)):
            before = self._sorted[place - 1]
            if key.startswith(before):
                yield self._values[before]
                key = before[:-1]
            else:
                key = key[: shared_bytes(before, key)]

    def nearest(self, key: bytes) -> tuple[Value | None, int]:
        """Return the value of the key that shares the longest beginning with `key`, and that length."""
        place = bisect_right(self._sorted, key)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        found = [(self._values[each], shared_bytes(each, key)) for each in neighbours]
        return max(found, key=lambda pair: pair[1], default=(None, 0))


def shared_bytes(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    differs = numpy.frombuffer(first, numpy.uint8, length) != numpy.frombuffer(second, numpy.uint8, length)
    return int(differs.argmax()) if differs.any() else length
