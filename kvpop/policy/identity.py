"""What "the same model" means, for everything that kvpop stores.

What was *computed* by a model (a cache, a result, a trace) holds only for that very model. What was *learned* about
one (scorers, a calibration) also holds for a copy in another dtype, or quantized. A part that a file of an earlier
release does not record is not compared.
"""

import base64
from typing import Any

import numpy
from pydantic import BaseModel

from kvpop.digests import digest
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
    buffers: str = ""
    """The same of what it stores beside its weights, such as the scales of quantized ones."""

    def incompatibility(self, other: "ModelIdentity") -> str:
        """Say why what was learned about this model does not hold for `other`. Empty if it does."""
        if reason := self.other_weights(other):
            return reason
        if self.sample and self.adapters != other.adapters:
            return "another adapter is on"
        return self._other_setting(other, _ATTENTION_SETTINGS)

    def other_weights(self, other: "ModelIdentity") -> str:
        """Say how the weights of `other` differ from these, in more than their dtype. Empty if they do not."""
        if self.quantized or other.quantized:
            if not (self.embeddings and other.embeddings):
                return "a quantized model is known by its embeddings, and those of one of the two are not on record"
            if self.embeddings != other.embeddings:
                return "the weights differ in the embeddings, which quantizing leaves as they are"
        elif self.fingerprint != other.fingerprint:
            return "the weights differ"
        return "" if self._has_values_of(other) else "the weights differ in their values"

    def exact_mismatch(self, other: "ModelIdentity") -> str:
        """Why `other` would not compute what this model did. Empty if it would."""
        reason = self.incompatibility(other) or self._other_setting(other, tuple(self.settings))
        same_buffers = not self.buffers or self.buffers == other.buffers
        return reason or (
            "" if self.checksum == other.checksum and same_buffers else "the weights or their dtype differ"
        )

    @property
    def digest(self) -> str:
        """Is equal for two models only if they have no `exact_mismatch`."""
        description = {
            "checksum": self.checksum,
            "adapters": self.adapters,
            "settings": self.settings,
            "buffers": self.buffers or None,
        }
        return digest("model", 1, description)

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
