"""A policy as the engine runs it: trained scorers, a baseline, or a user's `Policy`."""

from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import PagedLayer, Requests
from kvpop.policy.allocation import Allocation
from kvpop.policy.base import Policy, Tokens
from kvpop.policy.budget import Budget
from kvpop.policy.identity import ModelIdentity
from kvpop.policy.padding import stacked_scores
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


class FlatTokens(NamedTuple):
    """One layer's new tokens of all requests, as kernels take them. Tensors are `[T, ...]`, as in `Engine.attend`."""

    layer: int
    paged: PagedLayer
    requests: Requests
    owners: Tensor
    """Each token's row of `requests`, or -1."""
    positions: Tensor
    keys: Tensor
    values: Tensor
    hidden: Tensor
    state: dict[str, Tensor]
    """The layer's part of the policy's state, as views `[pages, ...]`."""


class Evictor:
    """Gives tokens their priorities. `budget` to `allocation` are its defaults for the settings of a cache."""

    budget: int | None = None
    sinks: int = Policy.sinks
    window: int = Policy.window
    protect_prompt: bool | int = False
    allocation: Allocation | None = None

    eviction = Eviction.RANKED
    reads_hidden = False
    """Whether it needs `Tokens.hidden`."""
    reads_vectors = True
    """Whether it needs keys and values. If not, they may come with a width of 0."""
    is_tokenwise = False
    """Whether a priority follows from its token alone. Then all requests' tokens may come as one row."""
    delay: int = 0
    """A token's priority arrives this many tokens after the token does."""

    def describe(self) -> dict[str, Any]:
        """Return its `name` and all else that decides its priorities, as `digest` takes it. Call `bind` first."""
        return {"name": type(self).__name__}

    def contents(self) -> dict[str, str]:
        """Return checksums of what a user's class holds, which no description can list."""
        return {}

    def check_model(self, model: ModelIdentity) -> None:
        """Refuse a model that it was not made for."""

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        """Get ready for one model, before any token arrives."""

    def new_state(self, batch: int) -> PolicyState:
        """Return all zeros, as a blank page is."""
        return {}

    def prioritize(self, layers: list[Tokens], state: PolicyState) -> Tensor:
        """Return finite float64 `[layers, batch, kv_heads, tokens]`, for consecutive layers.

        A layer that has fewer heads than the result takes the first ones.
        It rebinds the entries of `state`, and never writes into them. By default it calls `score` for each layer.
        """
        scores = stacked_scores([self.score(tokens).double() for tokens in layers])
        # Infinities mark protected and free slots, so scores stay finite. NaN ranks last.
        return scores.nan_to_num(nan=torch.finfo(torch.float64).min)

    def has_kernels(self, device: torch.device) -> bool:
        """Say whether `prioritize_flat` serves tokens on this GPU."""
        return False

    def prioritize_flat(self, tokens: FlatTokens) -> Tensor:
        """Do as `prioritize` for each request, but return `[H, T]` in the page's dtype, and write into the state."""
        raise NotImplementedError

    def score(self, tokens: Tokens) -> Tensor:
        """Return `[batch, kv_heads, tokens]` for one layer."""
        raise NotImplementedError

    def streams(self, layer: int) -> Tensor | None:
        """Return each head's `random_streams`, if the tokens draw anew at every eviction in place of a score."""
        return None
