"""The pieces of work that an evaluation is cut into."""

from typing import Any, NamedTuple

from kvpop.eval.arms import Arm
from kvpop.eval.tasks.task import TokenizedQuestion
from kvpop.hf.completion import Completion, Sampling
from kvpop.policy import ModelShape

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
    questions: tuple[TokenizedQuestion, ...] = ()


class Job(NamedTuple):
    """One batch under one arm; or, without `sampling`, one document teacher-forced under several."""

    items: list[Item]
    sampling: Sampling | None = None
    last: int | None = None
    """The positions of the document that count. By default, all from the budget on."""
    compile: bool | None = None

    @property
    def protection(self) -> bool | int:
        """Of a batch. A probe's prompt is only its opening."""
        first = self.items[0]
        protection = first.arm.limits.plain_protection if first.arm.limits else False
        partly = protection is True and first.prompt_length != len(first.tokens)
        return first.prompt_length or 0 if partly else protection


def reply_outcome(reply: Completion) -> Outcome:
    return {"text": reply.text, "generated": len(reply.tokens), "truncated": reply.truncated}


def dense_usage(shape: ModelShape, tokens: int, itemsize: int) -> Outcome:
    peak = max(min(tokens, sliding_window or tokens) for sliding_window in shape.sliding_windows)
    return {
        "tokens": tokens,
        "peak_slots": peak,
        "nbytes": shape.dense_bytes(tokens, itemsize),
        "evicted": False,
    }
