"""Shares a compiled kernel's tasks between torch's own OpenMP threads.

Those spin for some milliseconds after each torch op, so threads of our own would have to fight them for the cores.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

# With fewer logits than this, calling on the threads costs more than they save.
_WORTH_THREADS = 1 << 14
_Region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def share_tasks(kernel: Callable[..., None], *arguments: Any, logits: int) -> None:
    """Run `kernel(counter, *arguments)` on each thread. It takes tasks with `next_task` until none is left."""
    counter = np.zeros(1, np.int64)
    threads = torch.get_num_threads()
    parallel = _openmp_parallel()
    if parallel is None or threads == 1 or logits < _WORTH_THREADS:
        kernel(counter, *arguments)
        return
    errors: list[BaseException] = []

    def region(_: int | None) -> None:
        # ctypes would only print an error, Ctrl-C included.
        try:
            kernel(counter, *arguments)
        except BaseException as error:
            errors.append(error)

    parallel(_Region(region), None, threads, 0)
    if errors:
        raise errors[0]


@intrinsic
def next_task(_: Any, counter: types.Type) -> Any:
    """In compiled code: 0, 1, 2 and so on, each to one thread only."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        address = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", address, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def borrowed(_: Any, value: types.Type) -> Any:
    """In compiled code: an array, or a tuple of them, whose references numba no longer counts.

    Each count is an atomic operation, at every call and every slice. The caller's own reference must outlive this one.
    """

    def uncounted(context: Any, builder: Any, kind: types.Type, given: Any) -> Any:
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, given)
            array.meminfo = array.meminfo.type(None)
            return array._getvalue()
        for index, member in enumerate(kind if isinstance(kind, types.BaseTuple) else ()):
            own = uncounted(context, builder, member, builder.extract_value(given, index))
            given = builder.insert_value(given, own, index)
        return given

    return value(value), lambda context, builder, _, values: uncounted(context, builder, value, values[0])


@functools.cache
def _openmp_parallel() -> Callable[..., object] | None:
    """What GCC compiles `#pragma omp parallel` to, from the runtime that torch links. Windows has none."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
