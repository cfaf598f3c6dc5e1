"""What "the same model" and "the same policy" mean, for everything that kvpop stores.

What was *computed* by a model (a cache, a result, a trace) holds only for that very model. What was *learned* about
one (scorers, a calibration) also holds for a copy in another dtype, or quantized. A part that a file of an earlier
release does not record is not compared.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from kvpop.policy.shape import ModelShape

SAMPLED = 8
"""Values of each tensor in `ModelIdentity.sample`."""
# A cast to bf16 moves a weight by 0.4% at most, and rounding to 4 bits moves them by about a tenth on average.
_CAST_ERROR = 0.02
_QUANTIZING_ERROR = 0.35
# The settings that change what attention looks for. Others, such as the longest length, leave scorers valid.
_ATTENTION_SETTINGS = ("rope_parameters", "sliding_window", "layer_types")


class ModelIdentity(BaseModel):
    """The model that something was made with."""

    name: str
    """For messages only: a folder and a Hub id may hold one model."""
    fingerprint: str
    """Of the signs of its layers' weights. Training flips a few of them, and a cast none."""
    shape: ModelShape
    embeddings: str = ""
    """The same of its embeddings, which quantizing leaves as they are."""
    quantized: bool = False
    sample: str = ""
    """A few values of each tensor, as float16 in base64."""
    settings: dict[str, Any] = {}
    """Those of its configuration."""
    adapters: str = ""
    """Of which PEFT adapters are on, and how strongly."""
    checksum: str = ""
    """Of every bit of every weight."""

    def incompatibility(self, other: "ModelIdentity") -> str:
        """Why what was learned about this model does not hold for `other`. Empty if it does."""
        if self.quantized or other.quantized:
            if not (self.embeddings and other.embeddings):
                return "a quantized model is known by its embeddings, and those of one of the two are not on record"
            if self.embeddings != other.embeddings:
                return "the weights differ in the embeddings, which quantizing leaves as they are"
        elif self.fingerprint != other.fingerprint:
            return "the weights differ"
        if not self._has_values_of(other):
            return "the weights differ in their values"
        if self.sample and self.adapters != other.adapters:
            return "another adapter is on"
        return self._other_setting(other, _ATTENTION_SETTINGS)

    def exact_mismatch(self, other: "ModelIdentity") -> str:
        """Why `other` would not compute what this model did. Empty if it would."""
        reason = self.incompatibility(other) or self._other_setting(other, tuple(self.settings))
        return reason or ("" if self.checksum == other.checksum else "the weights or their dtype differ")

    @property
    def digest(self) -> str:
        """Equal for two models only if neither `exact_mismatch` from the other."""
        parts = [self.checksum, self.adapters, self.settings]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def _has_values_of(self, other: "ModelIdentity") -> bool:
        if not (self.sample and other.sample):
            return True
        ours, theirs = (
            numpy.frombuffer(base64.b64decode(each.sample), "<f2").reshape(-1, SAMPLED).astype(float)
            for each in (self, other)
        )
        quantized = self.quantized or other.quantized
        if ours.shape != theirs.shape:
            # AWQ and GPTQ pack a matrix under another name, so it has no values to compare.
            return quantized
        errors = numpy.linalg.norm(ours - theirs, axis=1) / (numpy.linalg.norm(ours, axis=1) + 1e-4)
        if quantized:
            return bool(errors.mean() < _QUANTIZING_ERROR)
        return bool(errors.max() < _CAST_ERROR)

    def _other_setting(self, other: "ModelIdentity", names: tuple[str, ...]) -> str:
        # Only those that both have: releases of transformers add and drop some.
        for name in (name for name in names if name in self.settings and name in other.settings):
            if self.settings[name] != other.settings[name]:
                return f"{name} was {self.settings[name]}, and is {other.settings[name]}"
        return ""

    def __str__(self) -> str:
        # A quantized model's fingerprint is not what it is compared by.
        return (
            f"{self.name} (quantized)" if self.quantized else f"{self.name} (fingerprint {self.fingerprint})"
        )


def contents_digest(value: object) -> str:
    """Of all the data that `value` holds, such as the arguments and weights of a user's policy."""
    return hashlib.sha256(repr(_contents(value, ())).encode()).hexdigest()[:12]


def _contents(value: Any, inside: tuple[int, ...]) -> object:
    if id(value) in inside:
        return "a cycle"
    of = partial(_contents, inside=(*inside, id(value)))
    match value:
        case Tensor():
            return value.shape, of(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
        case nn.Module():
            return repr(value), of(value.state_dict())
        case numpy.ndarray():
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        case Mapping():
            return sorted(repr((of(key), of(item))) for key, item in value.items())
        case set() | frozenset():
            return sorted(repr(of(item)) for item in value)
        case list() | tuple():
            return list(map(of, value))
        case type() | ModuleType():
            return value.__name__
        case partial():
            return of((value.func, value.args, value.keywords))
        case MethodType():
            return of((value.__func__, value.__self__))
        case FunctionType():
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return of((value.__code__, value.__defaults__, captured))
        case CodeType():
            return of((value.co_code, value.co_consts, value.co_names))
    # One that describes itself, such as a logger, may also hold the whole program.
    if hasattr(value, "__dict__") and (is_dataclass(value) or type(value).__repr__ is object.__repr__):
        return type(value).__name__, of(vars(value))
    # An address says nothing about what an object holds.
    return repr(value).partition(" at 0x")[0]
