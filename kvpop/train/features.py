"""Scorer inputs and targets kept on disk, so that later epochs and other scorers skip the backbone."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from rich.filesize import decimal
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.errors import KvpopError
from kvpop.files import atomic_path
from kvpop.hf.models import describe, numerics
from kvpop.scorers.target import age_bands
from kvpop.train.passes import Features
from kvpop.train.recipe import Recipe

_FORMAT_VERSION = 2


class FeatureStore:
    """One file a document, named by a hash of all that its content depends on."""

    def __init__(self, folder: Path, model: PreTrainedModel, recipe: Recipe) -> None:
        backbone, dtype = describe(model), model.dtype
        self.folder, self.shape = folder, backbone.shape
        self._salt = repr(
            (
                _FORMAT_VERSION,
                backbone.fingerprint,
                self.shape,
                numerics(model),
                recipe.window,
                recipe.target_epsilon,
                float(recipe.target_order),
            )
        )
        self._itemsize, self._rules = dtype.itemsize, recipe.limits().rules(self.shape)

    def plan(self, documents: Iterable[Tensor]) -> str:
        """Say what keeping `documents` will take, and refuse if the disk cannot hold it."""
        sizes = {self._path(tokens): self._bytes(len(tokens)) for tokens in documents}
        needed = sum(size for path, size in sizes.items() if not path.exists())
        self.folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise KvpopError(
                f"Keeping features needs {decimal(needed)} in {self.folder}, which has {decimal(free)} free. "
                "Lower data.train_limit, or choose another model.keep_features."
            )
        return (
            f"Features of {len(sizes)} documents take {decimal(sum(sizes.values()))} in {self.folder}; "
            f"{decimal(needed)} are still to be written."
        )

    def __contains__(self, tokens: Tensor) -> bool:
        return self._path(tokens).exists()

    def save(self, tokens: Tensor, layers: list[Features]) -> None:
        tensors = {
            f"{layer}.{name}": tensor.contiguous()
            for layer, features in enumerate(layers)
            for name, tensor in features._asdict().items()
        }
        with atomic_path(self._path(tokens)) as draft:
            save_file(tensors, draft)

    def load(self, tokens: Tensor) -> list[Features]:
        path = self._path(tokens)
        try:
            tensors = load_file(path, device=str(tokens.device))
        except SafetensorError as error:
            raise KvpopError(
                f"{path} is damaged ({error}). Delete it, and it will be computed again."
            ) from error
        return [
            Features(*(tensors[f"{layer}.{name}"] for name in Features._fields))
            for layer in range(self.shape.layers)
        ]

    def _bytes(self, length: int) -> int:
        shape = self.shape
        inputs = shape.layers * (2 * shape.kv_heads * shape.head_dim + shape.hidden_size) * self._itemsize
        targets = sum(1 + len(age_bands(rule, length)) for rule in self._rules) * shape.kv_heads * 4
        return length * (inputs + targets)

    def _path(self, tokens: Tensor) -> Path:
        digest = hashlib.sha256(self._salt.encode() + tokens.cpu().numpy().tobytes())
        return self.folder / f"{digest.hexdigest()[:32]}.safetensors"
