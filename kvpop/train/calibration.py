"""Calibration: measuring which heads need more slots, and sharing the slots out."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info
from tqdm import tqdm

from kvpop.errors import KvpopError
from kvpop.train.allocate import share_slots
from kvpop.train.damage import budget_grid
from kvpop.train.datamodule import OneByOne, TextData
from kvpop.train.distiller import Distiller
from kvpop.train.losses import NOT_FINITE
from kvpop.train.sharding import reshard


class CalibrateSlots(Callback):
    """Calibrates once the schedule's `calibration_step` has finished, or on resuming after it with no allocation.

    Lightning runs the callbacks that save checkpoints last, so the checkpoint of that step has the allocation.
    """

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step = trainer.global_step
        self._due = module.schedule.calibration_step
        has_allocation = module.distiller.method.budget.allocation is not None
        due_at_once = self._step == self._due and not module.resumes
        self._pending = due_at_once or not has_allocation

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        # Not as training starts, when signals are not yet caught.
        self._calibrate_if_due(trainer, module)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step == self._step:
            return  # Gradients are still accumulating.
        self._step = trainer.global_step
        # A run that was resumed with more steps reaches the calibration again.
        self._pending |= self._step == self._due
        self._calibrate_if_due(trainer, module)

    def _calibrate_if_due(self, trainer: Trainer, module: Any) -> None:
        if self._pending and self._due is not None and self._step >= self._due:
            _calibrate(trainer, module.distiller, module.data)
            self._pending = False


def _calibrate(trainer: Trainer, distiller: Distiller, data: TextData) -> None:
    recipe = distiller.recipe
    documents = data.corpus.shuffled(seed=0).balanced().take(recipe.calibration_documents)
    length = int(documents.lengths.max())
    grid = budget_grid(recipe.even_budget(), length)
    rank_zero_info(f"\nSharing the slots by {recipe.allocation}, from {len(documents)} documents.")

    damages = []
    is_hidden = not trainer.is_global_zero or trainer.progress_bar_callback is None
    batches = tqdm(OneByOne(documents, trainer), "Sharing", unit="document", leave=False, disable=is_hidden)
    for batch, weight in batches:
        with trainer.precision_plugin.forward_context():
            damages.append(weight * distiller.damage(trainer.strategy.batch_to_device(batch), grid))
    damage = trainer.strategy.reduce(torch.stack(damages).sum(0), reduce_op="sum")
    if not damage.isfinite().all():
        raise KvpopError(NOT_FINITE.format("calibration", trainer.global_step))

    by_layer = recipe.allocation == "layer"
    allocation = share_slots(damage, distiller.identity.shape, grid, length, recipe.budget, by_layer)
    distiller.method.allocate(allocation)
    reshard(distiller)
