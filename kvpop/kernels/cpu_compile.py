"""How numba compiles the CPU's kernels, and keeps the machine code for the next process."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def compiled(function: Callable[..., Any]) -> Any:
    # numba files code under this name, and notices no change to the other files that went into it.
    function.__qualname__ += f"_{_digest_of_sources()}"
    return numba.njit(function, cache=True, nogil=True, error_model="numpy")


@functools.cache
def _digest_of_sources() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]
