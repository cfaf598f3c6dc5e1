"""The Lightning module."""

import os
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpop.data import TrainingBatch
from kvpop.errors import KvpopError, check_names
from kvpop.export import ExportConfig
from kvpop.hf.models import usual_dtype
from kvpop.hf.source import ModelLike, ModelSource
from kvpop.scorers.own import import_scorer, scorer_name
from kvpop.train.allocate import share_slots
from kvpop.train.checkpoint import FORMAT, FORMAT_VERSION, check_intact, export_checkpoint, saved_parameters
from kvpop.train.damage import ladder
from kvpop.train.datamodule import OneByOne, TextData
from kvpop.train.distiller import Distiller
from kvpop.train.method import Measures
from kvpop.train.recipe import Recipe
from kvpop.train.resume import check_settings, plain_settings
from kvpop.train.schedule import Schedule
from kvpop.train.sharding import ShardedStrategy

_FROZEN_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}
_DECIDING = ("max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val", "num_nodes")
_NOT_FINITE = "The {} is not finite at step {}. Lower the learning rate, and resume from the last checkpoint."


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
        check_names(settings, [field.name for field in fields(Recipe)][1:])
        self.recipe = Recipe(self.source.name, **settings)
        if ":" in self.recipe.scorer:
            import_scorer(self.recipe.scorer)
        # Checkpoints leave the frozen weights out.
        self.strict_loading = False
        self.settings: dict[str, Any] | None = None
        """All of the run's, by dotted name, if they came from a config."""
        self.resumes = False
        self._validated: list[tuple[float, Measures]] = []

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
        if not isinstance(self.trainer.datamodule, TextData):  # type: ignore[attr-defined]
            raise KvpopError("Give Trainer.fit the text as datamodule=kvpop.TextData(...).")
        dtype = _FROZEN_DTYPES[self.trainer.precision]
        device = self.trainer.strategy.root_device
        if dtype == torch.bfloat16 and usual_dtype(device) == torch.float16:
            raise KvpopError(
                "This GPU is older than Ampere, and has no bf16. Set trainer.precision to 32-true."
            )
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
        config = self.export_config()
        checkpoint["state_dict"] = {name: checkpoint["state_dict"][name] for name in saved_parameters(self)}
        checkpoint["kvpop"] = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "export": config.model_dump(mode="json"),
            "settings": self.settings or plain_settings(config.training["config"]),
            "data": self.trainer.datamodule.corpus.fingerprint,  # type: ignore[attr-defined]
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = ExportConfig.model_validate(checkpoint["kvpop"]["export"])
        self.resumes = True
        if reason := saved.backbone.incompatibility(self.distiller.identity):
            raise KvpopError(
                f"The checkpoint was trained for {saved.backbone}, and model.name is now "
                f"{self.distiller.identity}: {reason}. Resume with the same weights, or start a new run."
            )
        if self.settings is None:
            # `kvpop fit` has done both already.
            if (path := Path(self.trainer.ckpt_path or "")).is_file():
                check_intact(path)
            own = plain_settings(self.export_config().training["config"])
            check_settings(checkpoint, Path(self.trainer.ckpt_path or "the checkpoint"), own)
        alike = saved.training["config"]["model"]["allocation"] == self.recipe.allocation
        if alike and self.schedule.sharing_step is not None:
            self.distiller.method.allocate(saved.budget.allocation)
        # Lightning counts batches, and the run may go on with another number of them in each step.
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        batches = checkpoint["global_step"] * self.trainer.accumulate_grad_batches
        for counters in (progress["total"], progress["current"]):
            counters.update(dict.fromkeys(counters, batches))
        progress["is_last_batch"] = False

    def export_config(self) -> ExportConfig:
        recipe, data = self.recipe, self.trainer.datamodule  # type: ignore[attr-defined]
        return ExportConfig(
            backbone=self.distiller.identity,
            scorer=recipe.scorer_config(),
            budget=self.distiller.method.budget,
            tuning=recipe.backbone,
            lora_scale=recipe.lora_alpha / recipe.lora_rank,
            training={
                "steps": self.global_step,
                "config": {
                    "seed_everything": data.seed,
                    "model": asdict(recipe),
                    "data": data.settings(),
                    "trainer": {name: getattr(self.trainer, name) for name in _DECIDING}
                    | {"devices": self.trainer.num_devices},
                },
            },
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: dict[tuple[str, bool], list[Tensor]] = {}
        for name, weight in self.distiller.named_parameters():
            if weight.requires_grad:
                rate = "scorer_lr" if name.startswith("scorer.") else "backbone_lr"
                rate = "decay_lr" if name == "scorer.decay_logit" else rate
                groups.setdefault((rate, name.endswith("weight") and weight.ndim > 1), []).append(weight)
        return torch.optim.AdamW(
            [
                {"params": weights, "rate": rate, "decays": decays, "stage": None}
                for (rate, decays), weights in groups.items()
            ],
            betas=(0.9, 0.95),
        )

    def on_fit_start(self) -> None:
        corpus = self.trainer.datamodule.corpus  # type: ignore[attr-defined]
        tokens = (document.tokens for document in corpus)
        if news := self.distiller.method.prepare(tokens, self.trainer.max_steps):
            rank_zero_info(news)

    def on_train_start(self) -> None:
        self._unshared = self.distiller.method.budget.allocation is None
        self._share_if_due(self.global_step, fresh=not self.resumes)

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

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        finished = self.global_step + 1
        super().optimizer_step(*args, **kwargs)
        # Here, so that a checkpoint of this step has the allocation.
        self._share_if_due(finished, fresh=True)

    def _share_if_due(self, step: int, fresh: bool) -> None:
        due = self.schedule.sharing_step
        if due is None or step < due or not (self._unshared or (fresh and step == due)):
            return
        trainer, recipe, data = self.trainer, self.recipe, self.trainer.datamodule  # type: ignore[attr-defined]
        documents = data.corpus.shuffled(seed=0).balanced().take(recipe.calibration_documents)
        length = int(documents.lengths.max())
        rank_zero_info(f"\nSharing the slots by {recipe.allocation}, from {len(documents)} documents.")
        rungs = ladder(recipe.limits(), length)
        damages = []
        for batch, weight in OneByOne(documents, trainer):
            with trainer.precision_plugin.forward_context():
                damages.append(
                    weight * self.distiller(trainer.strategy.batch_to_device(batch), job=rungs)["damage"]
                )
        damage = trainer.strategy.reduce(torch.stack(damages).sum(0), reduce_op="sum")
        if not damage.isfinite().all():
            raise KvpopError(_NOT_FINITE.format("calibration", step))
        shape = self.distiller.identity.shape
        by_layer = recipe.allocation == "layer"
        self.distiller.method.allocate(share_slots(damage, shape, rungs, length, recipe.budget, by_layer))
        self._unshared = False
        self._reshard()

    def _reshard(self) -> None:
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.reshard()

    def training_step(self, batch: TrainingBatch, batch_idx: int) -> Tensor:
        measures = self.distiller(batch, self.global_step, self.schedule.stage(self.global_step))
        for name, value in measures.items():
            self.log(f"train/{name}", value, prog_bar=name != "loss", sync_dist=True, batch_size=1)
        if not self.trainer.strategy.reduce_boolean_decision(bool(measures["loss"].isfinite())):
            raise KvpopError(_NOT_FINITE.format("loss", self.global_step))
        return measures["loss"]

    def on_train_batch_end(self, outputs: Any, batch: TrainingBatch, batch_idx: int) -> None:
        tokens = sum(span.stop - span.start for span in batch.spans)
        speed = tokens / (time.perf_counter() - self._started)
        self.log("tokens_per_second", speed, prog_bar=True, sync_dist=True, reduce_fx="sum", batch_size=1)
        # Lightning validates before a stop that was asked for, but not on reaching max_steps.
        self.trainer.should_stop |= self.global_step == self.trainer.max_steps

    def validation_step(self, weighted: tuple[TrainingBatch, float], batch_idx: int) -> None:
        batch, weight = weighted
        self._validated.append((weight, self.distiller(batch, job="validate")))

    def on_validation_epoch_end(self) -> None:
        self._reshard()
        validated = self._validated
        self._validated = []
        self.log("step", float(self.global_step - 1), sync_dist=True)
        names = list(validated[0][1])
        totals = sum(weight * torch.stack([m["kl"].new_ones(()), *m.values()]) for weight, m in validated)
        documents, *sums = self.trainer.strategy.reduce(totals, reduce_op="sum")
        for name, total in zip(names, sums, strict=True):
            self.log(f"val/{name}", total / documents, prog_bar=name in ("kl", "recall"), sync_dist=True)
