"""Writing `last.ckpt`."""

import shutil
import signal
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info
from torch.distributed.tensor import DTensor

from kvpop.errors import KvpopError
from kvpop.files import atomic_path
from kvpop.train.checkpoint import LAST, saved_parameters


class DirectIO(TorchCheckpointIO):
    """Lightning's own copies the whole file through memory and the temporary folder."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with Path(path).open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # How torch reports a write that failed.
                raise OSError(error.__context__ or error) from error


class SaveLast(Checkpoint):
    """Saves every `every` steps, at the end, and on SIGTERM."""

    def __init__(self, every: int) -> None:
        self.every = every
        self._step, self._saved_step, self._terminating = 0, 0, False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step = trainer.global_step
        trainer.strategy.checkpoint_io = DirectIO()
        # In place of Lightning's handler, which stops in the middle of a step. Lightning restores the original.
        signal.signal(signal.SIGTERM, self._note_termination)
        last = Path(trainer.default_root_dir) / LAST
        continues = trainer.ckpt_path is not None and Path(trainer.ckpt_path).resolve() == last.resolve()
        if not trainer.is_global_zero:
            return
        for cut_short in last.parent.glob(f".{LAST}.*"):
            shutil.rmtree(cut_short, ignore_errors=True)
        if last.exists() and not continues:
            aside = next(path for n in count(1) if not (path := last.with_name(f"earlier-{n}.ckpt")).exists())
            last.rename(aside)
            rank_zero_info(f"An earlier run's {LAST} is now {aside}.")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self._step:
            return  # Gradients are still accumulating.
        self._step = trainer.global_step
        # A signal may reach only one rank.
        terminating = trainer.strategy.reduce_boolean_decision(self._terminating, all=False)
        finished = self._step == trainer.max_steps
        if terminating or finished or self._step % self.every == 0:
            self._save(trainer)
        if terminating and not finished:
            # Lightning would log this step only after the hook.
            losses = {
                name: float(x) for name, x in trainer.callback_metrics.items() if name.startswith("train/")
            }
            for logger in trainer.loggers:
                logger.log_metrics(losses, self._step - 1)
            rank_zero_info(f"\nStopped by SIGTERM after step {self._step}. Go on with --ckpt_path last.")
            trainer.strategy.barrier()
            # Lightning kills all ranks when one of those it started fails.
            raise SystemExit(128 + signal.SIGTERM if trainer.is_global_zero else 0)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        # A time limit or a callback may have ended the run early.
        if self._step != self._saved_step:
            self._save(trainer)

    def _note_termination(self, *_: Any) -> None:
        self._terminating = True

    def _save(self, trainer: Trainer) -> None:
        last = Path(trainer.default_root_dir) / LAST
        weights = saved_parameters(trainer.lightning_module).values()
        finite = all((w.to_local() if isinstance(w, DTensor) else w).isfinite().all() for w in weights)
        if not trainer.strategy.reduce_boolean_decision(finite):
            raise KvpopError(
                f"The weights are not finite after step {self._step}, so they were not saved. "
                "Lower the learning rate, and resume from the last checkpoint."
            )
        self._saved_step = self._step
        try:
            with atomic_path(last) if trainer.is_global_zero else nullcontext(last) as draft:
                trainer.save_checkpoint(draft, weights_only=False)
        except OSError as error:
            raise KvpopError(
                f"Cannot save step {self._step} to {last}: {error}. Any earlier checkpoint there is intact: "
                "make room, and go on with --ckpt_path last."
            ) from error
