"""From a training config to a `Trainer` that has checked it: LightningCLI, with kvpop's own checkpointing."""

import errno
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from kvpop.errors import KvpopError
from kvpop.files import exclusive, writing
from kvpop.hf.source import ModelSource
from kvpop.named_configs import PRESETS
from kvpop.train import resume
from kvpop.train.checkpoint import LAST, read_checkpoint
from kvpop.train.datamodule import TextData
from kvpop.train.loggers import default_loggers, keep_wandb_from_prompting
from kvpop.train.module import ScorerTraining
from kvpop.train.placement import placement
from kvpop.train.precision import UsualPrecision
from kvpop.train.progress import StepBar
from kvpop.train.recipe import Recipe
from kvpop.train.saving import SaveLast

# Parses the user's settings on top of some others, which are given by dotted name.
Read = Callable[[LightningArgumentParser, dict[str, Any]], Any]
_COUNTS = (
    "trainer.max_steps",
    "trainer.accumulate_grad_batches",
    "trainer.val_check_interval",
    "trainer.log_every_n_steps",
    "checkpoint_every",
)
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


class InMemory(NamedTuple):
    """What a config can only name: a loaded model, and records under the keys of `TextData`."""

    source: ModelSource | None = None
    data: dict[str, Any] = {}  # noqa: RUF012


class _Configured(ScorerTraining):
    """What to train, and how."""

    def __init__(self, **settings: Any) -> None:
        recipe = asdict(Recipe(**settings))
        super().__init__(recipe.pop("name"), **recipe)


class Launch(LightningCLI):
    """Building it checks the settings and reads the data. `train` loads the model."""

    def __init__(
        self, read: Read, parser_class: type[LightningArgumentParser], held: InMemory | None = None
    ) -> None:
        self.checkpoint: dict[str, Any] | None = None
        self._read = read
        self._held = held or InMemory()
        with _quietly():
            super().__init__(
                _Configured,
                TextData,
                args=[],
                run=False,
                seed_everything_default=0,
                trainer_defaults=TRAINER_DEFAULTS,
                parser_class=parser_class,
                parser_kwargs={
                    "prog": "kvpop fit",
                    "description": f"Train scorers. Presets: {', '.join(PRESETS.paths)}.",
                },
                save_config_kwargs={"overwrite": True},
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def train(self) -> Trainer:
        folder = Path(self.trainer.default_root_dir)
        alone = exclusive(folder / LAST) if self.trainer.is_global_zero else nullcontext()
        with alone, _naming_a_full_disk(folder), _quietly():
            resumed = self.config.ckpt_path or None
            self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=resumed, weights_only=True)
        return self.trainer

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, (default, meaning) in RUN_OPTIONS.items():
            parser.add_argument(f"--{name}", type=type(default), default=default, help=meaning)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # A first look: what is required may yet come from the checkpoint.
        given = self._read(parser, {"model.name": "?", "data.train": "?"})
        saved = {}
        self._precision_given = given.trainer.precision is not None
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
        self.config = self._read(parser, saved)
        self.config.ckpt_path = "" if self.checkpoint is None else str(path)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config
        given = self.config_init.trainer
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
        self._load_data()
        callbacks = given.callbacks or []
        kwargs["callbacks"] = [
            *([] if self._precision_given else [UsualPrecision(config)]),
            *(callbacks if isinstance(callbacks, list) else [callbacks]),
            SaveLast(config.checkpoint_every),
            *([] if given.enable_progress_bar is False else [StepBar()]),
        ]
        try:
            trainer = super().instantiate_trainer(**kwargs)
        except (MisconfigurationException, ValueError) as error:
            raise KvpopError(f"Check the settings under trainer. {error}") from error
        keep_wandb_from_prompting(trainer.loggers)
        return trainer

    def _load_data(self) -> None:
        """And check it, and the settings, against any checkpoint."""
        module = self.model
        data = self.datamodule
        path = Path(self.config.ckpt_path)
        module.settings = resume.plain_settings(self.config.as_dict())
        module.resumes = self.checkpoint is not None
        if self.checkpoint is not None:
            resume.check_settings(self.checkpoint, path, module.settings)
        module.source = self._held.source or module.source
        vars(data).update(self._held.data)
        module.source.check()
        data.load(module.recipe, module.source.tokenizer, self.config.seed_everything)
        if self.checkpoint is not None:
            resume.check_data(self.checkpoint, path, module.settings, data.corpus.fingerprint)


@contextmanager
def _naming_a_full_disk(folder: Path) -> Iterator[None]:
    """Lightning's loggers do not say what they were writing."""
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
    transformers.logging.disable_progress_bar()
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advertisement)
    with warnings.catch_warnings():
        # The backbone is meant to be in eval mode, and batches follow from the step, so resuming is exact.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        warnings.filterwarnings("ignore", r"You're resuming from a checkpoint that ended before the epoch")
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")
        warnings.filterwarnings("ignore", r"LightningCLI's args parameter is intended")
        yield
