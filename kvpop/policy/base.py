"""The interface between a policy and the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.policy.allocation import Allocation
from kvpop.policy.budget import Budget
from kvpop.policy.identity import ModelIdentity
from kvpop.policy.shape import ModelShape

# A policy's memory of a batch of sequences; every tensor is [layers, batch, ...].
PolicyState = dict[str, Tensor]


class Eviction(StrEnum):
    """When tokens go, and what follows from it."""

    RANKED = "ranked"
    """One a step, by priority."""
    ROUNDS = "rounds"
    """Many at once, when the cache is full."""
    GATED = "gated"
    """Whenever a gate says so."""

    @property
    def bounded(self) -> bool:
        """Whether a sequence's size is known before its first token."""
        return self is not Eviction.GATED

    @property
    def steady(self) -> bool:
        """Whether all steps do the same work, so that they can be compiled and their slots quantized."""
        return self is Eviction.RANKED

    @property
    def whole_layers(self) -> bool:
        """Whether it frees slots in all of a layer's heads at once, so that they must be alike and in one place."""
        return self is Eviction.ROUNDS


@dataclass
class Tokens:
    """Tokens of one layer, for a policy to score."""

    layer: int
    """Its number, from 0."""
    keys: Tensor
    """`[batch, kv_heads, tokens, head_dim]`, after RoPE, whose positions start again at the trained length."""
    values: Tensor
    """`[batch, kv_heads, tokens, head_dim]`."""
    positions: Tensor
    """`[batch, kv_heads, tokens]`, counted from each row's first real token."""
    hidden: Tensor | None = None
    """`[batch, tokens, hidden_size]`: the normed input of the layer's attention."""
    lagged: tuple[Tensor, Tensor] | None = None
    """Keys and values from `Policy.delay` tokens earlier, for a policy that has a delay."""
    counts: Tensor | None = None
    """`[batch]`, where rows differ in length: after so many tokens a row is filler, whose scores are not used."""


class Policy:
    """Decides which tokens stay. Subclass it and write `score`.

    The class attributes `budget`, `sinks`, `window` and `protect_prompt` are its defaults in `kvpop.attach`.
    """

    budget: int | None = None
    sinks: int = 4
    window: int = 32
    protect_prompt: bool | int = False
    allocation: Allocation | None = None
    delay: int = 0
    """A token's priority arrives this many tokens after the token does."""

    def score(self, tokens: Tokens) -> Tensor:
        """Return `[batch, kv_heads, tokens]`, once for each token. The lowest score is evicted first."""
        raise NotImplementedError(f"{type(self).__name__} must define score(self, tokens).")

    # The rest is the cache's side, which the built-in policies extend.

    eviction = Eviction.RANKED
    reads_future = False
    """Whether `inform` must give it the training target of the whole text."""
    reads_fact = False
    """Whether `inform` must tell it where a probe's fact is."""
    observer: Callable[[int, Tensor, Tensor], None] | None = None
    """Told of a chunk's evictions: the layer, positions `[b, H, n]` (-1 for none), and the position of each end."""

    @property
    def identity(self) -> str:
        """Tells one policy from another in a saved cache."""
        return type(self).__name__

    def inform(self, targets: list[Tensor] | None, fact: tuple[int, int] | None) -> None:
        """Take from an evaluation what only its task knows."""

    def check_model(self, model: ModelIdentity) -> None:
        """Refuse a model that it was not made for."""

    def as_first_released(self) -> "Policy":
        """What its name meant when a cache of version 1 was saved."""
        return self

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        """Get ready for one model, before any token arrives."""

    def new_state(self, batch: int) -> PolicyState:
        """All zeros, as a blank page is."""
        return {}

    def prioritize(self, layers: list[Tokens], state: PolicyState) -> Tensor:
        """Finite float64 `[layers, batch, kv_heads, tokens]`, for consecutive layers.

        Rebinds the entries of `state`; never writes into them.
        """
        return torch.stack([self._checked_score(tokens) for tokens in layers])

    def streams(self, layer: int) -> Tensor | None:
        """Each head's `random_streams`, if the tokens draw anew at every eviction in place of a score."""
        return None

    def _checked_score(self, tokens: Tokens) -> Tensor:
        scores = self.score(tokens)
        if not isinstance(scores, Tensor) or scores.shape != tokens.positions.shape:
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise KvpopError(
                f"{type(self).__name__}.score must return a tensor of [batch, kv_heads, tokens] = "
                f"{list(tokens.positions.shape)}; got {got}."
            )
        # Infinities mark protected and free slots, so scores stay finite. NaN ranks last.
        return scores.double().nan_to_num(nan=torch.finfo(torch.float64).min)
