"""How the first two releases named policies, models and settings. Their stored files hold these names."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

from kvpop.policy import ModelIdentity

_SCORER_FIELDS = (
    "kind",
    "width",
    "memory_width",
    "delay",
    "decay",
    "decay_step",
    "decay_unit",
    "hidden_state",
)


def released_policy(description: Mapping[str, Any]) -> str:
    """Return the earlier name of the policy that has this `LoadedPolicy.description`."""
    name = _released_evictor(description["evictor"])
    if tuning := description["tuning"]:
        checksum = hashlib.sha256(repr(tuning["lora_scale"]).encode())
        for sample in tuning["samples"].values():
            checksum.update(sample.numpy().tobytes())
        return f"{name}, {tuning['kind']} weights {checksum.hexdigest()[:12]}"
    return f"{name} {description['file'] or ''}".rstrip()


def _released_evictor(description: Mapping[str, Any]) -> str:
    name = description["name"]
    if "weights" in description:
        config = description["config"]
        fields = ", ".join(f"{field}={config[field]!r}" for field in _SCORER_FIELDS)
        checksum = hashlib.sha256(f"ScorerConfig({fields}){config['decay_budget'] or ''}".encode())
        checksum.update(description["code"].encode())
        for weight in description["weights"].values():
            checksum.update(weight.cpu().numpy().tobytes())
        return f"{name} {checksum.hexdigest()[:12]}"
    if "magnitude" in description:
        return f"{name}(interval={description['interval']}, mean magnitude {description['magnitude'].mean():.8g})"
    options = {key: value for key, value in description.items() if key not in ("name", "candidates")}
    listed = ", ".join(f"{key}={value}" for key, value in options.items() if value is not None)
    candidates = " among candidates" if description.get("candidates") else ""
    return f"{name}({listed}){candidates}" if listed else name


def released_model(model: ModelIdentity) -> str:
    settings = dict(model.settings)
    # Those releases kept Mamba's infinite limit, which is now None.
    if limits := settings.get("time_step_limit"):
        settings["time_step_limit"] = [math.inf if limit is None else limit for limit in limits]
    parts = [model.checksum, model.adapters, settings]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def released_digest(value: object) -> str:
    """Return the earlier digest of plain data, such as a model's generation settings."""
    return _digest_of(_spelled_out(value))


def released_digest_of_run(
    origin: Mapping[str, str], sampling: Mapping[str, Any], seed: int, prompts: str
) -> str:
    """As `released_digest` of these four in a list, in which `sampling` was an object."""
    return _digest_of(
        [_spelled_out(origin), ("Sampling", _spelled_out(sampling)), repr(seed), _spelled_out(prompts)]
    )


def _digest_of(spelled_out: object) -> str:
    return hashlib.sha256(repr(spelled_out).encode()).hexdigest()[:12]


def _spelled_out(value: object) -> object:
    if isinstance(value, Mapping):
        return sorted(repr((_spelled_out(key), _spelled_out(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return repr(value).partition(" at 0x")[0]
