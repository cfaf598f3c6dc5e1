"""The settings under `model:` in a training config."""

from dataclasses import dataclass
from typing import Any

from kvpop.errors import check_choices
from kvpop.policy import Budget
from kvpop.scorers import ScorerConfig
from kvpop.train.settings import (
    BUILT_IN,
    KlSettings,
    ScoreLossSettings,
    ScorerSettings,
    SlotSettings,
    StepSettings,
    TuningSettings,
    check_booleans,
)

_DECAYS = {"budget": 0.4, "token": 0.999}
_DECAY_POWERS = {"linear": 1, "exponential": 4}


@dataclass(frozen=True)
class ModelSettings:
    """What is trained for.

    Args:
        name: The model: a Hub id, a folder, or tiny:FAMILY for a small random one.
        budget: How many tokens each attention head keeps, on average.
    """

    name: str
    budget: int = 256


# A dataclass lists its last base's fields first.
@dataclass(frozen=True)
class Recipe(
    StepSettings, KlSettings, ScoreLossSettings, TuningSettings, ScorerSettings, SlotSettings, ModelSettings
):
    """What to train, and how."""

    def __post_init__(self) -> None:
        check_choices(self, "model.")
        check_booleans(self, "model.")
        super().__post_init__()
        self.even_budget()
        self._require(
            "kl_weight", self.kl_weight > 0 or self.score_weight > 0, "above 0 when score_weight is 0"
        )
        if self.backbone != "frozen" or not self.ranks_tokens:
            self._require("kl_weight", self.kl_weight > 0, "above 0 to train a backbone or dms")
        if self.scorer == "streaming":
            self._require("backbone", self.backbone != "frozen", "lora or full, as streaming has no weights")
        if not self.ranks_tokens:
            self._require("lifetime", self.lifetime == "linear", f"linear, as {self.scorer} ranks no tokens")
        if self.keep_features is not None:
            reason = "with keep_features, which stores what no scorer changes and skips the backbone"
            staged = (
                self.kl_stage is not None and self.soft_gates and self.ranks_tokens and self.score_weight > 0
            )
            self._require(
                "kl_weight", self.kl_weight == 0 or staged, f"0, or the KL a stage of its own, {reason}"
            )
            self._require("lse", self.lse == "dense", f"dense {reason}")

    @property
    def ranks_tokens(self) -> bool:
        """Whether there is a scorer that learns the attention target."""
        return self.scorer not in ("streaming", "dms")

    @property
    def soft_gates(self) -> bool:
        """Whether the KL reaches the scorers. A trained backbone sees the hard pass, as in the paper."""
        return self.kl_weight > 0 and self.backbone == "frozen"

    def even_budget(self) -> Budget:
        """Return the budget before calibration, when all heads have the same slots."""
        return Budget(self.budget, self.sinks, self.window, self.protect_prompt)

    def scorer_config(self) -> ScorerConfig:
        delay = self.window - 1 if self.scorer == "mlstm" and self.delayed_readout else 0
        kind: Any = self.scorer if self.scorer in BUILT_IN else "own"
        return ScorerConfig(
            kind,
            self.scorer_width,
            self.memory_width,
            delay,
            self.decay or _DECAYS[self.decay_unit] ** _DECAY_POWERS[self.lifetime],
            self.decay_step,
            self.decay_unit,
            hidden_state=self.hidden_state and self.ranks_tokens,
            lifetime=self.lifetime,
            memory_keys=self.memory_keys or self.scorer != "mlstm",
            own=self.scorer.rpartition(":")[2] if kind == "own" else "",
            decay_budget=self.budget,
        )
