"""`TrainConfig`: all the settings of a training run, checked and with their defaults."""

import os
from argparse import ArgumentError
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lightning
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer

from kvpop.errors import KvpopError
from kvpop.train.checkpoint import LAST
from kvpop.train.datamodule import TextData
from kvpop.train.recipe import Recipe
from kvpop.train.resume import SavedRun, find_saved_run, plain_settings

_SECTIONS = ("trainer", "model", "data")
_COUNTS = (
    "trainer.max_steps",
    "trainer.accumulate_grad_batches",
    "trainer.val_check_interval",
    "trainer.log_every_n_steps",
    "checkpoint_every",
)
SOURCES = ("data.train", "data.validation")
SEED_HELP = "Decides the first weights and the batches."
# Each with its default and its meaning.
RUN_OPTIONS = {
    "checkpoint_every": (100, f"Steps between saves of {LAST}."),
    "ckpt_path": (
        "",
        "A checkpoint to go on from, with its settings unless they are given again. "
        "`last` is the one in trainer.default_root_dir, if there is one.",
    ),
    "wandb": ("", "Also log to this W&B project."),
}
TRAINER_DEFAULTS = {
    "default_root_dir": "runs/kvpop",
    "max_steps": 1000,
    "max_epochs": -1,
    "gradient_clip_val": 1.0,
    "check_val_every_n_epoch": None,
    "val_check_interval": 250,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
    "enable_model_summary": False,
    "inference_mode": False,
}


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Describes a training run, as a config file does. `from_settings` makes one from what a user gave."""

    model: Recipe
    data: dict[str, Any]
    """The arguments of `TextData`. Records that are in memory have only their names here."""
    trainer: dict[str, Any]
    """The arguments of Lightning's `Trainer`. A callback, logger or plugin may be a `class_path` and `init_args`."""
    seed_everything: int
    checkpoint_every: int
    wandb: str
    resumes: SavedRun | None
    """The run that `ckpt_path` led to."""

    def __post_init__(self) -> None:
        settings = dotted(self.as_dict())
        for name in _COUNTS:
            if isinstance(settings[name], int | float) and not settings[name] > 0:
                raise KvpopError(f"{name} must be 1 or more; got {settings[name]}.")
        if isinstance(self.seed_everything, bool):
            raise KvpopError("seed_everything must be a number: every batch is derived from it.")
        if self.wandb and self.trainer["logger"] not in (None, True):
            raise KvpopError("--wandb adds to the default logger. Leave out either it or trainer.logger.")

    @classmethod
    def from_settings(cls, given: Mapping[str, Any]) -> "TrainConfig":
        """Check settings with names such as `model.budget`. The others are a checkpoint's, or else the defaults."""
        root = given.get("trainer.default_root_dir") or TRAINER_DEFAULTS["default_root_dir"]
        saved = find_saved_run(str(given.get("ckpt_path") or ""), Path(str(root)))
        restored = saved.restored_settings() if saved else {}
        settings = {**restored, **given}
        settings |= {name: [settings[name]] for name in SOURCES if is_path_in_brackets(settings.get(name))}
        try:
            parsed = _schema().parse_object(settings)
        except ArgumentError as error:
            raise KvpopError(f"{error}\n`kvpop fit --help` lists the settings.") from error
        seed = parsed.seed_everything
        return cls(
            model=Recipe(**parsed.model.as_dict()),
            data=parsed.data.as_dict(),
            trainer=parsed.trainer.as_dict(),
            # True takes Lightning's choice, as in its own command line.
            seed_everything=int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is True else seed,
            checkpoint_every=parsed.checkpoint_every,
            wandb=parsed.wandb,
            resumes=saved,
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the keys and sections of a config file."""
        return {
            "seed_everything": self.seed_everything,
            "trainer": self.trainer,
            "model": asdict(self.model),
            "data": self.data,
            "checkpoint_every": self.checkpoint_every,
            "ckpt_path": str(self.resumes.path) if self.resumes else "",
            "wandb": self.wandb,
        }

    def as_yaml(self) -> str:
        """Return a file that `kvpop fit --config` reads."""
        return _schema().dump(Namespace(dotted(self.as_dict())), skip_unset=False)

    def plain_settings(self) -> dict[str, Any]:
        """Return the settings that a checkpoint stores, by dotted name."""
        return plain_settings(dotted(self.as_dict()))

    def trainer_arguments(self) -> dict[str, Any]:
        """Return `trainer`, with a new object for each class path."""
        named = Namespace(dotted({"trainer": self.trainer}))
        return dict(vars(_schema().instantiate(named).trainer))


def is_path_in_brackets(source: object) -> bool:
    """Tell a file or folder such as `[old]` from the list that a parser would take it for."""
    return isinstance(source, str) and source.startswith("[") and os.path.exists(source)  # noqa: PTH110


def dotted(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's settings by names such as `model.budget`. One in a section wins over one so named already."""
    settings: dict[str, Any] = {}
    for name, value in config.items():
        if name in _SECTIONS and isinstance(value, dict):
            settings |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            settings.setdefault(name, value)
    return settings


def add_settings(parser: ArgumentParser) -> None:
    """Declare each setting to `parser`, with its type, default and help."""
    parser.dump_header = [f"lightning.pytorch=={lightning.__version__}"]
    parser.add_argument("--seed_everything", type=bool | int, default=0, help=SEED_HELP)
    for section, owner in zip(_SECTIONS, (Trainer, Recipe, TextData), strict=True):
        parser.add_class_arguments(owner, section, fail_untyped=False, instantiate=False, sub_configs=True)
    parser.set_defaults(dotted({"trainer": TRAINER_DEFAULTS}))
    for name, (default, meaning) in RUN_OPTIONS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=meaning)


@cache
def _schema() -> ArgumentParser:
    """Return what checks and converts the types of settings. It never sees a command line."""
    parser = ArgumentParser(exit_on_error=False)
    add_settings(parser)
    return parser
