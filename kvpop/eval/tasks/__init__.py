"""Tasks that are scored by their generated text: retrieval probes and benchmarks."""

from collections.abc import Sequence
from typing import Any

from kvpop.errors import KvpopError
from kvpop.eval.tasks.benchmarks import BENCHMARKS, load_benchmark
from kvpop.eval.tasks.probes import PROBES, load_probe
from kvpop.eval.tasks.task import Case, Task

__all__ = ["TASKS", "Case", "Task", "load_task"]

TASKS = (*PROBES, *BENCHMARKS)


def load_task(
    name: str,
    tokenizer: Any,
    *,
    data: Sequence[str] = (),
    length: int = 1024,
    limit: int | None = None,
    allow_code: bool = False,
) -> Task:
    """Load the first `limit` cases of a task. `data` is a probe's filler or a benchmark's problems."""
    if name not in TASKS:
        raise KvpopError(f"There is no task {name!r}. Choose from: {', '.join(TASKS)}.")
    if limit is not None and limit < 1:
        raise KvpopError(f"limit must be 1 or more; got {limit}.")
    if name in PROBES:
        return load_probe(name, tokenizer, data, length, limit)
    return load_benchmark(name, tokenizer, data, limit, allow_code)
