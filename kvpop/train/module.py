"""The Lightning module."""

import os
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpop.data import TrainingBatch
from kvpop.digests import digest
from kvpop.errors import KvpopError, check_names
from kvpop.export import ExportConfig
from kvpop.hf.models import usual_dtype
from kvpop.hf.source import ModelLike, ModelSource
from kvpop.scorers.own import import_scorer, scorer_name
from kvpop.train.calibration import CalibrateSlots
from kvpop.train.checkpoint import FORMAT, FORMAT_VERSION, check_intact, export_checkpoint, saved_parameters
from kvpop.train.config import TrainConfig, dotted
from kvpop.train.datamodule import TextData
from kvpop.train.distiller import Distiller
from kvpop.train.losses import NOT_FINITE
from kvpop.train.memory import check_trained_weights_fit
from kvpop.train.method import Measures
from kvpop.train.recipe import Recipe
from kvpop.train.resume import SavedRun, plain_settings
from kvpop.train.schedule import Schedule
from kvpop.train.sharding import ShardedStrategy, reshard

_FROZEN_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}
# What an export records of the trainer.
_RECORDED = ("max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val", "num_nodes")


class ScorerTraining(LightningModule):
    """Trains scorers for one model, on the text of a `TextData`.

    Args:
        model: A Hub id, a folder, or a loaded model, which stays as it is.
        tokenizer: By default the one stored under the model's name.
        settings: The keys under `model:` in a config, such as `budget`. `scorer` may be a subclass of `LayerScorer`.
    """

    def __init__(
        self, model: ModelLike, tokenizer: PreTrainedTokenizerBase | None = None, **settings: Any
    ) -> None:
        super().__init__()
        self.source = ModelSource(model, tokenizer)
        if isinstance(settings.get("scorer"), type):
            settings["scorer"] = scorer_name(settings["scorer"])
        check_names(settings, [field.name for field in fields(Recipe) if field.name != "name"])
        self.recipe = Recipe(self.source.name, **settings)
        if ":" in self.recipe.scorer:
            import_scorer(self.recipe.scorer)
        # Checkpoints leave the frozen weights out.
        self.strict_loading = False
        self.config: TrainConfig | None = None
        """The whole run's, unless the Trainer is the user's own."""
        self.resumes = False
        self._validated: list[tuple[float, Measures]] = []

    @classmethod
    def from_config(
        cls,
        config: TrainConfig,
        model: ModelLike | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> "ScorerTraining":
        """Build the module of a run. `model` is the one that the config names, if that is loaded already."""
        settings = asdict(config.model)
        name = settings.pop("name")
        module = cls(name if model is None else model, tokenizer, **settings)
        module.config = config
        # A loaded model may have no name but the config's.
        module.recipe = config.model
        module.resumes = config.resumes is not None
        return module

    @property
    def model(self) -> PreTrainedModel:
        """As it was before training, ready for `kvpop.attach`. One that was only named is loaded now."""
        return self.source.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's."""
        return self.source.tokenizer

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.recipe, self.trainer.max_steps)

    @property
    def data(self) -> TextData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def configure_callbacks(self) -> Callback:
        return CalibrateSlots()

    def configure_model(self) -> None:
        if hasattr(self, "distiller"):
            return
        if self.trainer.precision not in _FROZEN_DTYPES:
            raise KvpopError(
                f"trainer.precision must be 32-true or bf16-mixed; got {self.trainer.precision}."
            )
        if self.trainer.max_steps < 1:
            raise KvpopError(
                "The learning rates follow the steps, and not epochs. Give the Trainer max_steps."
            )
        if not isinstance(self.data, TextData):
            raise KvpopError("Give Trainer.fit the text as datamodule=kvpop.TextData(...).")
        dtype = _FROZEN_DTYPES[self.trainer.precision]
        device = self.trainer.strategy.root_device
        if dtype == torch.bfloat16 and usual_dtype(device) == torch.float16:
            raise KvpopError(
                "This GPU is older than Ampere, and has no bf16. Set trainer.precision to 32-true."
            )
        check_trained_weights_fit(self.recipe, self.source.config)
        # Some strategies make the GPU the default device here. On the host, a seed gives all the same first weights.
        with torch.device("cpu"):
            self.distiller = Distiller(self.recipe, dtype, self.source.loaded)
            if self.recipe.init_from is not None and not self.resumes:
                self.distiller.start_from(self.recipe.init_from)
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.shard(self.distiller, dtype)

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write the scorers as `kvpop.attach` loads them. With several processes, call it in all."""
        if not hasattr(self, "distiller"):
            raise KvpopError(
                "This process has trained nothing. Call Trainer.fit first; if that starts other processes to train in, "
                "give their checkpoint to `kvpop export`."
            )
        checkpoint = {"state_dict": self.trainer.strategy.lightning_module_state_dict()}
        self.on_save_checkpoint(checkpoint)
        if self.trainer.is_global_zero:
            export_checkpoint(checkpoint, Path(folder))
        self.trainer.strategy.barrier()
        return Path(folder)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {name: checkpoint["state_dict"][name] for name in saved_parameters(self)}
        checkpoint["kvpop"] = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "export": self.export_config().model_dump(mode="json"),
            "settings": self._plain_settings(),
            "data": self.data.corpus.fingerprint,
            "scorer_code": self._scorer_code(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        path = Path(self.trainer.ckpt_path or "the checkpoint")
        if self.config is None and path.is_file():
            # A config has read the whole file already.
            check_intact(path)
        saved = SavedRun.of(checkpoint, path)
        saved.check_model(self.distiller.identity)
        saved.check_settings(self._plain_settings())
        saved.check_scorer_code(self._scorer_code(), self.trainer.max_steps)
        self.resumes = True
        same_allocation = saved.export.training["config"]["model"]["allocation"] == self.recipe.allocation
        if same_allocation and self.schedule.calibration_step is not None:
            self.distiller.method.allocate(saved.export.budget.allocation)
        # Lightning counts batches, and the run may go on with another number of them in each step.
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        batches = checkpoint["global_step"] * self.trainer.accumulate_grad_batches
        for counters in (progress["total"], progress["current"]):
            counters.update(dict.fromkeys(counters, batches))
        progress["is_last_batch"] = False

    def export_config(self) -> ExportConfig:
        recipe = self.recipe
        backbone = self.distiller.identity
        if Path(backbone.name).is_dir():
            # Seen from another folder, a relative path could pass for a Hub id.
            backbone = backbone.model_copy(update={"name": str(Path(backbone.name).absolute())})
        return ExportConfig(
            backbone=backbone,
            scorer=self.distiller.scorer.config,
            budget=self.distiller.method.budget,
            tuning=recipe.backbone,
            lora_scale=recipe.lora_alpha / recipe.lora_rank,
            training={"steps": self.global_step, "config": self._recorded_config()},
        )

    def _recorded_config(self) -> dict[str, Any]:
        """Return a config that would train the same scorers, under any Trainer."""
        trainer = {name: getattr(self.trainer, name) for name in _RECORDED}
        return {
            "seed_everything": self.data.seed,
            "model": asdict(self.recipe),
            "data": self.data.settings(),
            "trainer": trainer | {"devices": self.trainer.num_devices},
        }

    def _scorer_code(self) -> str:
        return digest("scorer code", 1, {"code": self.distiller.scorer.code})

    def _plain_settings(self) -> dict[str, Any]:
        if self.config is None:
            return plain_settings(dotted(self._recorded_config()))
        return self.config.plain_settings()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: dict[tuple[str, bool], list[Tensor]] = {}
        for name, weight in self.distiller.named_parameters():
            if weight.requires_grad:
                decays = name.endswith("weight") and weight.ndim > 1
                groups.setdefault((_learning_rate_of(name), decays), []).append(weight)
        return torch.optim.AdamW(
            [
                {"params": weights, "rate": rate, "decays": decays, "stage": None}
                for (rate, decays), weights in groups.items()
            ],
            betas=(0.9, 0.95),
        )

    def on_fit_start(self) -> None:
        tokens = (document.tokens for document in self.data.corpus)
        if notice := self.distiller.method.prepare(tokens, self.trainer.max_steps):
            rank_zero_info(notice)

    def on_train_batch_start(self, batch: TrainingBatch, batch_idx: int) -> None:
        # Set from the step, not by a scheduler with state: a rate given on resuming then takes effect.
        rates = self.schedule.rates(self.global_step)
        stage = self.schedule.stage(self.global_step)
        optimizer = self.trainer.optimizers[0]
        for group in optimizer.param_groups:
            if group["stage"] != stage:
                # The KL's gradients are a hundredth of the score loss's, and Adam would take long to notice.
                optimizer.state.clear()
            group.update(
                stage=stage, lr=rates[group["rate"]], weight_decay=self.recipe.weight_decay * group["decays"]
            )
        self.log_dict({group["rate"]: group["lr"] for group in optimizer.param_groups}, batch_size=1)
        # Lightning's own count for the loggers can slip by one on resuming.
        self.log("step", float(self.global_step), batch_size=1)
        self._started = time.perf_counter()

    def training_step(self, batch: TrainingBatch, batch_idx: int) -> Tensor:
        measures = self.distiller(batch, self.global_step, self.schedule.stage(self.global_step))
        for name, value in measures.items():
            self.log(f"train/{name}", value, prog_bar=name != "loss", sync_dist=True, batch_size=1)
        if not self.trainer.strategy.reduce_boolean_decision(bool(measures["loss"].isfinite())):
            raise KvpopError(NOT_FINITE.format("loss", self.global_step))
        return measures["loss"]

    def on_train_batch_end(self, outputs: Any, batch: TrainingBatch, batch_idx: int) -> None:
        tokens = sum(span.stop - span.start for span in batch.spans)
        speed = tokens / (time.perf_counter() - self._started)
        self.log("tokens_per_second", speed, prog_bar=True, sync_dist=True, reduce_fx="sum", batch_size=1)
        # Lightning validates before a stop that was asked for, but not on reaching max_steps.
        self.trainer.should_stop |= self.global_step == self.trainer.max_steps

    def validation_step(self, weighted: tuple[TrainingBatch, float], batch_idx: int) -> None:
        batch, weight = weighted
        self._validated.append((weight, self.distiller.validate(batch)))

    def on_validation_epoch_end(self) -> None:
        reshard(self.distiller)
        validated = self._validated
        self._validated = []
        self.log("step", float(self.global_step - 1), sync_dist=True)
        names = list(validated[0][1])
        # The leading 1 counts the documents.
        totals = sum(
            weight * torch.stack([measures["kl"].new_ones(()), *measures.values()])
            for weight, measures in validated
        )
        documents, *sums = self.trainer.strategy.reduce(totals, reduce_op="sum")
        for name, total in zip(names, sums, strict=True):
            self.log(f"val/{name}", total / documents, prog_bar=name in ("kl", "recall"), sync_dist=True)


def _learning_rate_of(weight_name: str) -> str:
    if weight_name == "scorer.decay_logit":
        return "decay_lr"
    return "scorer_lr" if weight_name.startswith("scorer.") else "backbone_lr"
