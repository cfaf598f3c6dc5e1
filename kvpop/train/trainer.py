"""Building the `Trainer` for a config: its devices, loggers, progress bar and callbacks."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from kvpop.errors import KvpopError
from kvpop.train.config import TrainConfig
from kvpop.train.precision import UsualPrecision
from kvpop.train.saving import SaveLast
from kvpop.train.sharding import ShardedStrategy

_SHORT_NAMES = {
    "train/score_loss": "score",
    "train/kl": "kl",
    "val/kl": "val_kl",
    "tokens_per_second": "tok/s",
}


class StepBar(TQDMProgressBar):
    """Shows one line for the whole run, which has steps but no epochs."""

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.set_description("Training")

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = super().get_metrics(trainer, pl_module)
        return {short: metrics[name] for name, short in _SHORT_NAMES.items() if name in metrics}


class LogConfig(Callback):
    """Writes the run's full `config.yaml` beside its logs."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        folder = trainer.log_dir  # A broadcast, so every rank must ask.
        if trainer.is_global_zero and folder is not None:
            files = get_filesystem(folder)
            files.makedirs(folder, exist_ok=True)
            files.write_text(f"{folder}/config.yaml", module.config.as_yaml(), encoding="utf-8")


def trainer_arguments(config: TrainConfig) -> dict[str, Any]:
    """Return the config's arguments for the `Trainer`, with what kvpop adds and replaces."""
    arguments = config.trainer_arguments()
    arguments |= _placement(arguments, config)
    arguments["callbacks"] = _callbacks(arguments, config)
    if arguments["logger"] in (None, True):
        arguments["logger"] = _default_loggers(arguments["default_root_dir"], config.wandb)
    if arguments["precision"] is None and config.resumes is not None:
        arguments["precision"] = config.resumes.precision
    return arguments


def build_trainer(arguments: dict[str, Any]) -> Trainer:
    """Build a `Trainer`, with Lightning's refusals as kvpop's."""
    try:
        trainer = Trainer(**arguments)
    except (MisconfigurationException, ValueError) as error:
        raise KvpopError(f"Check the settings under trainer. {error}") from error
    _keep_wandb_from_prompting(trainer.loggers)
    return trainer


def _placement(given: dict[str, Any], config: TrainConfig) -> dict[str, Any]:
    """Return what changes in the `given` devices, strategy and cluster."""
    changes: dict[str, Any] = {}
    if given["accelerator"] == "auto" and not torch.cuda.is_available():
        # Lightning would take Apple's GPU, for which there are no kernels.
        changes["accelerator"] = "cpu"
    strategy = given["strategy"]
    if strategy == "fsdp2":
        if config.model.keep_features:
            raise KvpopError("model.keep_features skips the backbone, so there is nothing to shard. Use ddp.")
        changes["strategy"] = ShardedStrategy()
    elif _shards(strategy):
        raise KvpopError(
            "For several devices, trainer.strategy is ddp or fsdp2. "
            "The latter is Lightning's ModelParallelStrategy, with every rank data-parallel."
        )
    if given["plugins"] is None and SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        # Lightning's own requeueing saves in the middle of a step, and resumes without our checks.
        changes["plugins"] = SLURMEnvironment(auto_requeue=False)
    return changes


def _shards(strategy: object) -> bool:
    name = str(strategy).lower()
    return isinstance(strategy, ModelParallelStrategy) or "fsdp" in name or "deepspeed" in name


def _callbacks(given: dict[str, Any], config: TrainConfig) -> list[Callback]:
    callbacks: list[Callback] = []
    if given["precision"] is None:
        # First, so that the others see what it chooses.
        callbacks.append(UsualPrecision())
    own = given["callbacks"] or []
    callbacks += own if isinstance(own, list) else [own]
    callbacks.append(SaveLast(config.checkpoint_every))
    if given["enable_progress_bar"] is not False:
        callbacks.append(StepBar())
    if not given["fast_dev_run"]:
        callbacks.append(LogConfig())
    return callbacks


def _default_loggers(root: str, wandb_project: str) -> list[Logger]:
    loggers: list[Logger] = [CSVLogger(root, name="logs", flush_logs_every_n_steps=1)]
    if wandb_project:
        loggers.append(WandbLogger(name=Path(root).name, save_dir=root, project=wandb_project))
    return loggers


def _keep_wandb_from_prompting(loggers: list[Logger]) -> None:
    """Log offline if there is no account, for which W&B would stop the run to ask."""
    if any(isinstance(logger, WandbLogger) for logger in loggers) and "WANDB_MODE" not in os.environ:
        import wandb

        if not wandb.login(prompt=False, verify=False):
            os.environ["WANDB_MODE"] = "offline"
            wandb.teardown()
