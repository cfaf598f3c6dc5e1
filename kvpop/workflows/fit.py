"""`kvpop.fit`."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpop.data.sources import named
from kvpop.errors import KvpopError, check_names
from kvpop.hf.source import ModelLike, ModelSource
from kvpop.named_configs import PRESETS
from kvpop.scorers.own import scorer_name
from kvpop.train.checkpoint import LAST, export_checkpoint, read_checkpoint
from kvpop.train.datamodule import TextData
from kvpop.train.launch import InMemory, Launch
from kvpop.train.recipe import Recipe

_SECTIONS = ("model", "data", "trainer")
_KEYS = {
    **{name: f"trainer.{name}" for name in signature(Trainer).parameters},
    **{field.name: f"data.{field.name}" for field in fields(TextData)[1:]},
    **{field.name: f"model.{field.name}" for field in fields(Recipe)[1:]},
    **{name: name for name in ("checkpoint_every", "ckpt_path", "wandb")},
    "seed": "seed_everything",
}


@dataclass(repr=False)
class Run:
    """What `kvpop.fit` returns."""

    checkpoint: Path
    """The file to resume from."""
    measures: dict[str, float]
    """The last validation's, such as `val/kl`."""
    is_main: bool
    """Whether this is the process that writes, where several trained."""
    _source: ModelSource
    _saved: dict[str, Any] | None
    """Mapped now, since the next run in this folder takes the checkpoint's name."""

    @classmethod
    def of(cls, launch: Launch) -> "Run":
        trainer = launch.train()
        measures = {name: float(x) for name, x in trainer.callback_metrics.items() if name.startswith("val/")}
        last = Path(trainer.default_root_dir) / LAST
        is_main = trainer.is_global_zero
        # A checkpoint that had no steps left is not written again.
        path = last if last.exists() else Path(launch.config.ckpt_path or last)
        saved = read_checkpoint(path) if is_main and path.exists() else None
        return cls(path, measures, is_main, launch.model.source, saved)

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


def fit(
    model: ModelLike | None = None,
    data: Any = None,
    *,
    config: str | os.PathLike[str] | Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **settings: Any,
) -> Run:
    """Train scorers for a model.

    Args:
        model: A Hub id, a folder, or a loaded model, which stays as it is.
        data: A path, `hf:owner/name`, a `datasets.Dataset` or a list of records; or a list of those.
        config: A preset's name or a YAML file, or a list of them. The other arguments win over it.
        output: The run's folder.
        tokenizer: By default the one stored under the model's name.
        settings: Any key of a config, without its section: `budget=256`, `length=2048`, `max_steps=200`, `seed=1`.
    """
    check_names(settings, _KEYS)
    if isinstance(settings.get("scorer"), type):
        settings["scorer"] = scorer_name(settings["scorer"])
    given = {_KEYS[name]: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in settings.items()}
    texts = {"train": data, "validation": settings.get("validation")}
    texts = {name: named(text) for name, text in texts.items() if text is not None}
    # JSON leaves only the names of records that are in memory.
    given |= {f"data.{name}": json.loads(json.dumps(text)) for name, text in texts.items()}
    if output is not None:
        given["trainer.default_root_dir"] = os.fspath(output)
    configs = [config] if isinstance(config, str | os.PathLike) else config
    given = {name: x for each in configs for name, x in dotted(PRESETS.read(each)).items()} | given
    source = None
    if model is not None or (tokenizer is not None and "model.name" in given):
        source = ModelSource(given["model.name"] if model is None else model, tokenizer)
        given["model.name"] = source.name or "an unnamed model"
    return Run.of(launch_of(given, InMemory(source, texts)))


def dotted(config: dict[str, Any]) -> dict[str, Any]:
    """A config's settings by names such as `model.budget`."""
    sections = {name: keys for name, keys in config.items() if name in _SECTIONS and isinstance(keys, dict)}
    inner = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    return {name: value for name, value in config.items() if name not in sections} | inner


def launch_of(settings: dict[str, Any], held: InMemory | None = None) -> Launch:
    return Launch(lambda parser, under: parser.parse_object(under | settings), _Parser, held)


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise KvpopError(f"{message}\n`kvpop fit --help` lists the settings.") from ex
