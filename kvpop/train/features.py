"""Scorer inputs and targets kept on disk, so that later epochs and other scorers skip the backbone."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from rich.filesize import decimal
from torch import Tensor

from kvpop.digests import digest
from kvpop.errors import KvpopError
from kvpop.files import atomic_path
from kvpop.policy import ModelIdentity, parse_bytes
from kvpop.scorers import Scorer
from kvpop.scorers.target import age_bands
from kvpop.tensor_files import read_tensors, write_tensors
from kvpop.train.passes import Features
from kvpop.train.recipe import Recipe

_FORMAT_VERSION = 4
_INPUTS = torch.bfloat16
# More than a layer's entries in a file's header take.
_HEADER_BYTES = 1024


class FeatureStore:
    """Keeps one file a document, named by all that its content depends on. It has only what `scorer` reads."""

    def __init__(self, folder: Path, identity: ModelIdentity, recipe: Recipe, scorer: Scorer) -> None:
        self.folder = folder
        self.shape = identity.shape
        vector_width = self.shape.head_dim if scorer.reads_vectors else 0
        hidden_width = self.shape.hidden_size if scorer.reads_hidden else 0
        # Of the keys, the values and the hidden state.
        self._widths = (vector_width, vector_width, hidden_width)
        self._description = {
            "model": identity.digest,
            "window": recipe.window,
            "target_epsilon": float(recipe.target_epsilon),
            "target_order": float(recipe.target_order),
            "vector_width": vector_width,
            "hidden_width": hidden_width,
        }
        self._rules = recipe.even_budget().rules(self.shape)
        self._limit = recipe.keep_features_limit
        self._planned: set[Path] = set()

    def plan(self, documents: Iterable[Tensor]) -> str:
        """Choose the `documents` that fit under the limit, say what they take, and refuse if the disk is too full."""
        sizes = {self._path(tokens): self._bytes(len(tokens)) for tokens in documents}
        self.folder.mkdir(parents=True, exist_ok=True)
        taken = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
        available = parse_bytes(self._limit, "model.keep_features_limit") - taken
        self._planned = {path for path in sizes if path.exists()}
        needed = 0
        for path, size in sizes.items():
            if path not in self._planned and needed + size <= available:
                self._planned.add(path)
                needed += size
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise KvpopError(
                f"Keeping features needs {decimal(needed)} in {self.folder}, which has {decimal(free)} free. "
                "Lower model.keep_features_limit, or choose another model.keep_features."
            )
        kept = decimal(sum(sizes[path] for path in self._planned))
        notice = f"Features of {len(self._planned)} documents take {kept} in {self.folder}; "
        notice += f"{decimal(needed)} are still to be written."
        if left_out := len(sizes) - len(self._planned):
            notice += (
                f" {left_out} more would take the folder past model.keep_features_limit ({self._limit}), "
                "and are computed at each use. Raise it, or delete what other runs have left there."
            )
        return notice

    def get(self, tokens: Tensor, compute: Callable[[Tensor], Iterable[Features]]) -> list[Features]:
        """Return each layer's features. They are rounded alike whether kept or not, so the limit changes no result."""
        path = self._path(tokens)
        if path.exists():
            return self._load(path, tokens.device)
        layers = list(map(self._trimmed, compute(tokens)))
        if path in self._planned:
            tensors = {
                f"{layer}.{name}": tensor.contiguous()
                for layer, features in enumerate(layers)
                for name, tensor in features._asdict().items()
            }
            with atomic_path(path) as draft:
                write_tensors(draft, tensors)
        return layers

    def _trimmed(self, features: Features) -> Features:
        inputs = zip(features[:3], self._widths, strict=True)
        keys, values, hidden = (tensor[..., :width].to(_INPUTS) for tensor, width in inputs)
        return features._replace(keys=keys, values=values, hidden=hidden)

    def _load(self, path: Path, device: torch.device) -> list[Features]:
        tensors, _ = read_tensors(path, "Delete it, and it will be computed again.")
        return [
            Features(*(tensors[f"{layer}.{name}"].to(device) for name in Features._fields))
            for layer in range(self.shape.layers)
        ]

    def _bytes(self, length: int) -> int:
        shape = self.shape
        keys, values, hidden = self._widths
        vectors = sum(heads * (min(dim, keys) + min(dim, values)) for heads, dim in shape.heads)
        inputs = (vectors + shape.layers * hidden) * _INPUTS.itemsize
        layers = zip(self._rules, shape.heads, strict=True)
        targets = sum((1 + len(age_bands(rule, length))) * heads.kv_heads for rule, heads in layers) * 4
        return length * (inputs + targets) + shape.layers * _HEADER_BYTES

    def _path(self, tokens: Tensor) -> Path:
        name = digest("features", _FORMAT_VERSION, {**self._description, "tokens": tokens})
        return self.folder / f"{name}.safetensors"
