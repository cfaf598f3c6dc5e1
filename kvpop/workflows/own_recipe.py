"""`fit` with nothing but a model: it makes its text, chooses its settings, exports, and says what the scorers keep."""

import copy
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_only
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from kvpop.bench.floors import floor_seconds, forward_cost
from kvpop.data.quoting import quoting_records
from kvpop.data.sources import Records, named, names_of
from kvpop.errors import KvpopError
from kvpop.eval.tasks.lookups import SHORTEST
from kvpop.eval.verdict import SAVINGS, judge
from kvpop.export.card import OWN_TEXT
from kvpop.export.format import check_export_folder
from kvpop.hf.configs import rope_limit, trained_length
from kvpop.hf.models import load_model, usual_dtype
from kvpop.hf.source import ModelLike, ModelSource
from kvpop.randomness import own_random_numbers
from kvpop.train import run
from kvpop.train.config import TrainConfig

SCORERS_FOLDER = "scorers"
_FEATURES_FOLDER = "features-while-training"
_LENGTH = 4096
# The budget that is trained at is the length, divided by this.
_COMPRESSION = 16
_STEPS_A_DOCUMENT = 12
# The time that each part takes, in dense passes over a document at the device's best rate. Fitted on a CPU.
_PASSES = {"features": 1.2, "calibration": 5.7, "step": 0.06, "trial": 1.3}


class Effort(NamedTuple):
    """How many documents each part takes."""

    training: int
    calibration: int
    verdict: int


_GPU_EFFORT = Effort(64, 12, 16)
_CPU_EFFORT = Effort(16, 6, 4)
_CPU_EFFORT_FOR_LARGE_MODELS = Effort(12, 3, 4)
_LARGE_MODEL = 1_000_000_000


def fit_with_own_recipe(
    model: ModelLike,
    given: Mapping[str, Any],
    own_data: Any = None,
    *,
    validation: Any = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> run.Run:
    """The settings that are `given`, by names such as `model.budget`, win over those that it would choose."""
    source = ModelSource(model, tokenizer)
    source.check()
    uses_gpu = torch.cuda.is_available() and given.get("trainer.accelerator") != "cpu"
    device = torch.device("cuda" if uses_gpu else "cpu")
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(copy.deepcopy(source.config))
    effort = _effort(outline, device)
    length = given.get("data.length") or min(
        _LENGTH, rope_limit(source.config) or trained_length(source.config)
    )
    if not isinstance(length, int) or length < SHORTEST:
        raise KvpopError(
            f"To train and try scorers takes a length of at least {SHORTEST} tokens; got {length}."
        )
    source.check_length(length)

    extra = [] if own_data is None else named(own_data)
    sources: list[Any] = [Records(quoting_records(source.tokenizer, effort.training, length), OWN_TEXT)]
    sources += extra if isinstance(extra, list) else [extra]
    # A user's text gets as many documents again.
    documents = effort.training * min(2, len(sources))
    chosen = _settings(source, given, length, documents, effort)
    config = TrainConfig.from_settings({**chosen, **given, "data.train": names_of(sources)})
    if config.trainer["precision"] is None and config.resumes is None and _has_bf16_units(device):
        config = replace(config, trainer=config.trainer | {"precision": "bf16-mixed"})
    scorers = Path(config.trainer["default_root_dir"], SCORERS_FOLDER)
    check_export_folder(scorers)

    minutes = max(1, round(_seconds(outline, config, effort, device) / 60))
    rank_zero_only(print)(
        f"Training scorers on {config.data['train_limit']} documents of {length:,} tokens. On this "
        f"{'GPU' if uses_gpu else 'CPU'} that takes roughly {minutes} minute{'s' * (minutes != 1)}, with their trial. "
        "Ctrl-C saves the run, and ckpt_path last goes on.",
        file=sys.stderr,
    )
    finished = run.fit(config, model, sources, validation=validation, tokenizer=tokenizer)
    finished.export(scorers)
    if not finished.is_main:
        return finished
    # They take gigabytes, and only a stopped run needs them.
    shutil.rmtree(scorers.with_name(_FEATURES_FOLDER), ignore_errors=True)
    with own_random_numbers():
        verdict = judge(
            _as_trained(finished, source, config, device), source.tokenizer, scorers, length, effort.verdict
        )
    print(verdict)
    return replace(finished, verdict=verdict)


def _as_trained(
    finished: run.Run, source: ModelSource, config: TrainConfig, device: torch.device
) -> PreTrainedModel:
    """Return the model for the trial. On a CPU it would load in fp32, even where bf16 is far faster."""
    precision = config.trainer["precision"] or (config.resumes and config.resumes.precision)
    if source.loaded is None and precision == "bf16-mixed":
        return load_model(source.name, torch.bfloat16, device)
    return finished.model


def _effort(outline: PreTrainedModel, device: torch.device) -> Effort:
    if device.type == "cuda":
        return _GPU_EFFORT
    return _CPU_EFFORT if outline.num_parameters() < _LARGE_MODEL else _CPU_EFFORT_FOR_LARGE_MODELS


def _has_bf16_units(device: torch.device) -> bool:
    """Say whether it is a CPU on which bf16 is several times as fast as fp32. Every run on a GPU chooses for itself."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _settings(
    source: ModelSource, given: Mapping[str, Any], length: int, documents: int, effort: Effort
) -> dict[str, Any]:
    folder = (
        given.get("trainer.default_root_dir") or f"runs/{Path(source.name).name.replace(':', '-') or 'kvpop'}"
    )
    steps = _STEPS_A_DOCUMENT * documents
    return {
        "model.name": source.name or "an unnamed model",
        "model.budget": max(64, length // _COMPRESSION),
        "model.lifetime": "exponential",
        # At this length the KL stage would take a CPU hours.
        "model.kl_weight": 0,
        "model.calibration_documents": effort.calibration,
        "model.activation_checkpointing": True,
        "model.keep_features": str(Path(folder, _FEATURES_FOLDER)),
        "data.length": length,
        "data.train_limit": documents,
        "data.facts": 0.25,
        "data.validation": "builtin:held-out",
        "data.validation_limit": 1,
        "trainer.default_root_dir": str(folder),
        "trainer.devices": 1,
        "trainer.max_steps": steps,
        "trainer.val_check_interval": given.get("trainer.max_steps", steps),
        "checkpoint_every": effort.training,
    }


def _seconds(outline: PreTrainedModel, config: TrainConfig, effort: Effort, device: torch.device) -> float:
    """Estimate the whole run from the device's rate of multiplying matrices."""
    dtype = torch.bfloat16 if config.trainer["precision"] == "bf16-mixed" else usual_dtype(device)
    counts = {
        "features": config.data["train_limit"] or effort.training,
        "calibration": config.model.calibration_documents,
        "step": config.trainer["max_steps"],
        "trial": effort.verdict * (len(SAVINGS) + 1),
    }
    with own_random_numbers():
        one_pass = floor_seconds(forward_cost(outline.to(dtype), config.data["length"]), device)
    return one_pass * sum(_PASSES[part] * count for part, count in counts.items())
