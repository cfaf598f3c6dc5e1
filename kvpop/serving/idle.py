"""The pages that no request is running in, and the order in which they are given up. This file needs no vLLM."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from enum import IntEnum

from kvpop.serving.history import Text
from kvpop.serving.prefixes import PrefixIndex


class Worth(IntEnum):
    """Pages are given up from the lowest worth on, and within one worth from the longest unused."""

    FREE = 0
    """It holds nothing."""
    PASSED = 1
    """Its conversation has gone on. It would serve a branch."""
    FALLBACK = 2
    """It would serve the next turn, if that began otherwise than expected."""
    EXPECTED = 3
    """The next turn is expected to go on from it, or other conversations are."""


@dataclass(eq=False)
class IdlePage:
    """A page as it was after `text`, of which the first `protected` tokens were safe from eviction."""

    number: int
    text: Text
    protected: int
    worth: Worth
    is_shared: bool = False
    """Several requests go on from it, so each takes a copy."""

    def suits(self, protected: int) -> bool:
        """Say whether a request that protects so many tokens would have made the same page."""
        return min(protected, len(self.text)) == min(self.protected, len(self.text))


class IdlePages:
    def __init__(self, numbers: range) -> None:
        self.free = list(reversed(numbers))
        self._by_text: PrefixIndex[IdlePage] = PrefixIndex()
        self._queues: dict[Worth, dict[IdlePage, None]] = {worth: {} for worth in Worth if worth}

    def __len__(self) -> int:
        """Count those that hold a text."""
        return len(self._by_text)

    def prefixes_of(self, text: Text, protected: int) -> Iterator[IdlePage]:
        """Yield the pages that a request could go on from, the furthest first."""
        return (page for page in self._by_text.prefixes_of(text.key) if page.suits(protected))

    def add(self, page: IdlePage) -> None:
        if same := self._by_text.get(page.text.key):
            self.free.append(self.take(same))
            page.is_shared |= same.is_shared
            page.worth = max(page.worth, same.worth)
        self._by_text.add(page.text.key, page)
        self._queues[page.worth][page] = None

    def use(self, page: IdlePage, worth: Worth) -> None:
        """Make it the last of that `worth` to be given up."""
        del self._queues[page.worth][page]
        page.worth = worth
        self._queues[worth][page] = None

    def take(self, page: IdlePage) -> int:
        """Forget what it holds, and return its number."""
        self._by_text.remove(page.text.key)
        del self._queues[page.worth][page]
        return page.number

    def take_any(self, most: Worth, but: Container[int] = ()) -> int | None:
        """Give up the least useful page whose worth is at `most` this, and whose number is not in `but`."""
        for place in reversed(range(len(self.free))):
            if self.free[place] not in but:
                return self.free.pop(place)
        queues = (queue for worth, queue in self._queues.items() if worth <= most)
        page = next((page for queue in queues for page in queue if page.number not in but), None)
        return None if page is None else self.take(page)

    def clear(self) -> None:
        for queue in self._queues.values():
            self.free += [self.take(page) for page in list(queue)]
