"""What all scorers share. Weights are stacked over layers and heads, so one matmul serves many."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvpop.errors import KvpopError
from kvpop.policy import Eviction, ModelShape, PolicyState
from kvpop.policy.padding import padded

ScorerKind = Literal["mlp", "mlstm", "streaming", "dms", "own"]
DecayUnit = Literal["token", "budget"]
Lifetime = Literal["linear", "exponential"]
# Its exponential outlasts any text, and still fits a rounded slot's fp32 priority.
HIGHEST_SCORE = 20.0

# A GPU's kernels hold a scorer's hidden layer and memory in registers.
WIDEST_IN_KERNELS = 128
WIDEST_MEMORY_IN_KERNELS = 32


@dataclass(frozen=True)
class ScorerConfig:
    kind: ScorerKind
    width: int = 64
    memory_width: int = 32
    delay: int = 0
    decay: float = 0.999
    decay_step: int = 1
    decay_unit: DecayUnit = "token"
    hidden_state: bool = False
    lifetime: Lifetime = "linear"
    """How a token's stay grows with its score."""
    memory_keys: bool = True
    """Whether the mLSTM reads keys as well as values. The shapes of its weights show it too."""
    own: str = ""
    """For the kind `own`, the name of the user's class."""
    own_scores: tuple[float, ...] = field(default=(), compare=False, repr=False)
    """What that class gives for fixed weights and tokens. It tells the class from others of its name."""
    decay_budget: int | None = field(default=None, compare=False)
    """The budget that `Budget.decay_spans` holds a head's slots against. Without it, the budget in force.

    It is not compared, since scorers of any budget may be the start of another run.
    """

    def describe(self) -> dict[str, Any]:
        """Return what decides the scores, beside the weights, as `digest` takes it."""
        return {
            "kind": self.kind,
            "width": self.width,
            "memory_width": self.memory_width,
            "delay": self.delay,
            "decay": self.decay,
            "decay_step": self.decay_step,
            "decay_unit": self.decay_unit,
            "hidden_state": self.hidden_state,
            "decay_budget": self.decay_budget,
            "lifetime": None if self.lifetime == "linear" else self.lifetime,
        }

    def __post_init__(self) -> None:
        if min(self.width, self.memory_width, self.decay_step, self.delay + 1) < 1 or not 0 < self.decay < 1:
            raise KvpopError(f"A scorer needs positive sizes and a decay between 0 and 1; got {self}.")


class ScorerInputs(NamedTuple):
    """Consecutive tokens of the consecutive `layers`.

    `keys`, `values` and the `lagged` pair (those of `delay` tokens earlier) are `[L, b, H, T, D]`;
    `hidden` is `[L, b, T, hidden_size]`. If rows differ in length, all after their `counts` `[b]` is filler.
    """

    layers: slice
    keys: Tensor
    values: Tensor
    lagged: tuple[Tensor, Tensor] | None = None
    hidden: Tensor | None = None
    counts: Tensor | None = None


class HeadLinear(nn.Module):
    """A linear map of its own for each layer and KV head."""

    def __init__(self, shape: ModelShape, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(
            torch.empty(shape.layers, shape.kv_heads, inputs, outputs).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.zeros(shape.layers, shape.kv_heads, outputs))

    def forward(self, inputs: Tensor, layers: slice) -> Tensor:
        """`[L, b, H, T, inputs]` to `[L, b, H, T, outputs]`."""
        return (
            torch.einsum("lbhti,lhio->lbhto", inputs, self.weight[layers]) + self.bias[layers, None, :, None]
        )


def normed(*vectors: Tensor) -> Tensor:
    """Side by side in fp32, each RMS-normed: the scales of keys and values differ widely between heads."""
    stacked = torch.stack(vectors, dim=-2).float()
    scale = torch.linalg.vector_norm(stacked, dim=-1, keepdim=True).clamp(min=1e-6).reciprocal()
    return stacked.mul_(scale * stacked.shape[-1] ** 0.5).flatten(-2)


class Scorer(nn.Module):
    """Gives each token a priority: a learned score, plus a head's learned preference for newer tokens."""

    eviction = Eviction.RANKED
    reads_vectors = True
    """Whether it needs keys and values."""
    fits_kernels = False
    """Whether `kvpop.scorers.flat` can compute it."""
    code = ""
    """A user's, so that stored results do not outlive an edit."""

    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__()
        self.config = config
        self.shape = shape
        self.reads_hidden = config.hidden_state

    def new_state(self, layers: int, batch: int, device: torch.device) -> PolicyState:
        return {}

    def score(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        """Scores `[L, b, H, T]` of the tokens `delay` places before the inputs. Rebinds `state`'s entries."""
        raise NotImplementedError

    def forward(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        # Always fp32, so that training under autocast and inference keep the same tokens.
        with torch.autocast(inputs.keys.device.type, enabled=False):
            return self.score(inputs, state).double()

    def as_input(self, vectors: Tensor) -> Tensor:
        """Give a layer's keys or values `[..., H, T, D]` the shape that the stacked weights are for."""
        width = self.shape.head_dim if self.reads_vectors else 0
        return padded(vectors[..., :width], self.shape.kv_heads, width)

    def worth(self, scores: Tensor) -> Tensor:
        """Return the part of a priority that does not depend on age.

        Exponentials of low scores are all near 0, so such tokens go oldest first, and the newest of them stay.
        """
        if self.config.lifetime == "linear":
            return scores
        return scores.clamp(max=HIGHEST_SCORE).exp()

    def aging(self, layers: slice, positions: Tensor, spans: Tensor) -> Tensor:
        """What a score gains from its token's position, under decay `spans` `[L, H]`. Broadcasts to `[L, b, H, T]`."""
        return positions.new_zeros((1, 1, 1, 1), dtype=torch.float64)

    def score_sequence(self, layer: int, keys: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
        """Scores `[b, H, S]` of whole sequences `[b, H, S, D]`, without a cache.

        The last `delay` tokens never leave the window, and get 0.
        """
        delay = self.config.delay
        heads, length = keys.shape[1:3]
        keys = self.as_input(keys.detach())[None]
        values = self.as_input(values.detach())[None]
        lagged = (shift(keys, delay), shift(values, delay)) if delay else None
        inputs = ScorerInputs(slice(layer, layer + 1), keys, values, lagged, hidden.detach()[None])
        scores = self(inputs, self.new_state(1, keys.shape[1], keys.device))[0, :, :heads]
        return functional.pad(scores, (0, delay))[..., delay : delay + length]

    def aged(self, scores: Tensor, layer: int, spans: Tensor) -> Tensor:
        """Priorities from the `scores` `[b, H, S]` of whole sequences, under decay `spans` `[H]`."""
        positions = torch.arange(scores.shape[-1], device=scores.device)
        aging = self.aging(slice(layer, layer + 1), positions, spans[None].to(scores.device))
        return self.worth(scores) + aging[0, :, : scores.shape[1]]


class DecayingScorer(Scorer):
    """Adds `-floor(t / n) * log(gamma)`, which ranks tokens as a decay by age would at every query.

    With `decay_unit: budget`, `gamma` is what a score loses over its head's span.
    """

    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__(config, shape)
        logit = math.log(config.decay / (1 - config.decay))
        self.decay_logit = nn.Parameter(torch.full((shape.layers, shape.kv_heads), logit))

    def aging(self, layers: slice, positions: Tensor, spans: Tensor) -> Tensor:
        # Float64: a million tokens in, fp32 could no longer tell two neighbours apart.
        log_decay = functional.logsigmoid(self.decay_logit[layers].double())
        step = self.config.decay_step
        if self.config.decay_unit == "budget":
            log_decay = log_decay * step / spans
        return positions // step * -log_decay[:, None, :, None]


def shift(tokens: Tensor, delay: int) -> Tensor:
    """Move `[..., T, D]` later by `delay` tokens, with zeros in front."""
    return functional.pad(tokens, (0, 0, delay, 0))[..., : tokens.shape[-2], :]
