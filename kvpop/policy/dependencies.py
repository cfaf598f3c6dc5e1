"""All that a user's policy can reach, so that its stored results do not outlive a change to any of it."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from numbers import Number
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from kvpop.digests import digest
from kvpop.policy.base import Policy
from kvpop.policy.user import contents_digest

_INSTALLED = {"site-packages", "dist-packages"}


def dependencies_digest(policy: Policy) -> str:
    """Return the digest of its attributes and methods, and of the variables, functions and files that those name.

    It follows the user's own code into other modules, and stops at installed libraries.
    """
    return digest("policy dependencies", 1, {"reached": _reached(policy, {})})


def _reached(value: Any, seen: dict[int, object]) -> object:
    if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113, as Path raises on a long text
        with suppress(OSError), Path(value).open("rb") as file:
            return [str(value), hashlib.file_digest(file, "sha256").hexdigest()]
    if value is None or isinstance(value, str | bytes | Number | Tensor):
        return contents_digest(value)
    if id(value) in seen:
        return list(seen).index(id(value))
    # Held, so that no later object gets its id.
    seen[id(value)] = value
    parts = _parts(value)
    return contents_digest(value) if parts is None else [_reached(part, seen) for part in parts]


def _parts(value: Any) -> list[Any] | None:
    """Return what `value` leads to, or None if it is only data."""
    match value:
        case Mapping():
            return [part for item in value.items() for part in item]
        case list() | tuple():
            return list(value)
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case CellType():
            return [] if value == CellType() else [value.cell_contents]
        case CodeType():
            return [value.co_code, *value.co_consts, *value.co_names]
        case FunctionType() if _is_users(value.__module__):
            named = {name: value.__globals__.get(name) for name in _names(value.__code__)}
            return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, named]
        case FunctionType():
            return [value.__module__, value.__qualname__, value.__closure__]
        case type():
            return [_members(value), *value.__bases__] if _is_users(value.__module__) else None
        case ModuleType():
            return [_members(value)] if _is_users(value.__name__) else None
    kind = type(value)
    # A library's object that describes itself, such as a logger, may also hold the whole program.
    is_plain = isinstance(value, nn.Module) or is_dataclass(value) or kind.__repr__ is object.__repr__
    if hasattr(value, "__dict__") and (is_plain or _is_users(kind.__module__)):
        return [kind, vars(value)]
    return None


def _members(owner: type | ModuleType) -> dict[str, Any]:
    """Leave out what Python keeps there for itself."""
    return {
        name: member
        for name, member in vars(owner).items()
        if not name.startswith("__") or isinstance(member, FunctionType)
    }


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not (
        package == "kvpop" or package in sys.stdlib_module_names or _INSTALLED & set(Path(file).parts)
    )
