"""What a probe hands to the builder."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple


class Script(NamedTuple):
    """The words of one case."""

    statements: list[str]
    """The sentences to hide, in the order of the text."""
    question: str
    lead_in: str
    """The words that begin the reply."""
    answer: Any
    values: list[str]
    """What the filler must not hold."""
    fact: int | None = None
    """The statement that answers the question, if one does alone."""


Filler = Callable[[], str]
"""A case's filler. The first call draws it from the case's random numbers."""


@dataclass(frozen=True)
class Probe:
    write: Callable[[Random, Filler], Script]
    judge: Callable[[Any, str], bool]
    new_tokens: int
    reach: int = 70
    """The percentage of the text within which the statements end."""
    longest: tuple[Script, ...] = ()
    """Scripts that decide the least length. Without them a fixed sample does."""

    def sample(self, count: int) -> list[Script]:
        return [self.write(Random(number), lambda: "") for number in range(count)]
