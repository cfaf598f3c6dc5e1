"""How numba compiles the CPU's kernels, and keeps the machine code for the next process."""

import ast
import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numba

inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function at its first call, unless its machine code is on disk."""
    # numba files code under this name, and notices no change to the other files that went into it.
    function.__qualname__ += f"_{source_digest(Path(inspect.getfile(function)))}"
    kernel = numba.njit(function, nogil=True, error_model="numpy")
    # With no folder to write to, as in a read-only install, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


@functools.cache
def source_digest(path: Path) -> str:
    """Digest all that the machine code of a file's kernels depends on.

    That is the file, the `cpu*` modules that it imports from, and the numbers that it imports from our other modules.
    Compiled code can use nothing else of those, so an edit to a twin or to Triton's code changes no digest.
    """
    source = path.read_bytes()
    digest = hashlib.sha256(source)
    for statement in ast.parse(source).body:
        if not isinstance(statement, ast.ImportFrom):
            continue
        module_name = statement.module or ""
        if not module_name.startswith("kvpop.kernels."):
            continue
        module = import_module(module_name)
        imported_path = Path(inspect.getfile(module))
        if imported_path.name.startswith("cpu"):
            digest.update(source_digest(imported_path).encode())
        else:
            imported = [getattr(module, alias.name) for alias in statement.names]
            numbers = [value for value in imported if isinstance(value, int | float)]
            digest.update(repr(numbers).encode())
    return digest.hexdigest()[:12]
