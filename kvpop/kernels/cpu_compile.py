"""How numba compiles the CPU's kernels, and keeps the machine code for the next process."""

import contextlib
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
    kernel = numba.njit(function, nogil=True, error_model="numpy")
    # With no folder to write to, as in a read-only install, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


@functools.cache
def _digest_of_sources() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]
