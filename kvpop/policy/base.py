"""The interface between a policy and the cache."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.policy.allocation import Allocation
from kvpop.policy.budget import Budget
from kvpop.policy.lifetimes import LayerRule
from kvpop.policy.shape import ModelShape

# A policy's memory of a batch of sequences; every tensor is [layers, batch, ...].
PolicyState = dict[str, Tensor]
# One token a step by priority; many at once when the cache is full; or by a gate, with no hard budget.
Eviction = Literal["ranked", "rounds", "gated"]


@dataclass
class Tokens:
    """Tokens of one layer, for a policy to score."""

    layer: int
    keys: Tensor
    """`[batch, kv_heads, tokens, head_dim]`, after RoPE."""
    values: Tensor
    """`[batch, kv_heads, tokens, head_dim]`."""
    positions: Tensor
    """`[batch, kv_heads, tokens]`, counted from each row's first real token."""
    hidden: Tensor | None = None
    """`[batch, tokens, hidden_size]`: the normed input of the layer's attention."""
    lagged: tuple[Tensor, Tensor] | None = None
    """Keys and values from `Policy.delay` tokens earlier, for a policy that has a delay."""


class Policy:
    """Decides which tokens stay. Subclass it and write `score`.

    The class attributes are the defaults that `kvpop.attach` uses for this policy.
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

    eviction: Eviction = "ranked"

    @property
    def identity(self) -> str:
        """Tells one policy from another in a saved cache."""
        return type(self).__name__

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        """Get ready for one model, before any token arrives."""

    def new_state(self, batch: int) -> PolicyState:
        return {}

    def prioritize(self, layers: list[Tokens], state: PolicyState) -> list[Tensor]:
        """Float64 priorities for consecutive layers. Rebinds the entries of `state`; never writes into them."""
        return [self._checked_score(tokens) for tokens in layers]

    def lifetimes(self, rule: LayerRule, priorities: Tensor, positions: Tensor, protected: int) -> Tensor:
        """The first index `[b, H, N]` that no longer sees each of a run of tokens."""
        return rule.top(priorities, positions, protected).ends

    def standing(self, layer: int, priorities: Tensor, positions: Tensor, now: Tensor) -> Tensor:
        """What the held tokens `[b, H, slots]` compete with at position `now` `[b, 1, 1]`."""
        return priorities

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
