"""Reading and exporting checkpoints: Lightning's single file, with what kvpop adds under the key `kvpop`."""

import filecmp
import pickle
import shutil
import zipfile
from itertools import count
from pathlib import Path
from typing import Any

import torch

from kvpop.errors import KvpopError
from kvpop.export import ExportConfig
from kvpop.export.format import write_weights
from kvpop.files import atomic_path, check_format

FORMAT = "kvpop-checkpoint"
FORMAT_VERSION = 3
LAST = "last.ckpt"
_SCORER = "distiller.scorer."
_STUDENT = "distiller.models.student."


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read tensors and plain data only. A file that would run code is refused."""
    if not path.is_file():
        raise KvpopError(
            f"There is no checkpoint {path}. `kvpop fit` writes {LAST} in trainer.default_root_dir."
        )
    check_intact(path)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise _unreadable(path) from error
    record = checkpoint.get("kvpop") if isinstance(checkpoint, dict) else None
    check_format(path, record, FORMAT, FORMAT_VERSION)
    return checkpoint


def check_intact(path: Path) -> None:
    """Compare the checksums that torch writes for each tensor, and loads without looking at."""
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, RuntimeError, OSError, EOFError) as error:
        raise _unreadable(path) from error
    if damaged:
        raise KvpopError(
            f"{path} is damaged: its bytes have changed since it was written. Copy it again, or use an earlier one."
        )


def _unreadable(path: Path) -> KvpopError:
    return KvpopError(f"{path} is truncated, or is not a checkpoint that `kvpop fit` wrote.")


def kept_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints in a run's folder that no later run replaces."""
    return sorted(folder.glob("run-*.ckpt"))


def keep_checkpoint(last: Path) -> Path:
    """Give the checkpoint `last` a second name, `run-N.ckpt`, that stays its own, and return that."""
    for kept in kept_checkpoints(last.parent):
        if kept.samefile(last) or filecmp.cmp(kept, last, shallow=False):
            return kept
    kept = next(path for number in count(1) if not (path := last.with_name(f"run-{number}.ckpt")).exists())
    try:
        kept.hardlink_to(last.resolve())
    except OSError:
        # Some file systems have no hard links.
        with atomic_path(kept, like=[last]) as draft:
            shutil.copyfile(last, draft)
    return kept


def export_run(path: Path, folder: Path) -> ExportConfig:
    """Export the checkpoint at `path`, or the last one of the run in that folder."""
    return export_checkpoint(read_checkpoint(path / LAST if path.is_dir() else path), folder)


def export_checkpoint(checkpoint: dict[str, Any], folder: Path) -> ExportConfig:
    """Write an export. Every way of exporting ends here."""
    config = ExportConfig.model_validate(checkpoint["kvpop"]["export"])
    write_weights(config, _weights_under(checkpoint, _SCORER), _weights_under(checkpoint, _STUDENT), folder)
    return config


def saved_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the scorers, and whatever else is trained. Frozen weights load from the model's own files."""
    saved = {
        name: each
        for name, each in module.named_parameters()
        if each.requires_grad or name.startswith(_SCORER)
    }
    scorer = module.get_submodule(_SCORER.rstrip("."))
    buffers = {name: each for name, each in scorer.named_buffers() if name in scorer.state_dict()}
    return saved | {_SCORER + name: each for name, each in buffers.items()}


def _weights_under(checkpoint: dict[str, Any], prefix: str) -> dict[str, torch.Tensor]:
    weights = checkpoint["state_dict"]
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
