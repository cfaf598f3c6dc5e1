"""Reading checkpoints: Lightning's single file, with what kvpop adds under the key `kvpop`."""

import pickle
from pathlib import Path
from typing import Any

import torch

from kvpop.errors import KvpopError
from kvpop.export import Export, ExportConfig
from kvpop.files import check_format
from kvpop.scorers import build_scorer

FORMAT, FORMAT_VERSION = "kvpop-checkpoint", 2
LAST = "last.ckpt"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain data only: a file that would run code is refused."""
    if not path.is_file():
        raise KvpopError(
            f"There is no checkpoint {path}. `kvpop fit` writes {LAST} in trainer.default_root_dir."
        )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise KvpopError(f"{path} is truncated, or is not a checkpoint that `kvpop fit` wrote.") from error
    check_format(
        path, checkpoint.get("kvpop") if isinstance(checkpoint, dict) else None, FORMAT, FORMAT_VERSION
    )
    return checkpoint


def export_of(checkpoint: dict[str, Any]) -> Export:
    config = ExportConfig.model_validate(checkpoint["kvpop"]["export"])
    scorer = build_scorer(config.scorer, config.backbone.shape)
    scorer.load_state_dict(_weights_under(checkpoint, "distiller.scorer."))
    return Export(
        config, scorer.requires_grad_(False), _weights_under(checkpoint, "distiller.models.student.")
    )


def saved_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The scorers, and whatever else is trained. Frozen backbone weights load from the model's own files."""
    return {
        name: weight
        for name, weight in module.named_parameters()
        if weight.requires_grad or name.startswith("distiller.scorer.")
    }


def _weights_under(checkpoint: dict[str, Any], prefix: str) -> dict[str, torch.Tensor]:
    weights = checkpoint["state_dict"]
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
