"""Calibrations, results, traces and partial replies of earlier releases."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvpop.migrations.identities import (
    released_digest,
    released_digest_of_run,
    released_model,
    released_policy,
)
from kvpop.policy import ModelIdentity, ModelShape

# Both releases had this number, and put it into their keys.
_RELEASED_VERSION = "0.1.0"


def upgraded_calibration(header: Mapping[str, str], shape: ModelShape) -> dict[str, str]:
    """The first release recorded only a model's name and fingerprint. `shape` is that of the model in hand."""
    if "identity" in header:
        return dict(header)
    identity = ModelIdentity(name=header["model"], fingerprint=header["fingerprint"], shape=shape)
    return {**header, "identity": identity.model_dump_json()}


def trace_is_of(
    settings: Mapping[str, Any], name: str, model: ModelIdentity, generation: Mapping[str, Any]
) -> bool:
    """Say whether an earlier release wrote a trace of these `settings` with this model."""
    if "identity" not in settings:
        # The first release recorded only the name.
        return bool(settings.get("model") == name)
    return bool(settings["identity"] == f"{released_model(model)}-{released_digest(generation)}")


def released_replies_run(
    run: Mapping[str, Any], origin: Mapping[str, str], settings: Mapping[str, Any], model: ModelIdentity
) -> str:
    """Return the earlier name of a run of `kvpop generate --batch`, from today's description of it."""
    names = {
        "model": released_model(model),
        "policy": released_policy(run["policy"]),
        "generation": released_digest(run["generation"]),
    }
    released = ("budget", "sinks", "window", "protect_prompt", "allocation", "bits")
    stated = {name: str(settings[name]) for name in released}
    return released_digest_of_run(
        {**origin, **stated, **names}, run["sampling"], run["seed"], json.dumps(run["prompts"])
    )


class ResultKeys(NamedTuple):
    """What a row of results was stored under."""

    first_release: str
    second_release: str

    def certain(self, stored: Mapping[str, Any]) -> Any:
        """Return the stored row whose key covers the whole model, or None."""
        return stored.get(self.second_release)

    def doubtful(self, stored: Mapping[str, Any], model_name: str) -> Any:
        """Return the stored row that may be of this model, or None.

        The first release knew only a model's name and some of its weights, so its rows must be checked.
        """
        row = stored.get(self.first_release)
        return row if row is not None and row.model == model_name else None


class ReleasedResults:
    """Works out the `ResultKeys` of the rows of one model. `numerics` are the settings that all its rows record."""

    def __init__(
        self, numerics: Mapping[str, Any], model: ModelIdentity, generation: Mapping[str, Any]
    ) -> None:
        self._numerics = numerics
        self._model = {"identity": released_model(model), "generation": released_digest(generation)}

    def case(
        self, task: str, settings: Mapping[str, Any], case: Mapping[str, Any], period: int | None
    ) -> str:
        """Return the part that all rows of a case share. `period` is RoPE's."""
        shared = _digest(_RELEASED_VERSION, self._numerics, task, settings, case)
        if period and len(case["tokens"]) + settings.get("max_new_tokens", 0) > period:
            # The first release did not wrap positions, so its rows of such a case must not be found.
            return _digest(shared, period)
        return shared

    def keys(self, case: str, policy: str, row: Mapping[str, Any]) -> ResultKeys:
        """`policy` is its earlier name, and `row` today's description of the row."""
        budget = row["budget"] and _released_budget(row["budget"])
        first = _digest(case, policy, row["compared_at"], budget, row["sample"], row["seed"])
        return ResultKeys(first, _digest(first, self._model))


def _released_budget(budget: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that the first release lacked counted only if they were used."""
    record = {name: value for name, value in budget.items() if value is not None or name == "allocation"}
    if record["bits"] == 16:
        del record["bits"]
    if record["allocation"] and not record["allocation"]["by_budget"]:
        record["allocation"] = {"shares": record["allocation"]["shares"]}
    return record


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
