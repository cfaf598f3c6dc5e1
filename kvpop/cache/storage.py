"""Sequences in one safetensors file, tied to the model and the policy that filled them.

The file has each head's slots in no order, but the plain before the packed, so that it outlives a change of layout.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from kvpop.cache.growing import GrowingEngine
from kvpop.cache.history import UNKNOWN, Rows
from kvpop.cache.sequences import Plan, Sequences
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


def save_sequences(held: Sequences | None, path: Path, plan: Plan) -> None:
    """An empty cache is tied to `plan`."""
    tensors = {"rows.lengths": torch.zeros(0)}
    if held is not None:
        layers = range(held.plan.shape.layers)
        tensors = {f"rows.{name}": tensor for name, tensor in held.rows._asdict().items()}
        for at, name in product(layers, held.engines[0].pool.layout.slot_fields):
            tensors[f"layers.{at}.{name}"] = torch.cat(held.heads(name, at), 1)[:, None]
        for name in held.engines[0].pool.layout.state:
            tensors[f"memory.{name}"] = torch.stack([held.state(name, at).cpu() for at in layers])
        tensors |= {f"linear.{name}": state for name, state in held.linear.items()}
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
        """Return each layer's. Its packed keys mean nothing under any other."""
        tables = (self._tensors.get(f"layers.{layer}.smoothing") for layer in range(len(devices)))
        return [
            None if table is None else Smoothing(table.to(device))
            for table, device in zip(tables, devices, strict=True)
        ]

    def has_policy_of(self, plan: Plan) -> bool:
        return all(self._header.get(name) == plan.origin[name] for name in ("policy", "allocation"))

    def sequences(self, plan: Plan) -> Sequences | None:
        """Restore them, or refuse a `plan` that is not the one that filled them."""
        with self._naming_damage():
            _check_origin(self.path, self._header, plan)
            if self.is_empty:
                return None
            version = int(self._header["format_version"])
            tensors = _from_version_1(self._tensors) if version == 1 else self._tensors
            held = _restore(plan, tensors, int(self._header["room"]))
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


def _check_origin(path: Path, saved: dict[str, str], plan: Plan) -> None:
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
        reason := ModelIdentity.model_validate_json(saved["identity"]).differs(plan.model)
    ):
        raise KvpopError(
            f"{path} was saved from another model than this one: {reason}. Load the model as it was then."
        )


def _wrap_stored_vectors(held: Sequences) -> None:
    """Before version 3, keys and a baseline's queries were turned by their whole positions."""
    for layer, attention in enumerate(held.plan.attention):
        if (rope := attention.rope) is None or held.rows.lengths.max() <= rope.period:
            continue
        pairs = list(zip(held.heads("keys", layer), held.heads("positions", layer), strict=True))
        if "queries" in held.engine(layer).pool.layout.state:
            queries = held.state("queries", layer)
            last = held.rows.lengths.to(queries.device)[:, None, None] - 1
            size = queries.shape[2]
            pairs.append((queries, last - (last - torch.arange(size, device=queries.device)) % size))
        for vectors, positions in pairs:
            vectors.copy_(rope.turned(vectors, positions % rope.period - positions))


def _from_version_1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """It had no opening, counted padding in its checksums, and kept a baseline's queries oldest first."""
    lengths = tensors["rows.lengths"]
    checksums = tensors["rows.checksums"].where(lengths == tensors["rows.columns"], UNKNOWN)
    if (queries := tensors.get("memory.queries")) is not None:
        rings = [queries[:, row].roll(length, -2) for row, length in enumerate(lengths.tolist())]
        tensors["memory.queries"] = torch.stack(rings, 1)
    opening = {"rows.opening_lengths": lengths, "rows.opening_checksums": checksums}
    return tensors | opening | {"rows.checksums": checksums}


def _restore(plan: Plan, tensors: dict[str, Tensor], room: int) -> Sequences:
    rows = Rows(*(tensors[f"rows.{name}"] for name in Rows._fields))
    held = Sequences(plan, rows, room, tensors["layers.0.keys"].dtype)
    for name, state in held.linear.items():
        state.copy_(tensors[f"linear.{name}"])
    for layer, rule in enumerate(held.rules):
        engine = held.engine(layer)
        device = plan.devices[layer]
        layout = engine.pool.layout
        index = layer - engine.first_layer
        saved = {name: tensors[f"layers.{layer}.{name}"].to(device) for name in layout.slot_fields}
        if isinstance(engine, GrowingEngine) and rule.ranks:
            engine.resize(saved["positions"][0].numel() // plan.shape.kv_heads)
            layout = engine.pool.layout
        for name in layout.state:
            held.state(name, layer).copy_(tensors[f"memory.{name}"][layer])
        window = layout.windows[index]
        lengths = rows.lengths[:, None].to(device)
        for head, size in enumerate(layout.sizes[index]):
            # Heads lie one after another; in version 1 also side by side, padded to the largest.
            fields = {
                name: x[:, 0].split(layout.counts[name][index], 1)[head]
                if x.shape[1] == 1
                else x[:, head, :size]
                for name, x in saved.items()
            }
            positions = fields["positions"]
            filled = (positions >= 0) & (positions < lengths)
            older = filled & (positions < lengths - window)
            slots = torch.where(older, window + older.cumsum(1) - 1, positions % window)
            for name, field in fields.items():
                first = size - field.shape[1] if layout.slot_fields[name].slots == "packed" else 0
                own, places = (each.narrow(1, first, field.shape[1]) for each in (filled, slots - first))
                held.heads(name, layer)[head][own.nonzero()[:, 0], places[own]] = field[own]
    return held
