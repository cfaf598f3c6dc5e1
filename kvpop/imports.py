"""A class that a user names as `FILE.py:CLASS` or `MODULE:CLASS`. Nothing stored may lead here."""

import pkgutil
import runpy
from typing import Any

from kvpop.errors import KvpopError

CLASS_PATH = r"(?:.+\.py|[\w.]+):\w+"


def import_class(name: str, base: type, noun: str) -> Any:
    """Import the subclass of `base` that `name` stands for. `noun` is what messages call it."""
    place, _, attribute = name.rpartition(":")
    try:
        found = runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, OSError, KeyError, AttributeError, ValueError) as error:
        raise KvpopError(
            f"Cannot import the {noun} {name}: {error!r}. Give FILE.py:CLASS, or MODULE:CLASS on Python's path."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise KvpopError(f"{name} is not a subclass of kvpop.{base.__name__}. Name one.")
    return found
