"""An export is a folder: `config.json`, `scorers.safetensors`, a model card, and any trained backbone weights."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.export.card import model_card
from kvpop.export.local_names import note_folder, shareable_model, shareable_training
from kvpop.files import atomic_folder, check_format, check_replaceable
from kvpop.policy import Budget, ModelIdentity
from kvpop.scorers import Scorer, ScorerConfig, build_scorer
from kvpop.tensor_files import read_tensors, write_tensors

FORMAT = "kvpop-export"
FORMAT_VERSION = 3
CONFIG_FILE = "config.json"
SCORERS_FILE = "scorers.safetensors"
CARD_FILE = "README.md"
BACKBONE_FILE = "backbone.safetensors"
FILES = (CONFIG_FILE, SCORERS_FILE, CARD_FILE, BACKBONE_FILE)
Tuning = Literal["frozen", "lora", "full"]


class ExportConfig(BaseModel):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    backbone: ModelIdentity
    scorer: ScorerConfig
    budget: Budget
    tuning: Tuning = "frozen"
    lora_scale: float = 1.0
    training: dict[str, Any] = {}
    """How the scorers were made. Only for `pretrained` does loading read it."""


@dataclass
class Export:
    config: ExportConfig
    scorer: Scorer
    weights: dict[str, Tensor] = field(default_factory=dict)
    """The adapter, or the whole backbone."""

    def describe_tuning(self) -> dict[str, Any] | None:
        """Return what it changes in the model, as `digest` takes it, or None."""
        if not self.weights:
            return None
        # Training moves all of a tensor, and hashing gigabytes would delay each start.
        samples = {name: self.weights[name].flatten()[:4096].float() for name in sorted(self.weights)}
        return {"kind": self.config.tuning, "lora_scale": self.config.lora_scale, "samples": samples}


def write_export(export: Export, folder: Path) -> None:
    write_weights(export.config, export.scorer.state_dict(), export.weights, folder)


def check_export_folder(folder: Path) -> None:
    check_replaceable(folder, FILES, SCORERS_FILE, "an export")


def write_weights(
    config: ExportConfig, scorers: dict[str, Tensor], tuned: dict[str, Tensor], folder: Path
) -> None:
    """As `write_export`, with no need for the scorers' class."""
    note_folder(config.backbone)
    changes = {
        "format_version": FORMAT_VERSION,
        "backbone": shareable_model(config.backbone),
        "training": shareable_training(config.training, config.backbone),
    }
    config = config.model_copy(update=changes)
    with atomic_folder(folder, FILES, SCORERS_FILE, "an export") as draft:
        (draft / CONFIG_FILE).write_text(config.model_dump_json(indent=2) + "\n", encoding="utf-8")
        (draft / CARD_FILE).write_text(model_card(config.model_dump()), encoding="utf-8")
        write_tensors(draft / SCORERS_FILE, {name: weight.clone() for name, weight in scorers.items()})
        if config.tuning != "frozen":
            write_tensors(draft / BACKBONE_FILE, tuned)


def read_export(folder: Path) -> Export:
    config = read_config(folder / CONFIG_FILE)
    with torch.random.fork_rng(devices=[]):
        scorer = build_scorer(config.scorer, config.backbone.shape)
    path = folder / SCORERS_FILE
    weights = _read_tensors(path)
    if {name: w.shape for name, w in weights.items()} != {
        name: w.shape for name, w in scorer.state_dict().items()
    }:
        raise KvpopError(f"{path} does not hold the scorers that {CONFIG_FILE} describes. Export them again.")
    scorer.load_state_dict(weights)
    tuned = {} if config.tuning == "frozen" else _read_tensors(folder / BACKBONE_FILE)
    return Export(config, scorer.requires_grad_(False).eval(), tuned)


def read_config(path: Path) -> ExportConfig:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise KvpopError(
            f"{path.parent} is not an export: cannot read {path.name} ({error.strerror}). "
            "Make one with `kvpop export CHECKPOINT FOLDER`."
        ) from error
    except ValueError as error:
        raise KvpopError(
            f"{path} is truncated or not JSON ({error}). Export or download it again."
        ) from error
    check_format(path, fields, FORMAT, FORMAT_VERSION)
    try:
        return ExportConfig.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        raise KvpopError(f"{path} has a bad field {name}: {problem['msg']}. Export it again.") from error


def _read_tensors(path: Path) -> dict[str, Tensor]:
    weights, _ = read_tensors(path, "Export or download it again.")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise KvpopError(f"{path} holds NaN or infinite weights. Train again with a lower learning rate.")
    return weights
