"""Sequences in one safetensors file, tied to the model and the policy that filled them.

The file has each head's slots in no order, but the plain before the quantized, so that it outlives a change of layout.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from kvpop.cache.history import UNKNOWN
from kvpop.cache.sequences import BoundPlan, Sequences
from kvpop.cache.stored_slots import restored_sequences, stored_tensors
from kvpop.errors import KvpopError, headline
from kvpop.files import atomic_path, check_format
from kvpop.kernels import Smoothing
from kvpop.policy import EVEN, Budget, ModelIdentity
from kvpop.tensor_files import read_tensors, write_tensors

FORMAT = "kvpop-cache"
FORMAT_VERSION = 4
# What files did not state while it could not be otherwise.
_UNSTATED = {"bits": "16"}
_RECORDED_LATER = ("policy arguments", "policy code")
_BUDGET = TypeAdapter(Budget)
_AGAIN = "Read the text into a new cache, and save that."


def save_sequences(held: Sequences | None, path: Path, plan: BoundPlan) -> None:
    """An empty cache is tied to `plan`."""
    tensors = stored_tensors(held)
    plan = held.plan if held else plan
    for layer, attention in enumerate(plan.attention):
        if attention.smoothing:
            tensors[f"layers.{layer}.smoothing"] = attention.smoothing.table
    header = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "room": str(held.room if held else 0),
        "identity": plan.model.model_dump_json(),
        "settings": _BUDGET.dump_json(plan.budget).decode(),
        "seed": str(plan.seed),
    }
    with atomic_path(path) as draft:
        write_tensors(draft, tensors, header | plan.origin)


class SavedCache:
    """A file that `save_sequences` wrote, in this release or an earlier one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._tensors, header = read_tensors(path, _AGAIN)
        check_format(path, header, FORMAT, FORMAT_VERSION)
        self._header = _UNSTATED | header

    @property
    def is_empty(self) -> bool:
        with self._naming_damage():
            return not len(self._tensors["rows.lengths"])

    def settings(self) -> dict[str, Any]:
        """Return what it was saved with, as `kvpop.attach` names it."""
        header = self._header
        with self._naming_damage():
            if "settings" in header:
                return _BUDGET.validate_json(header["settings"]).arguments() | {"seed": int(header["seed"])}
            # Before version 4 a file has only a digest of its allocation, and a seed only in its policy's name.
            names = ("budget", "sinks", "window", "protect_prompt", "bits")
            found = {name: json.loads(header[name].lower()) for name in names}
            if header["allocation"] == EVEN:
                found["allocation"] = EVEN
            if seed := re.search(r"seed=(-?\d+)", header["policy"]):
                found["seed"] = int(seed[1])
            return found

    def smoothing(self, devices: Sequence[torch.device]) -> list[Smoothing | None]:
        """Return each layer's. Its quantized keys mean nothing under any other."""
        tables = (self._tensors.get(f"layers.{layer}.smoothing") for layer in range(len(devices)))
        return [
            None if table is None else Smoothing(table.to(device))
            for table, device in zip(tables, devices, strict=True)
        ]

    def has_policy_of(self, plan: BoundPlan) -> bool:
        return all(self._header.get(name) == plan.origin[name] for name in ("policy", "allocation"))

    def sequences(self, plan: BoundPlan) -> Sequences | None:
        """Restore them, or refuse a `plan` that is not the one that filled them."""
        with self._naming_damage():
            _check_origin(self.path, self._header, plan)
            if self.is_empty:
                return None
            version = int(self._header["format_version"])
            tensors = _from_version_1(self._tensors) if version == 1 else self._tensors
            held = restored_sequences(plan, tensors, int(self._header["room"]))
            if version < 3:
                _wrap_stored_vectors(held)
            return held

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except KvpopError:
            raise
        except (LookupError, ValueError, RuntimeError) as error:
            raise KvpopError(f"{self.path} is damaged ({headline(error)}). {_AGAIN}") from error


def _check_origin(path: Path, saved: dict[str, str], plan: BoundPlan) -> None:
    origin = plan.origin
    # The model's name may differ, as a folder's does from a Hub id.
    compared = (name for name in origin if name != "model" and (name in saved or name not in _RECORDED_LATER))
    for name in (name for name in compared if saved.get(name) != origin[name]):
        raise KvpopError(
            f"{path} was saved from {saved.get('model')} with {name} {saved.get(name)}, and this cache is "
            f"for {origin['model']} with {name} {origin[name]}. Attach with the settings it was saved with, "
            "or leave them out."
        )
    if "identity" in saved and (
        reason := ModelIdentity.model_validate_json(saved["identity"]).exact_mismatch(plan.model)
    ):
        raise KvpopError(
            f"{path} was saved from another model than this one: {reason}. Load the model as it was then."
        )


def _wrap_stored_vectors(held: Sequences) -> None:
    """Before version 3, keys and a baseline's queries were rotated by their whole positions."""
    for layer, attention in enumerate(held.plan.attention):
        if (rope := attention.rope) is None or held.rows.lengths.max() <= rope.period:
            continue
        pairs = list(zip(held.heads("keys", layer), held.heads("positions", layer), strict=True))
        if "queries" in held.engine(layer).pool.spec.state:
            queries = held.state("queries", layer)
            last = held.rows.lengths.to(queries.device)[:, None, None] - 1
            size = queries.shape[2]
            pairs.append((queries, last - (last - torch.arange(size, device=queries.device)) % size))
        for vectors, positions in pairs:
            vectors.copy_(rope.rotated(vectors, positions % rope.period - positions))


def _from_version_1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """It had no opening, counted padding in its checksums, and kept a baseline's queries oldest first."""
    lengths = tensors["rows.lengths"]
    checksums = tensors["rows.checksums"].where(lengths == tensors["rows.columns"], UNKNOWN)
    if (queries := tensors.get("memory.queries")) is not None:
        rings = [queries[:, row].roll(length, -2) for row, length in enumerate(lengths.tolist())]
        tensors["memory.queries"] = torch.stack(rings, 1)
    opening = {"rows.opening_lengths": lengths, "rows.opening_checksums": checksums}
    return tensors | opening | {"rows.checksums": checksums}
