"""`kvpop.fit`."""

import os
from collections.abc import Sequence
from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from transformers import PreTrainedTokenizerBase

from kvpop.data.sources import named, names_of
from kvpop.errors import KvpopError, check_names
from kvpop.export.card import OWN_TEXT
from kvpop.hf.source import ModelLike, ModelSource
from kvpop.named_configs import PRESETS
from kvpop.scorers.own import scorer_name
from kvpop.train import run
from kvpop.train.config import RUN_OPTIONS, TRAINER_DEFAULTS, TrainConfig, dotted
from kvpop.train.datamodule import TextData
from kvpop.train.recipe import Recipe
from kvpop.train.resume import find_saved_run
from kvpop.workflows.own_recipe import fit_with_own_recipe

# The setting that each keyword stands for. `model.name` and `data.train` are arguments of their own.
_KEYWORDS = {
    **{name: f"trainer.{name}" for name in signature(Trainer).parameters},
    **{field.name: f"data.{field.name}" for field in fields(TextData) if field.name != "train"},
    **{field.name: f"model.{field.name}" for field in fields(Recipe) if field.name != "name"},
    **{name: name for name in RUN_OPTIONS},
    "seed": "seed_everything",
}


def fit(
    model: ModelLike | None = None,
    data: Any = None,
    *,
    also: Any = None,
    config: str | os.PathLike[str] | Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **settings: Any,
) -> run.Run:
    """Train scorers for a model.

    With no `data` and no `config`, it makes its own text, chooses its settings, exports, and prints a verdict.

    Args:
        model: A Hub id, a folder, or a loaded model, which stays as it is.
        data: A path, `hf:owner/name`, a `datasets.Dataset` or a list of records; or a list of those.
        also: In place of `data`: text to train on beside that which `fit` makes itself.
        config: A preset's name or a YAML file, or a list of them. The other arguments win over it.
        output: The run's folder.
        tokenizer: By default the one stored under the model's name.
        settings: Any key of a config, without its section: `budget=256`, `length=2048`, `max_steps=200`, `seed=1`.
    """
    check_names(settings, _KEYWORDS)
    if isinstance(settings.get("scorer"), type):
        settings["scorer"] = scorer_name(settings["scorer"])
    validation = settings.get("validation")

    given: dict[str, Any] = {}
    configs = [config] if isinstance(config, str | os.PathLike) else config
    for name in configs:
        given |= dotted(PRESETS.read(name))
    for keyword, value in settings.items():
        given[_KEYWORDS[keyword]] = os.fspath(value) if isinstance(value, os.PathLike) else value
    if model is not None:
        given["model.name"] = ModelSource(model).name or "an unnamed model"
    if data is not None:
        given["data.train"] = names_of(named(data))
    if validation is not None:
        given["data.validation"] = names_of(named(validation))
    if output is not None:
        given["trainer.default_root_dir"] = os.fspath(output)
    needs_text = "data.train" not in given and not configs
    if also is not None and not (needs_text and model is not None):
        raise KvpopError(
            "also adds to the text that fit makes itself. Give it with a model, and with no data or config."
        )
    if needs_text and model is not None and not _goes_on_with_data(given):
        return fit_with_own_recipe(model, given, also, validation=validation, tokenizer=tokenizer)
    return run.fit(TrainConfig.from_settings(given), model, data, validation=validation, tokenizer=tokenizer)


def _goes_on_with_data(given: dict[str, Any]) -> bool:
    """Say whether `ckpt_path` leads to a run that named its own text, whose settings are then the checkpoint's."""
    root = given.get("trainer.default_root_dir") or TRAINER_DEFAULTS["default_root_dir"]
    saved = find_saved_run(str(given.get("ckpt_path") or ""), Path(str(root)))
    return saved is not None and OWN_TEXT not in saved.restored_settings()["data.train"]
