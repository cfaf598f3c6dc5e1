"""The Lightning module."""

import math
import time
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from kvpop.data import Batch
from kvpop.errors import KvpopError
from kvpop.export import ExportConfig
from kvpop.train.distiller import Distiller, Measures
from kvpop.train.recipe import Recipe
from kvpop.train.sharding import ShardedStrategy

_FROZEN_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}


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
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.shard(self.distiller, dtype)

    def export_config(self) -> ExportConfig:
        recipe = self.recipe
        return ExportConfig(
            backbone=self.distiller.backbone,
            scorer=recipe.scorer_config(),
            budget=recipe.limits(),
            tuning=recipe.backbone,
            lora_scale=recipe.lora_alpha / recipe.lora_rank,
            training={"steps": self.global_step, **asdict(recipe)},
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: dict[tuple[str, bool], list[Tensor]] = {}
        for name, weight in self.distiller.named_parameters():
            if weight.requires_grad:
                rate = "scorer_lr" if name.startswith("scorer.") else "backbone_lr"
                groups.setdefault((rate, name.endswith("weight") and weight.ndim > 1), []).append(weight)
        return torch.optim.AdamW(
            [
                {"params": weights, "rate": rate, "decays": decays}
                for (rate, decays), weights in groups.items()
            ],
            betas=(0.9, 0.95),
        )

    def on_fit_start(self) -> None:
        if self.distiller.store is not None:
            corpus = self.trainer.datamodule.corpus  # type: ignore[attr-defined]
            rank_zero_info(self.distiller.store.plan(document.tokens for document in corpus))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Set from the step, not by a scheduler with state: a rate given on resuming then takes effect.
        factor = warmup_cosine(self.global_step, self.recipe.warmup_steps, self.trainer.max_steps)
        groups = self.trainer.optimizers[0].param_groups
        for group in groups:
            group["lr"] = factor * getattr(self.recipe, group["rate"])
            group["weight_decay"] = self.recipe.weight_decay * group["decays"]
        self.log_dict({group["rate"]: group["lr"] for group in groups}, batch_size=1)
        # Lightning's own count for the loggers can slip by one on resuming.
        self.log("step", float(self.global_step), batch_size=1)
        self._started = time.perf_counter()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        measures = self.distiller(batch, self.global_step)
        for name, value in measures.items():
            self.log(f"train/{name}", value, prog_bar=name != "loss", sync_dist=True, batch_size=1)
        if not self.trainer.strategy.reduce_boolean_decision(bool(measures["loss"].isfinite())):
            raise KvpopError(
                f"The loss is not finite at step {self.global_step}. Lower the learning rate, and resume from "
                "the last checkpoint."
            )
        return measures["loss"]

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        tokens = sum(span.stop - span.start for span in batch.spans)
        speed = tokens / (time.perf_counter() - self._started)
        self.log("tokens_per_second", speed, prog_bar=True, sync_dist=True, reduce_fx="sum", batch_size=1)
        # Lightning validates before a stop that was asked for, but not on reaching max_steps.
        self.trainer.should_stop |= self.global_step == self.trainer.max_steps

    def validation_step(self, weighted: tuple[Batch, float], batch_idx: int) -> None:
        batch, weight = weighted
        self._validated.append((weight, self.distiller(batch, validate=True)))

    def on_validation_epoch_end(self) -> None:
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.reshard()
        validated, self._validated = self._validated, []
        self.log("step", float(self.global_step - 1), sync_dist=True)
        names = list(validated[0][1])
        totals = sum(weight * torch.stack([m["kl"].new_ones(()), *m.values()]) for weight, m in validated)
        documents, *sums = self.trainer.strategy.reduce(totals, reduce_op="sum")
        for name, total in zip(names, sums, strict=True):
            self.log(f"val/{name}", total / documents, prog_bar=name in ("kl", "recall"), sync_dist=True)


def warmup_cosine(step: int, warmup_steps: int, max_steps: int) -> float:
    """The share of the peak learning rate that the step after `step` finished ones uses."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps) / max(1, max_steps - warmup_steps))) / 2
