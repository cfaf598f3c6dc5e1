"""One result of an evaluation: one case, under one policy, budget and seed."""

from dataclasses import dataclass
from typing import Any

from kvpop.policy import EVEN

FORMAT = "kvpop-results"
FORMAT_VERSION = 1
DENSE = "dense"
RANDOM_BASELINE = "random"


@dataclass(frozen=True)
class Row:
    task: str
    case: str
    """Rows of one case are one cluster in the statistics."""
    policy: str
    """The name in tables. Several seeds of one training recipe share it."""
    budget: int | None
    """None for the dense model, as are `sinks` and `window`."""
    seed: int
    sample: int
    score: float
    """The mean KL for the task `kl`, where lower is better; else 1 for a right answer and 0 for a wrong one."""
    model: str
    identity: str
    """The policy with all its options, or a digest of its weights."""
    sinks: int | None
    window: int | None
    protect_prompt: bool | int
    tokens: int
    """Tokens that the model saw: what a dense cache would hold."""
    peak_slots: int
    """The most that any KV head held."""
    nbytes: int
    """All state of this one sequence, the policy's own included."""
    evicted: bool
    settings: dict[str, Any]
    """Whatever else decides the result: the weights' fingerprint, dtype, length, sampling."""
    versions: dict[str, str]
    top1: float | None = None
    generated: int | None = None
    truncated: bool | None = None
    text: str | None = None
    allocation: str = EVEN
    """How the heads share the budget: even, or by layer or by head, with a digest of the shares."""
    key: str = ""
    """A digest of all that decides this row. A run skips the keys that it finds finished."""
