"""The one way in which kvpop names a thing by its contents, so that stored work is reused only for the same thing."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_LENGTH = 24


def digest(kind: str, version: int, description: Mapping[str, Any]) -> str:
    """Return the name of a thing of this `kind`, from all that decides it.

    `description` holds JSON's types, bytes and tensors. Its keys are chosen by hand, never taken from a class, so
    that renaming or adding a field changes no name. A key whose value is None counts as absent: describe a new setting
    as None while it changes nothing, and stored work stays valid. Raise `version` only to orphan all of that work.
    """
    text = json.dumps([kind, version, _present(description)], sort_keys=True, default=_hashed)
    return hashlib.sha256(text.encode()).hexdigest()[:_LENGTH]


def _present(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _present(item) for key, item in value.items() if item is not None}


def _hashed(value: object) -> object:
    if isinstance(value, Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
        return [str(value.dtype), list(value.shape), hashlib.sha256(data).hexdigest()]
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    raise TypeError(f"A description cannot hold a {type(value).__name__}.")
