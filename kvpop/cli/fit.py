"""`kvpop fit`: LightningCLI, with presets and kvpop's own checkpointing."""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger

from kvpop.cli.options import OneLineErrors
from kvpop.errors import KvpopError
from kvpop.hf.models import load_shape
from kvpop.train.checkpoint import LAST
from kvpop.train.datamodule import TextData
from kvpop.train.module import ScorerTraining
from kvpop.train.progress import StepBar
from kvpop.train.saving import SaveLast

PRESETS = Path(__file__).parent.parent / "presets"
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

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(_with_presets(args))

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.config.trainer
        if settings.max_steps < 1 or self.config.checkpoint_every < 1:
            raise KvpopError("trainer.max_steps and checkpoint_every must be 1 or more.")
        load_shape(self.model.recipe.name)
        self.datamodule.load(self.model.recipe, self.config.seed_everything)
        if settings.logger in (None, True):
            kwargs["logger"] = CSVLogger(settings.default_root_dir, name="logs", flush_logs_every_n_steps=10)
        kwargs["callbacks"] = [
            *(self.config_init.trainer.callbacks or []),
            SaveLast(self.config.checkpoint_every, {}),
        ]
        if settings.enable_progress_bar is not False:
            kwargs["callbacks"].append(StepBar())
        return super().instantiate_trainer(**kwargs)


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


def main(argv: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    # The frozen backbone is meant to be in eval mode.
    warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")
    cli = FitCLI(argv)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    if cli.trainer.is_global_zero:
        measures = {
            name: value for name, value in cli.trainer.callback_metrics.items() if name.startswith("val/")
        }
        print(*(f"{name} {value:.4f}" for name, value in measures.items()), sep="  ")
        print(f"Checkpoint: {Path(cli.trainer.default_root_dir) / LAST}")
