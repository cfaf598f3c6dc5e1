"""Saved caches of versions 1 to 3, and of policies whose names have since come to mean others."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import Rope
from kvpop.migrations.identities import released_policy

RETIRED = "retired"
"""The folder, among the bundled scorers, of those that `pretrained` once stood for."""
_UNKNOWN_CHECKSUM = -1
_EMPTY = -1
_SLOT_FIELDS = ("keys", "values", "priorities", "positions")


class EarlierMeaning(NamedTuple):
    """What the names of policies and allocations may have meant in an earlier release."""

    pretrained: str
    first_release: bool

    def name_today(self, name: str) -> str:
        parts = [self.pretrained if part.lower() == "pretrained" else part for part in name.split("@")]
        baseline, _, options = parts[0].partition(":")
        if self.first_release and baseline.lower() == "h2o":
            # It had no recent half.
            others = [option for option in options.split(",") if option and not option.startswith("recent=")]
            parts[0] = "h2o:" + ",".join([*others, "recent=0"])
        return "@".join(parts)


def earlier_meanings(retired_exports: Sequence[Path]) -> list[EarlierMeaning]:
    """List them all, for a model that has had these scorers."""
    exports = [*map(str, retired_exports), "pretrained"]
    return [EarlierMeaning(export, first_release) for export in exports for first_release in (False, True)]


def upgraded_header(header: Mapping[str, str]) -> dict[str, str]:
    """Add the `settings` and `seed` of version 4. An uneven allocation stays unknown: a file has only its digest."""
    if int(header["format_version"]) >= 4:
        return dict(header)
    upgraded = {"bits": "16", **header}
    settings = {
        name: json.loads(upgraded[name].lower()) for name in ("sinks", "window", "protect_prompt", "bits")
    }
    upgraded["settings"] = json.dumps({"slots": int(header["budget"]), **settings})
    if seed := re.search(r"seed=(-?\d+)", header["policy"]):
        upgraded["seed"] = seed[1]
    return upgraded


def with_todays_names(
    header: Mapping[str, str], origin: Mapping[str, str], policy: Mapping[str, Any]
) -> dict[str, str]:
    """Restate an old header in the terms of a plan's `origin`, where both mean the same.

    `policy` is the description of the plan's. What a file does not record is not held against it.
    """
    if int(header["format_version"]) >= 4:
        return dict(header)
    unrecorded = ("policy arguments", "policy code", "policy variables")
    renamed = {name: origin[name] for name in unrecorded if name in origin} | dict(header)
    if header["policy"] == released_policy(policy):
        renamed["policy"] = origin["policy"]
    return renamed


def upgraded_tensors(
    tensors: Mapping[str, Tensor],
    version: int,
    ropes: Sequence[Rope | None],
    head_sizes: Sequence[Sequence[int]],
) -> dict[str, Tensor]:
    """Return them as version 4 has them. Each layer has an entry in `ropes` and in `head_sizes`."""
    upgraded = dict(tensors)
    if version < 2:
        _add_openings(upgraded)
        _join_heads(upgraded, head_sizes)
    if version < 3:
        for layer, rope in enumerate(ropes):
            _wrap_positions(upgraded, layer, rope)
    return upgraded


def _add_openings(tensors: dict[str, Tensor]) -> None:
    """Version 1 had no opening, counted padding in its checksums, and kept a baseline's queries oldest first."""
    lengths = tensors["rows.lengths"]
    checksums = tensors["rows.checksums"].where(lengths == tensors["rows.columns"], _UNKNOWN_CHECKSUM)
    tensors["rows.checksums"] = checksums
    tensors["rows.opening_lengths"] = lengths
    tensors["rows.opening_checksums"] = checksums
    if (queries := tensors.get("memory.queries")) is not None:
        rings = [queries[:, row].roll(length, -2) for row, length in enumerate(lengths.tolist())]
        tensors["memory.queries"] = torch.stack(rings, 1)


def _join_heads(tensors: dict[str, Tensor], head_sizes: Sequence[Sequence[int]]) -> None:
    """Version 1 could also lay heads side by side, padded to the largest. An empty list of sizes means unpadded."""
    for layer, sizes in enumerate(head_sizes):
        for name in (f"layers.{layer}.{field}" for field in _SLOT_FIELDS):
            heads = tensors[name].unbind(1)
            if len(heads) > 1 and sizes:
                fill = _EMPTY if name.endswith("positions") else 0
                heads = tuple(_resized(head, size, fill) for head, size in zip(heads, sizes, strict=True))
            tensors[name] = torch.cat(heads, 1)[:, None]


def _resized(head: Tensor, size: int, fill: int) -> Tensor:
    """Cut or pad `[batch, slots, ...]` to `size` slots."""
    resized = head.new_full((len(head), size, *head.shape[2:]), fill)
    resized[:, : head.shape[1]] = head[:, :size]
    return resized


def _wrap_positions(tensors: dict[str, Tensor], layer: int, rope: Rope | None) -> None:
    """Before version 3, keys and a baseline's queries were rotated by their whole positions."""
    lengths = tensors["rows.lengths"]
    if rope is None or lengths.max() <= rope.period:
        return

    def wrapped(vectors: Tensor, positions: Tensor) -> Tensor:
        return rope.rotated(vectors, positions % rope.period - positions).to(vectors.dtype)

    keys = f"layers.{layer}.keys"
    tensors[keys] = wrapped(tensors[keys], tensors[f"layers.{layer}.positions"])
    if (queries := tensors.get("memory.queries")) is not None:
        last = lengths[:, None, None] - 1
        ring = queries.shape[3]
        queries = queries.clone()
        queries[layer] = wrapped(queries[layer], last - (last - torch.arange(ring)) % ring)
        tensors["memory.queries"] = queries
