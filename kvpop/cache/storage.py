"""Sequences in one safetensors file, tied to the model and the policy that filled them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from kvpop.cache.sequences import BoundPlan, Sequences
from kvpop.cache.stored_slots import restored_sequences, stored_tensors
from kvpop.errors import KvpopError, headline
from kvpop.files import atomic_path, check_format
from kvpop.kernels import Smoothing
from kvpop.migrations import caches as migrations
from kvpop.policy import EVEN, Budget, ModelIdentity
from kvpop.tensor_files import read_tensors, write_tensors

FORMAT = "kvpop-cache"
FORMAT_VERSION = 4
_BUDGET = TypeAdapter(Budget)
_AGAIN = "Read the text into a new cache, and save that."


def save_sequences(sequences: Sequences | None, path: Path, plan: BoundPlan, model: ModelIdentity) -> None:
    """Write `sequences`, or an empty cache, which `plan` filled on this `model`."""
    tensors = stored_tensors(sequences)
    for layer, attention in enumerate(plan.attention):
        if attention.smoothing:
            tensors[f"layers.{layer}.smoothing"] = attention.smoothing.table
    header = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "room": str(sequences.room if sequences else 0),
        "identity": model.model_dump_json(),
        "settings": _BUDGET.dump_json(plan.budget).decode(),
        "allocation": str(plan.budget.allocation or EVEN),
        "seed": str(plan.seed),
    }
    with atomic_path(path) as draft:
        write_tensors(draft, tensors, header | plan.origin)


class SavedCache:
    """A file that `save_sequences` wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._tensors, header = read_tensors(path, _AGAIN)
        check_format(path, header, FORMAT, FORMAT_VERSION)
        with self._naming_damage():
            self._header = migrations.upgraded_header(header)
            self._budget = _BUDGET.validate_json(self._header["settings"])
            self._allocation = self._header["allocation"]
            self._seed = int(self._header["seed"]) if "seed" in self._header else None
            self.is_empty = not len(self._tensors["rows.lengths"])

    def settings(self) -> dict[str, Any]:
        """Return what it was saved with, as `kvpop.attach` names it. What it does not record is None."""
        settings = self._budget.arguments() | {"seed": self._seed}
        if str(settings["allocation"]) != self._allocation:
            settings["allocation"] = None
        return settings

    def smoothing(self, devices: Sequence[torch.device]) -> list[Smoothing | None]:
        """Return each layer's. Its quantized keys mean nothing under any other."""
        tables = (self._tensors.get(f"layers.{layer}.smoothing") for layer in range(len(devices)))
        return [
            None if table is None else Smoothing(table.to(device))
            for table, device in zip(tables, devices, strict=True)
        ]

    def has_policy_of(self, plan: BoundPlan) -> bool:
        saved = self._saved_origin(plan)
        wanted = _wanted_origin(plan)
        return all(saved.get(name) == wanted[name] for name in ("policy", "allocation"))

    def sequences(self, plan: BoundPlan, model: ModelIdentity) -> Sequences | None:
        """Restore them, or refuse a `plan` or a `model` that is not the one that filled them."""
        with self._naming_damage():
            self._check_origin(plan, model)
            if self.is_empty:
                return None
            room = int(self._header["room"])
            rules = plan.budget.rules(plan.shape, room)
            tensors = migrations.upgraded_tensors(
                self._tensors,
                version=int(self._header["format_version"]),
                ropes=[attention.rope for attention in plan.attention],
                head_sizes=[
                    rule.sizes(heads.kv_heads) if plan.policy.eviction.bounded else []
                    for rule, heads in zip(rules, plan.shape.heads, strict=True)
                ],
            )
            return restored_sequences(plan, tensors, room)

    def _saved_origin(self, plan: BoundPlan) -> dict[str, str]:
        header = migrations.with_todays_names(self._header, plan.origin, plan.description)
        settings = {name: str(value) for name, value in self._budget.arguments().items()}
        return header | settings | {"allocation": self._allocation}

    def _check_origin(self, plan: BoundPlan, model: ModelIdentity) -> None:
        saved = self._saved_origin(plan)
        for name, value in _wanted_origin(plan).items():
            # The model's name may differ, as a folder's does from a Hub id.
            if name != "model" and saved.get(name) != value:
                raise KvpopError(
                    f"{self.path} was saved from {saved.get('model')} with {name} {saved.get(name)}, and this cache "
                    f"is for {model.name} with {name} {value}. Attach with the settings it was saved with, or leave "
                    "them out."
                )
        recorded = saved.get("identity")
        if recorded and (reason := ModelIdentity.model_validate_json(recorded).exact_mismatch(model)):
            raise KvpopError(
                f"{self.path} was saved from another model than this one: {reason}. Load the model as it was then."
            )

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except KvpopError:
            raise
        except (LookupError, ValueError, RuntimeError) as error:
            raise KvpopError(f"{self.path} is damaged ({headline(error)}). {_AGAIN}") from error


def _wanted_origin(plan: BoundPlan) -> dict[str, str]:
    return plan.origin | {name: str(value) for name, value in plan.budget.arguments().items()}
