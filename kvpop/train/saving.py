"""Writing `last.ckpt`."""

from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_info

from kvpop.files import atomic_path
from kvpop.train.checkpoint import FORMAT, FORMAT_VERSION, LAST


class SaveLast(Checkpoint):
    """Saves every `every` steps and at the end. `header` is what the checkpoint should say about its run."""

    def __init__(self, every: int, header: dict[str, Any]) -> None:
        self.every, self.header = every, header
        self._step = 0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step = trainer.global_step
        last = Path(trainer.default_root_dir) / LAST
        continues = trainer.ckpt_path is not None and Path(trainer.ckpt_path).resolve() == last.resolve()
        if trainer.is_global_zero and last.exists() and not continues:
            aside = next(path for n in count(1) if not (path := last.with_name(f"earlier-{n}.ckpt")).exists())
            last.rename(aside)
            rank_zero_info(f"An earlier run's {LAST} is now {aside}.")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self._step:
            return  # Gradients are still accumulating.
        self._step = trainer.global_step
        if self._step % self.every == 0 or self._step == trainer.max_steps:
            self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        trained = {name for name, weight in module.named_parameters() if weight.requires_grad}
        checkpoint["state_dict"] = {
            name: w for name, w in checkpoint["state_dict"].items() if name in trained
        }
        checkpoint["kvpop"] = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "export": module.export_config().model_dump(mode="json"),
            **self.header,
        }

    def _save(self, trainer: Trainer) -> None:
        last = Path(trainer.default_root_dir) / LAST
        with atomic_path(last) if trainer.is_global_zero else nullcontext(last) as draft:
            trainer.save_checkpoint(draft, weights_only=False)
