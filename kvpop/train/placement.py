"""Where a run trains: what kvpop changes in the trainer's devices, strategy and cluster."""

from typing import Any

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

from kvpop.errors import KvpopError
from kvpop.train.recipe import Recipe
from kvpop.train.sharding import ShardedStrategy


def placement(given: Any, recipe: Recipe) -> dict[str, Any]:
    """Arguments for the trainer, in place of those `given` under `trainer:`."""
    changes: dict[str, Any] = {}
    if given.accelerator == "auto" and not torch.cuda.is_available():
        # Lightning would take Apple's GPU, for which there are no kernels.
        changes["accelerator"] = "cpu"
    if given.strategy == "fsdp2":
        if recipe.keep_features:
            raise KvpopError("model.keep_features skips the backbone, so there is nothing to shard. Use ddp.")
        changes["strategy"] = ShardedStrategy()
    elif isinstance(given.strategy, ModelParallelStrategy) or any(
        name in str(given.strategy).lower() for name in ("fsdp", "deepspeed")
    ):
        raise KvpopError(
            "For several devices, trainer.strategy is ddp or fsdp2. "
            "The latter is Lightning's ModelParallelStrategy, with every rank data-parallel."
        )
    if given.plugins is None and SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        # Lightning's own requeueing saves in the middle of a step, and resumes without our checks.
        changes["plugins"] = SLURMEnvironment(auto_requeue=False)
    return changes
