"""Launching a Triton kernel, or only noting that it would be launched."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_noted: ContextVar[Counter[str] | None] = ContextVar("noted_launches", default=None)


@contextmanager
def dry_run() -> Iterator[Counter[str]]:
    """Inside the block, a cache takes its CUDA path on any device, and its kernels are counted instead of run.

    What the model computes meanwhile means nothing.
    """
    launches: Counter[str] = Counter()
    token = _noted.set(launches)
    try:
        yield launches
    finally:
        _noted.reset(token)


def is_dry_run() -> bool:
    return _noted.get() is not None


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    noted = _noted.get()
    if noted is None:
        kernel[grid](**arguments)
    else:
        noted[kernel.fn.__name__] += 1
