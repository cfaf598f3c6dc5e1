"""What happens at which step: the stages, their learning rates, and the calibration."""

import math
from dataclasses import dataclass
from typing import Literal

from kvpop.train.recipe import Recipe

# The score loss alone, the KL alone, or both.
Stage = Literal["score", "kl", "joint"]
# A head's decay is one number that must move far, and only the KL can tell it where to.
_DECAY_SPEED = 40


@dataclass(frozen=True)
class Schedule:
    """Says what happens after so many finished steps."""

    recipe: Recipe
    max_steps: int

    @property
    def kl_start(self) -> int | None:
        """The first step of the KL stage, in a run that has one."""
        recipe = self.recipe
        if recipe.kl_stage is None or not (recipe.soft_gates and recipe.ranks_tokens):
            return None
        return self.max_steps - math.ceil(recipe.kl_stage * self.max_steps) if recipe.score_weight else 0

    @property
    def calibration_step(self) -> int | None:
        """When the slots are shared out: once the scorers can rank, and before the KL tunes them to their slots."""
        recipe = self.recipe
        if recipe.allocation == "even" or not recipe.ranks_tokens:
            return None
        if not recipe.score_weight:
            return 0
        if not recipe.kl_weight:
            return self.max_steps
        return self.max_steps // 2 if self.kl_start is None else self.kl_start

    def stage(self, step: int) -> Stage:
        if self.kl_start is not None:
            return "kl" if step >= self.kl_start else "score"
        return "joint" if self.recipe.kl_weight else "score"

    def rates(self, step: int) -> dict[str, float]:
        """Return the learning rates. Each stage warms up and follows a cosine of its own."""
        recipe = self.recipe
        start = self.kl_start
        if start is not None and step >= start:
            steps = self.max_steps - start
            factor = warmup_cosine(step - start, min(recipe.warmup_steps, steps // 10), steps)
            rate = factor * recipe.kl_lr_factor * recipe.scorer_lr
            return {"scorer_lr": rate, "decay_lr": rate * _DECAY_SPEED}
        factor = warmup_cosine(step, recipe.warmup_steps, start or self.max_steps)
        rate = factor * recipe.scorer_lr
        return {"scorer_lr": rate, "decay_lr": rate, "backbone_lr": factor * recipe.backbone_lr}


def warmup_cosine(step: int, warmup_steps: int, max_steps: int) -> float:
    """Return the share of the peak learning rate that the step after `step` finished ones uses."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps) / max(1, max_steps - warmup_steps))) / 2
