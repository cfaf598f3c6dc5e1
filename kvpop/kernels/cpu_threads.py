"""Gives each CPU thread whole tiles. Splitting every op of a tile would move it from one core's cache to another's."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Task = TypeVar("Task")

# With fewer logits than this in all, waking the threads costs more than they save.
_WORTH_SHARING = 1 << 23


def for_each(work: Callable[[Task], None], tasks: Sequence[Task], logits: int) -> None:
    """Do tasks that write to separate places, without gradient. They hold about so many `logits` together."""
    threads = torch.get_num_threads()
    if threads == 1 or len(tasks) < threads or logits < _WORTH_SHARING:
        for task in tasks:
            work(task)
    else:
        list(_pool(threads, os.getpid()).map(torch.inference_mode()(work), tasks))


@functools.cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Threads whose torch ops run on one core each. A forked `process` needs its own."""
    pool, all_started = ThreadPoolExecutor(threads, "kvpop"), threading.Barrier(threads)

    def start(_: int) -> None:
        # A thread's first call adopts torch's default, and would undo a setting made before it.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(start, range(threads)))
    # That setting also became the default for threads yet to start.
    torch.set_num_threads(threads)
    return pool
