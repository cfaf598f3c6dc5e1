"""The Lightning module."""

import time
from dataclasses import asdict, fields
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from kvpop.data import Batch
from kvpop.errors import KvpopError
from kvpop.export import ExportConfig
from kvpop.train.damage import ladder
from kvpop.train.datamodule import OneByOne
from kvpop.train.distiller import Distiller, Measures
from kvpop.train.recipe import Recipe
from kvpop.train.schedule import Schedule
from kvpop.train.sharding import ShardedStrategy
from kvpop.train.sharing import share_slots

_FROZEN_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}
_DECIDING = ("max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val", "num_nodes")
_NOT_FINITE = "The {} is not finite at step {}. Lower the learning rate, and resume from the last checkpoint."


class ScorerTraining(LightningModule):
    """Trains scorers for one model."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.recipe = Recipe(**settings)
        # Checkpoints leave the frozen weights out.
        self.strict_loading = False
        self.resumed: ExportConfig | None = None
        """What the checkpoint that this run continues says of itself."""
        self._validated: list[tuple[float, Measures]] = []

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
        dtype = _FROZEN_DTYPES[self.trainer.precision]
        self.distiller = Distiller(self.recipe, dtype)
        if self.resumed is None:
            if self.recipe.init_from is not None:
                self.distiller.start_from(self.recipe.init_from)
        elif self.resumed.backbone.fingerprint != self.distiller.backbone.fingerprint:
            raise KvpopError(
                f"The checkpoint was trained for {self.resumed.backbone}, and model.name is now "
                f"{self.distiller.backbone}. Resume with the same weights, or start a new run."
            )
        elif (
            self.schedule.calibration is not None
            and self.resumed.training["config"]["model"]["allocation"] == self.recipe.allocation
        ):
            self.distiller.allocate(self.resumed.budget.allocation)
        self._uncalibrated = self.distiller.budget.allocation is None
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.shard(self.distiller, dtype)

    def export_config(self) -> ExportConfig:
        recipe, data = self.recipe, self.trainer.datamodule  # type: ignore[attr-defined]
        return ExportConfig(
            backbone=self.distiller.backbone,
            scorer=recipe.scorer_config(),
            budget=self.distiller.budget,
            tuning=recipe.backbone,
            lora_scale=recipe.lora_alpha / recipe.lora_rank,
            training={
                "steps": self.global_step,
                "config": {
                    "seed_everything": data.seed,
                    "model": asdict(recipe),
                    "data": {field.name: getattr(data, field.name) for field in fields(data)},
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
        if self.distiller.store is not None:
            corpus = self.trainer.datamodule.corpus  # type: ignore[attr-defined]
            rank_zero_info(self.distiller.store.plan(document.tokens for document in corpus))

    def on_train_start(self) -> None:
        self._calibrate_if_due(self.global_step, fresh=self.resumed is None)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Set from the step, not by a scheduler with state: a rate given on resuming then takes effect.
        rates, stage = self.schedule.rates(self.global_step), self.schedule.stage(self.global_step)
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
        self._calibrate_if_due(finished, fresh=True)

    def _calibrate_if_due(self, step: int, fresh: bool) -> None:
        due = self.schedule.calibration
        if due is None or step < due or not (self._uncalibrated or (fresh and step == due)):
            return
        trainer, recipe, data = self.trainer, self.recipe, self.trainer.datamodule  # type: ignore[attr-defined]
        documents = data.corpus.shuffled(seed=0).balanced().take(recipe.calibration_documents)
        length = int(documents.lengths.max())
        rank_zero_info(f"\nSharing the slots by {recipe.allocation}, from {len(documents)} documents.")
        rungs, damages = ladder(recipe.limits(), length), []
        for batch, weight in OneByOne(documents, trainer):
            with trainer.precision_plugin.forward_context():
                damages.append(
                    weight * self.distiller(trainer.strategy.batch_to_device(batch), job=rungs)["damage"]
                )
        damage = trainer.strategy.reduce(torch.stack(damages).sum(0), reduce_op="sum")
        if not damage.isfinite().all():
            raise KvpopError(_NOT_FINITE.format("calibration", step))
        shape, by_layer = self.distiller.backbone.shape, recipe.allocation == "layer"
        self.distiller.allocate(share_slots(damage, shape, rungs, length, recipe.budget, by_layer))
        self._uncalibrated = False
        self._reshard()

    def _reshard(self) -> None:
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.reshard()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        measures = self.distiller(batch, self.global_step, self.schedule.stage(self.global_step))
        for name, value in measures.items():
            self.log(f"train/{name}", value, prog_bar=name != "loss", sync_dist=True, batch_size=1)
        if not self.trainer.strategy.reduce_boolean_decision(bool(measures["loss"].isfinite())):
            raise KvpopError(_NOT_FINITE.format("loss", self.global_step))
        return measures["loss"]

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        tokens = sum(span.stop - span.start for span in batch.spans)
        speed = tokens / (time.perf_counter() - self._started)
        self.log("tokens_per_second", speed, prog_bar=True, sync_dist=True, reduce_fx="sum", batch_size=1)
        # Lightning validates before a stop that was asked for, but not on reaching max_steps.
        self.trainer.should_stop |= self.global_step == self.trainer.max_steps

    def validation_step(self, weighted: tuple[Batch, float], batch_idx: int) -> None:
        batch, weight = weighted
        self._validated.append((weight, self.distiller(batch, job="validate")))

    def on_validation_epoch_end(self) -> None:
        self._reshard()
        validated, self._validated = self._validated, []
        self.log("step", float(self.global_step - 1), sync_dist=True)
        names = list(validated[0][1])
        totals = sum(weight * torch.stack([m["kl"].new_ones(()), *m.values()]) for weight, m in validated)
        documents, *sums = self.trainer.strategy.reduce(totals, reduce_op="sum")
        for name, total in zip(names, sums, strict=True):
            self.log(f"val/{name}", total / documents, prog_bar=name in ("kl", "recall"), sync_dist=True)
