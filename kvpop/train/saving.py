"""Writing `last.ckpt`."""

import shutil
import signal
from contextlib import ExitStack, nullcontext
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
from kvpop.signals import noting
from kvpop.train.checkpoint import LAST, keep_checkpoint, kept_checkpoints, saved_parameters


class DirectIO(TorchCheckpointIO):
    """Writes straight to the file. Lightning's own copies it through memory and the temporary folder."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with Path(path).open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # How torch reports a write that failed.
                raise OSError(error.__context__ or error) from error


class SaveLast(Checkpoint):
    """Saves every `every` steps, at the end, and when asked to stop by SIGTERM or Ctrl-C."""

    def __init__(self, every: int) -> None:
        self.every = every
        self._step = 0
        self._saved_step = 0
        self._signal = 0
        self._handlers = ExitStack()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step = trainer.global_step
        trainer.strategy.checkpoint_io = DirectIO()
        # In place of Lightning's handlers, which stop in the middle of a step.
        self._handlers.enter_context(noting(self._note, signal.SIGTERM, signal.SIGINT))
        last = Path(trainer.default_root_dir) / LAST
        if not trainer.is_global_zero:
            return
        for cut_short in last.parent.glob(f".{LAST}.*"):
            shutil.rmtree(cut_short, ignore_errors=True)
        if last.exists() and not (trainer.ckpt_path and last.samefile(trainer.ckpt_path)):
            rank_zero_info(f"The earlier run in this folder stays in {keep_checkpoint(last)}.")
            last.unlink()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self._step:
            return  # Gradients are still accumulating.
        self._step = trainer.global_step
        # A signal may reach only one rank.
        terminating = trainer.strategy.reduce_boolean_decision(bool(self._signal), all=False)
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
            cause = signal.Signals(self._signal or signal.SIGTERM)
            name = "Ctrl-C" if cause == signal.SIGINT else cause.name
            rank_zero_info(f"\nStopped by {name} after step {self._step}. Go on with --ckpt_path last.")
            trainer.strategy.barrier()
            # Lightning kills all ranks when one of those it started fails.
            raise SystemExit(128 + cause if trainer.is_global_zero else 0)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        # A time limit or a callback may have ended the run early.
        if self._step != self._saved_step:
            self._save(trainer)
        self._handlers.close()

    def on_exception(self, *_: Any) -> None:
        self._handlers.close()

    def _note(self, number: signal.Signals) -> None:
        self._signal = number
        if number == signal.SIGINT:
            rank_zero_info("\nFinishing this step, to save it. Press Ctrl-C again to stop without saving.")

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
        resumed = [Path(trainer.ckpt_path)] if trainer.ckpt_path else []
        earlier = [*resumed, *kept_checkpoints(last.parent)]
        with atomic_path(last, like=earlier) if trainer.is_global_zero else nullcontext(last) as draft:
            trainer.save_checkpoint(draft, weights_only=False)
