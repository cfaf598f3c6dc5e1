"""The keyword arguments of a Python call, held to the types that a command's parser holds its flags to."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, cast, get_origin

import numpy as np
from pydantic import TypeAdapter, ValidationError

from kvpop.errors import KvpopError, check_names


def typed(given: Mapping[str, Any], groups: Sequence[type], unchecked: Collection[str] = ()) -> list[Any]:
    """Build each of the dataclasses `groups` from its part of the keywords.

    No text is taken for a number or a truth value. None stands for the default, and one value for a list of it.
    The settings in `unchecked` take more than their flags do, and their readers check them.
    """
    known = {field.name: field for group in groups for field in fields(group)}
    check_names(given, known)
    values = {name: _listed(known[name], value) for name, value in given.items() if value is not None}
    values |= {name: _checked(known[name], value) for name, value in values.items() if name not in unchecked}
    return [
        group(**{field.name: values[field.name] for field in fields(group) if field.name in values})
        for group in groups
    ]


def _listed(field: Field[Any], value: Any) -> Any:
    if get_origin(field.type) is not Sequence:
        return value
    return list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]


def _checked(field: Field[Any], value: Any) -> Any:
    value = _plain(value)
    try:
        TypeAdapter(cast(Any, field.type)).validate_python(value, strict=True)
    except ValidationError as error:
        problems = error.errors()
        wanted = dict.fromkeys(each["msg"].removeprefix("Input should be ") for each in problems)
        raise KvpopError(
            f"{field.name} must be {' or '.join(wanted)}; got {problems[0]['input']!r}."
        ) from None
    # As it was given: pydantic would turn a temperature of 1 into 1.0, under which no row is stored.
    return value


def _plain(value: Any) -> Any:
    match value:
        case list():
            return list(map(_plain, value))
        case np.generic():
            return value.item()
        case os.PathLike():
            return os.fspath(value)
    return value
