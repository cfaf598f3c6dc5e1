"""Sequences in one safetensors file, tied to the model and the policy that filled them.

The file has each layer's slots in no order, so that it outlives any change to a page's layout.
"""

from itertools import product
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvpop.cache.growing import GrowingEngine
from kvpop.cache.history import UNKNOWN, Rows
from kvpop.cache.layout import SLOT_FIELDS
from kvpop.cache.sequences import Plan, Sequences
from kvpop.errors import KvpopError
from kvpop.files import atomic_path, check_format

FORMAT, FORMAT_VERSION = "kvpop-cache", 2


def save_sequences(held: Sequences | None, path: Path, origin: dict[str, str]) -> None:
    """`origin` says what filled the cache; `load_sequences` holds the file to it."""
    tensors = {"rows.lengths": torch.zeros(0)}
    if held is not None:
        layers = range(held.plan.shape.layers)
        tensors = {f"rows.{name}": tensor for name, tensor in held.rows._asdict().items()}
        for at, name in product(layers, SLOT_FIELDS):
            tensors[f"layers.{at}.{name}"] = torch.cat(held.heads(name, at), 1)[:, None]
        for name in held.engines[0].pool.layout.state:
            tensors[f"memory.{name}"] = torch.stack([held.state(name, at).cpu() for at in layers])
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "room": str(held.room if held else 0)}
    with atomic_path(path) as draft:
        save_file(tensors, draft, header | origin)


def load_sequences(plan: Plan, path: Path, origin: dict[str, str]) -> Sequences | None:
    try:
        with safe_open(path, "pt") as file:
            saved = file.metadata() or {}
            check_format(path, saved, FORMAT, FORMAT_VERSION)
            # The model's name may differ, as a folder's does from a Hub id; its fingerprint may not.
            for name in (name for name in origin if name != "model" and saved.get(name) != origin[name]):
                raise KvpopError(
                    f"{path} was saved from {saved.get('model')} with {name} {saved.get(name)}, and this cache is "
                    f"for {origin['model']} with {name} {origin[name]}. Attach with the settings it was saved with."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not len(tensors["rows.lengths"]):
            return None
        tensors = _from_version_1(tensors) if saved["format_version"] == "1" else tensors
        return _restore(plan, tensors, int(saved["room"]))
    except KvpopError:
        raise
    except (OSError, SafetensorError, LookupError, ValueError, RuntimeError) as error:
        raise KvpopError(f"{path} is missing, truncated or not a saved cache ({error}).") from error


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
    for layer, rule in enumerate(held.rules):
        engine, device = held.engine(layer), plan.devices[layer]
        saved = [tensors[f"layers.{layer}.{name}"].to(device) for name in SLOT_FIELDS]
        if isinstance(engine, GrowingEngine) and rule.ranks:
            engine.resize(saved[3][0].numel() // plan.shape.kv_heads)
        for name in engine.pool.layout.state:
            held.state(name, layer).copy_(tensors[f"memory.{name}"][layer])
        paged, lengths = engine.layers[layer - engine.first_layer], rows.lengths[:, None].to(device)
        for head, size in enumerate(paged.sizes):
            # Heads lie one after another; in version 1 also side by side, padded to the largest.
            fields = [
                x[:, 0].split(paged.sizes, 1)[head] if x.shape[1] == 1 else x[:, head, :size] for x in saved
            ]
            positions, filled = fields[3], (fields[3] >= 0) & (fields[3] < lengths)
            older = filled & (positions < lengths - paged.window)
            slots = torch.where(older, paged.window + older.cumsum(1) - 1, positions % paged.window)
            for name, field in zip(SLOT_FIELDS, fields, strict=True):
                held.heads(name, layer)[head][filled.nonzero()[:, 0], slots[filled]] = field[filled]
    return held
