"""The pieces of work that an evaluation is cut into."""

from typing import Any, NamedTuple

from kvpop.eval.arms import Arm
from kvpop.hf.completion import Sampling

# The fields of a row that come from running the model.
Outcome = dict[str, Any]


class Item(NamedTuple):
    """What the model is given for one row."""

    key: str
    arm: Arm
    tokens: list[int]
    prompt_length: int | None
    fact: tuple[int, int] | None = None
    sampling_seed: int = 0


class Job(NamedTuple):
    """One batch under one arm; or, without `sampling`, one document teacher-forced under several."""

    items: list[Item]
    sampling: Sampling | None = None
    last: int | None = None
    """The positions of the document that count. By default, all from the budget on."""
