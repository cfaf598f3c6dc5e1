"""`fit`: from a `TrainConfig` to a finished run."""

import errno
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer, seed_everything
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpop.errors import KvpopError
from kvpop.files import check_writable, exclusive, writing
from kvpop.hf.source import ModelLike, ModelSource
from kvpop.train.checkpoint import LAST, export_checkpoint, keep_checkpoint, read_checkpoint
from kvpop.train.config import TrainConfig
from kvpop.train.datamodule import TextData
from kvpop.train.isolation import isolated
from kvpop.train.module import ScorerTraining
from kvpop.train.trainer import build_trainer, trainer_arguments


@dataclass(repr=False)
class Run:
    """What `kvpop.fit` returns."""

    checkpoint: Path
    """The file to resume from. No later run replaces it."""
    measures: dict[str, float]
    """The last validation's, such as `val/kl`."""
    is_main: bool
    """Whether this is the process that writes, where several trained."""
    _source: ModelSource
    _saved: dict[str, Any] | None
    """Mapped now, so that `export` works after the run's folder is deleted, or the process has left it."""
    verdict: Any = None
    """If `fit` chose its own settings: the folder of the `scorers`, a `memory` to give them, and what `sizes` keep."""

    @property
    def model(self) -> PreTrainedModel:
        """As it was before training. `kvpop.attach` applies any trained weights for the length of its block."""
        return self._source.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's."""
        return self._source.tokenizer

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write the scorers as `kvpop.attach` loads them. With several processes, call it in all."""
        if self.is_main:
            export_checkpoint(self._saved or read_checkpoint(self.checkpoint), Path(folder))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        return Path(folder)


class RunParts(NamedTuple):
    """What `Trainer.fit` needs."""

    trainer: Trainer
    module: ScorerTraining
    data: TextData


@isolated()
def fit(
    config: TrainConfig,
    model: ModelLike | None = None,
    data: Any = None,
    *,
    validation: Any = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Run:
    """Train as `config` says. The other arguments are what a config can only name: a loaded model, and records."""
    trainer, module, text = prepare(config, model, data, validation=validation, tokenizer=tokenizer)
    folder = Path(trainer.default_root_dir)
    last = folder / LAST
    resumed = config.resumes.path if config.resumes else None
    if trainer.is_global_zero:
        check_writable(last)
    lock = exclusive(last) if trainer.is_global_zero else nullcontext()
    with lock, _naming_a_full_disk(folder), _quietly():
        before = _stamp(last)
        trainer.fit(module, datamodule=text, ckpt_path=resumed, weights_only=True)
        is_main = trainer.is_global_zero
        # Only the main process need see the folder, so it tells the others.
        has_trained = trainer.strategy.broadcast(_stamp(last) not in (before, None))
        checkpoint = last if has_trained else _finished_checkpoint(config, text)
        if is_main and checkpoint.resolve() == last.resolve():
            checkpoint = keep_checkpoint(last)
        checkpoint = trainer.strategy.broadcast(checkpoint)

    measures = {
        name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")
    }
    saved = read_checkpoint(checkpoint) if is_main else None
    return Run(checkpoint, measures, is_main, module.source, saved)


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return what changes whenever the file is replaced."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _finished_checkpoint(config: TrainConfig, text: TextData) -> Path:
    """Return the result of a run that took no step."""
    if config.resumes is None:
        raise KvpopError("No step was trained. Raise trainer.limit_train_batches or trainer.max_epochs.")
    config.resumes.check_unchanged(config.plain_settings(), text.corpus.fingerprint)
    return config.resumes.path


def prepare(
    config: TrainConfig,
    model: ModelLike | None = None,
    data: Any = None,
    *,
    validation: Any = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> RunParts:
    """Read the data, and refuse all that can be known to fail without the model's weights."""
    with _quietly():
        # NumPy takes 32 bits.
        seed_everything(config.seed_everything % 2**32, workers=True)
        module = ScorerTraining.from_config(config, model, tokenizer)
        in_memory = {"train": data, "validation": validation}
        text = TextData(
            **config.data | {key: source for key, source in in_memory.items() if source is not None}
        )
        arguments = trainer_arguments(config)
        if config.resumes is not None:
            config.resumes.check_settings(config.plain_settings())
        module.source.check()
        text.load(config.model, module.source, config.seed_everything)
        if config.resumes is not None:
            config.resumes.check_data(config.plain_settings(), text.corpus.fingerprint)
            if config.resumes.step == config.trainer["max_steps"]:
                config.resumes.check_unchanged(config.plain_settings(), text.corpus.fingerprint)
        return RunParts(build_trainer(arguments), module, text)


@contextmanager
def _naming_a_full_disk(folder: Path) -> Iterator[None]:
    """Say what was being written, which Lightning's loggers do not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        with writing(error.filename or folder / "logs"):
            raise


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip:" not in record.getMessage()


@contextmanager
def _quietly() -> Iterator[None]:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advertisement)
    with warnings.catch_warnings():
        # The backbone is meant to be in eval mode, and batches follow from the step, so resuming is exact.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        warnings.filterwarnings("ignore", r"You're resuming from a checkpoint that ended before the epoch")
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")
        yield
