"""`kvpop fit`: LightningCLI, with presets and kvpop's own checkpointing."""

import argparse
import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from kvpop.cli.options import OneLineErrors
from kvpop.errors import KvpopError
from kvpop.export import ExportConfig
from kvpop.hf.models import load_config
from kvpop.train import resume
from kvpop.train.checkpoint import LAST, read_checkpoint
from kvpop.train.datamodule import TextData
from kvpop.train.loggers import default_loggers, keep_wandb_from_prompting
from kvpop.train.module import ScorerTraining
from kvpop.train.placement import placement
from kvpop.train.progress import StepBar
from kvpop.train.saving import SaveLast

PRESETS = Path(__file__).parent.parent / "presets"
_COUNTS = (
    "trainer.max_steps",
    "trainer.accumulate_grad_batches",
    "trainer.val_check_interval",
    "trainer.log_every_n_steps",
    "checkpoint_every",
)
_TRAINER_DEFAULTS = {
    "default_root_dir": "runs/kvpop",
    "max_steps": 1000,
    "max_epochs": -1,
    "precision": "32-true",
    "gradient_clip_val": 1.0,
    "check_val_every_n_epoch": None,
    "val_check_interval": 250,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
    "enable_model_summary": False,
    "inference_mode": False,
}


class _Parser(OneLineErrors, LightningArgumentParser):
    pass


class FitCLI(LightningCLI):
    def __init__(self, argv: Sequence[str]) -> None:
        self.checkpoint: dict[str, Any] | None = None
        super().__init__(
            ScorerTraining,
            TextData,
            args=list(argv),
            run=False,
            seed_everything_default=0,
            trainer_defaults=_TRAINER_DEFAULTS,
            parser_class=_Parser,
            parser_kwargs={
                "prog": "kvpop fit",
                "description": f"Train scorers. Presets: {', '.join(preset_names())}.",
            },
            save_config_kwargs={"overwrite": True},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--checkpoint_every", type=int, default=100, help=f"Steps between saves of {LAST}."
        )
        parser.add_argument(
            "--ckpt_path",
            type=str,
            default="",
            help="A checkpoint to go on from, with its settings unless they are given again. "
            "`last` is the one in trainer.default_root_dir, if there is one.",
        )
        parser.add_argument("--wandb", type=str, default="", help="Also log to this W&B project.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        arguments = _with_presets(args)
        # A first look: what is required may yet come from the checkpoint.
        given = parser.parse_args(["--model.name=?", "--data.train=?", *arguments])
        path = (
            Path(given.trainer.default_root_dir) / LAST
            if given.ckpt_path == "last"
            else Path(given.ckpt_path)
        )
        if given.ckpt_path == "last" and not path.exists():
            rank_zero_info(f"There is no {path} yet, so training starts at step 0.")
        elif given.ckpt_path:
            self.checkpoint = read_checkpoint(path)
            saved = resume.saved_settings(self.checkpoint) | {"trainer.default_root_dir": str(path.parent)}
            arguments = [f"--config={json.dumps(saved)}", *arguments]
        self.config = parser.parse_args(arguments)
        self.config.ckpt_path = "" if self.checkpoint is None else str(path)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config, given = self.config, self.config_init.trainer
        for name in _COUNTS:
            if isinstance(config[name], int | float) and not config[name] > 0:
                raise KvpopError(f"{name} must be 1 or more; got {config[name]}.")
        if isinstance(config.seed_everything, bool):
            raise KvpopError("seed_everything must be a number: every batch is derived from it.")
        kwargs |= placement(given, self.model.recipe)
        if given.logger in (None, True):
            kwargs["logger"] = default_loggers(given.default_root_dir, config.wandb)
        elif config.wandb:
            raise KvpopError("--wandb adds to the default logger. Leave out either it or trainer.logger.")
        self.header = self._load_data()
        callbacks = given.callbacks or []
        kwargs["callbacks"] = [
            *(callbacks if isinstance(callbacks, list) else [callbacks]),
            SaveLast(config.checkpoint_every, self.header),
            *([] if given.enable_progress_bar is False else [StepBar()]),
        ]
        try:
            trainer = super().instantiate_trainer(**kwargs)
        except (MisconfigurationException, ValueError) as error:
            raise KvpopError(f"Check the settings under trainer. {error}") from error
        keep_wandb_from_prompting(trainer.loggers)
        return trainer

    def _load_data(self) -> dict[str, Any]:
        """Check it against any checkpoint, and return what new checkpoints should say of the run."""
        settings, path = resume.restorable(self.config.as_dict()), Path(self.config.ckpt_path)
        if self.checkpoint is not None:
            resume.check_settings(self.checkpoint, path, settings)
            self.model.resumed = ExportConfig.model_validate(self.checkpoint["kvpop"]["export"])
        load_config(self.model.recipe.name)
        self.datamodule.load(self.model.recipe, self.config.seed_everything)
        fingerprint = self.datamodule.corpus.fingerprint
        if self.checkpoint is not None:
            resume.check_data(self.checkpoint, path, settings, fingerprint)
        return {"settings": settings, "data": fingerprint}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def _with_presets(argv: list[str]) -> list[str]:
    """Configs first, presets by their files; then the flags, which win wherever they stood."""
    parser = argparse.ArgumentParser("kvpop fit", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    known, flags = parser.parse_known_args(argv)
    configs = []
    for name in known.config:
        if not Path(name).is_file() and name not in preset_names():
            raise KvpopError(f"--config {name} is neither a file nor a preset ({', '.join(preset_names())}).")
        configs.append(f"--config={name if Path(name).is_file() else PRESETS / f'{name}.yaml'}")
    return [*configs, *flags]


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip:" not in record.getMessage()


def fit(argv: list[str]) -> Trainer:
    transformers.logging.disable_progress_bar()
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advertisement)
    with warnings.catch_warnings():
        # The backbone is meant to be in eval mode, and batches follow from the step, so resuming is exact.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        warnings.filterwarnings("ignore", r"You're resuming from a checkpoint that ended before the epoch")
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")
        warnings.filterwarnings("ignore", r"LightningCLI's args parameter is intended")
        cli = FitCLI(argv)
        cli.trainer.fit(
            cli.model, datamodule=cli.datamodule, ckpt_path=cli.config.ckpt_path or None, weights_only=True
        )
    return cli.trainer


def main(argv: list[str]) -> None:
    trainer = fit(argv)
    if trainer.is_global_zero:
        measures = {
            name: value for name, value in trainer.callback_metrics.items() if name.startswith("val/")
        }
        print(*(f"{name} {value:.4f}" for name, value in measures.items()), sep="  ")
        print(f"Checkpoint: {Path(trainer.default_root_dir) / LAST}")
