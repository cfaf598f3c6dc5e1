"""Tasks that are scored by their generated text: retrieval probes and benchmarks."""

from kvpop.eval.tasks.load import TASKS, load_task
from kvpop.eval.tasks.task import Case, Task

__all__ = ["TASKS", "Case", "Task", "load_task"]
