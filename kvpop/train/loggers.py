"""Where a run's measures go: always a CSV file, and W&B when asked."""

import os
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger


def default_loggers(root: str, wandb_project: str | None) -> list[Logger]:
    loggers: list[Logger] = [CSVLogger(root, name="logs", flush_logs_every_n_steps=1)]
    if wandb_project:
        loggers.append(WandbLogger(name=Path(root).name, save_dir=root, project=wandb_project))
    return loggers


def keep_wandb_from_prompting(loggers: list[Logger]) -> None:
    """Without an account W&B would stop the run to ask for one; offline it logs to a folder instead."""
    if any(isinstance(logger, WandbLogger) for logger in loggers) and "WANDB_MODE" not in os.environ:
        import wandb

        if not wandb.login(prompt=False, verify=False):
            os.environ["WANDB_MODE"] = "offline"
            wandb.teardown()
