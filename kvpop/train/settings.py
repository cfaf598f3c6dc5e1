"""The parts of a `Recipe`. Each checks what concerns it alone."""

import math
import re
from dataclasses import dataclass, fields
from typing import Any, Literal

from kvpop.errors import KvpopError
from kvpop.export import Tuning
from kvpop.imports import CLASS_PATH
from kvpop.policy import parse_bytes
from kvpop.scorers import DecayUnit, Lifetime
from kvpop.scorers.own import is_defined

BUILT_IN = ("mlp", "mlstm", "streaming", "dms")


def check_booleans(settings: Any, prefix: str) -> None:
    """Refuse a word for a boolean field, in a dataclass that no parser has checked. Even "false" counts as true."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.type in (bool, bool | int) and isinstance(value, str):
            raise KvpopError(f"{prefix}{field.name} must be True or False, without quotes; got {value!r}.")


class SettingGroup:
    """Gives the parts their checks."""

    def __post_init__(self) -> None:
        pass

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise KvpopError(f"model.{name} must be {wanted}; got {getattr(self, name)}.")

    def _positive(self, *names: str) -> None:
        for name in names:
            self._require(name, 0 < getattr(self, name) < math.inf, "above 0")

    def _not_negative(self, *names: str) -> None:
        for name in names:
            self._require(name, 0 <= getattr(self, name) < math.inf, "0 or more")


@dataclass(frozen=True, kw_only=True)
class SlotSettings(SettingGroup):
    """Which tokens always stay, and how heads share the other slots.

    Args:
        allocation: Share the budget out by what each head needs, or each layer; or give all the same (even).
        calibration_documents: Training documents on which to measure what each head needs.
        sinks: How many of the first tokens always stay.
        window: How many of the newest tokens always stay.
        protect_prompt: Also keep each document's prompt (true), or this many leading tokens.
    """

    allocation: Literal["head", "layer", "even"] = "head"
    calibration_documents: int = 12
    sinks: int = 4
    window: int = 32
    protect_prompt: bool | int = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("calibration_documents")


@dataclass(frozen=True, kw_only=True)
class ScorerSettings(SettingGroup):
    """The network that ranks tokens.

    Args:
        scorer: mlp or mlstm; FILE.py:CLASS for a kvpop.LayerScorer of your own; or streaming or dms, to train
            those baselines.
        hidden_state: Whether the scorer reads the layer's hidden state. The MLP then reads nothing else.
        scorer_width: The width of its hidden layer.
        memory_width: The width of the mLSTM's keys and values.
        memory_keys: Whether the mLSTM reads keys as well as values, which unlike them do not change with position.
        delayed_readout: Whether the mLSTM judges a token as it leaves the window, or as it arrives.
        lifetime: How a token's stay grows with its score. With exponential, a few tokens stay far longer than the
            rest, and so old facts outlast a strong decay.
        decay: Where each head's learned preference for newer tokens starts; nearer 1 is weaker. By default 0.4, or
            0.999 with decay_unit token; with an exponential lifetime, the fourth power of that.
        decay_unit: Whether decay is what a score loses over as many tokens as its head keeps, or over one token.
        decay_step: Tokens for each application of the decay.
        init_from: An export whose scorers training starts from.
    """

    scorer: str = "mlp"
    hidden_state: bool = True
    scorer_width: int = 64
    memory_width: int = 32
    memory_keys: bool = True
    delayed_readout: bool = True
    lifetime: Lifetime = "linear"
    decay: float | None = None
    decay_unit: DecayUnit = "budget"
    decay_step: int = 1
    init_from: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        known = (
            self.scorer in BUILT_IN or is_defined(self.scorer) or bool(re.fullmatch(CLASS_PATH, self.scorer))
        )
        self._require("scorer", known, f"{', '.join(BUILT_IN)}, or FILE.py:CLASS for one of your own")
        self._positive("scorer_width", "memory_width", "decay_step")
        self._require("decay", self.decay is None or 0 < self.decay < 1, "between 0 and 1")


@dataclass(frozen=True, kw_only=True)
class TuningSettings(SettingGroup):
    """What is trained of the model itself.

    Args:
        backbone: What else the KL trains: nothing, a LoRA adapter, or all weights.
        lora_rank: The adapter's rank.
        lora_alpha: The adapter's update is scaled by this over its rank.
        backbone_lr: The peak learning rate of the adapter or the weights.
    """

    backbone: Tuning = "frozen"
    lora_rank: int = 16
    lora_alpha: float = 32.0
    backbone_lr: float = 8e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("lora_rank", "lora_alpha")
        self._not_negative("backbone_lr")


@dataclass(frozen=True, kw_only=True)
class ScoreLossSettings(SettingGroup):
    """The loss that teaches a scorer the attention to come.

    Args:
        loss: Match the order of all tokens (listwise), or each choice of which to evict (boundary).
        target_order: The target is the mean of the future attention (1), or its root mean square (2).
        score_weight: The weight of the score loss; for dms, of evicting too little.
        dms_ramp: The share of the steps over which dms goes from keeping every token to keeping the budget.
        lse: Whether future attention is a share of what the dense model attends to, or of the tokens kept (sparse).
        loss_temperature: Divides priority differences in the boundary loss.
        margin_weight: How much more a decision counts for each nat of the target's margin.
        target_epsilon: Added to the future attention before its logarithm.
    """

    loss: Literal["listwise", "boundary"] = "listwise"
    target_order: float = 2.0
    score_weight: float = 1.0
    dms_ramp: float = 0.5
    lse: Literal["sparse", "dense"] = "dense"
    loss_temperature: float = 1.0
    margin_weight: float = 1.0
    target_epsilon: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("target_order", "loss_temperature", "target_epsilon")
        self._not_negative("score_weight", "margin_weight")
        self._require("dms_ramp", 0 <= self.dms_ramp < 1, "at least 0, and below 1")


@dataclass(frozen=True, kw_only=True)
class KlSettings(SettingGroup):
    """The loss on the model's predictions under eviction.

    Args:
        kl_weight: The weight of the KL to the dense model. At 0 no gradient passes through the backbone.
        kl_stage: With a frozen backbone, the KL trains alone for this share of the steps, after the score loss
            has. With null, both train at every step.
        kl_lr_factor: The peak learning rate of that stage, over scorer_lr.
        kl_top_k: The teacher's likeliest tokens that the KL tells apart; the rest share a bucket.
        gate_temperature: The softness of the gates through which the KL reaches the scorers.
        gate_budget: The gates cover the tokens that this multiple of the budget would keep.
    """

    kl_weight: float = 1.0
    kl_stage: float | None = 0.1
    kl_lr_factor: float = 0.25
    kl_top_k: int = 256
    gate_temperature: float = 0.5
    gate_budget: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("kl_top_k", "gate_temperature")
        self._not_negative("kl_weight", "kl_lr_factor")
        self._require("kl_stage", self.kl_stage is None or 0 < self.kl_stage < 1, "between 0 and 1, or null")
        self._require("gate_budget", 1 <= self.gate_budget < math.inf, "1 or more")


@dataclass(frozen=True, kw_only=True)
class StepSettings(SettingGroup):
    """The optimizer, and what a step saves or recomputes.

    Args:
        scorer_lr: The scorers' peak learning rate.
        warmup_steps: Steps of linear warm-up before the cosine.
        weight_decay: AdamW's weight decay, on matrices only.
        keep_features: A folder that keeps scorer inputs and targets, so that they are computed once.
        keep_features_limit: The most that folder may hold. Documents past it are computed at each use.
        activation_checkpointing: Recompute each layer in the backward pass, to save memory.
    """

    scorer_lr: float = 4e-3
    warmup_steps: int = 20
    weight_decay: float = 1e-4
    keep_features: str | None = None
    keep_features_limit: int | str = "10GB"
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._not_negative("scorer_lr", "warmup_steps", "weight_decay")
        parse_bytes(self.keep_features_limit, "model.keep_features_limit")
