"""Random Attention (arXiv 2609.03430): the null that every score must beat."""

import torch
from torch import Tensor

from kvpop.kernels import random_draws, random_lifetimes, random_streams
from kvpop.policy import Budget, LayerRule, ModelShape, Policy, Tokens


class Random(Policy):
    """Keeps the prompt, and at each step evicts one of the rest uniformly, in each layer and head apart.

    A draw depends only on (seed, layer, head, step, token), so chunking and batching change nothing.
    """

    protect_prompt = True

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._streams = [
            random_streams(seed, layer, shape.kv_heads).to(device) for layer in range(shape.layers)
        ]

    @property
    def identity(self) -> str:
        return f"Random(seed={self._seed})"

    def score(self, tokens: Tokens) -> Tensor:
        # No score lasts: the tokens draw anew at every eviction.
        return torch.zeros_like(tokens.positions)

    def lifetimes(self, rule: LayerRule, priorities: Tensor, positions: Tensor, protected: int) -> Tensor:
        streams = self._streams[rule.layer].to(positions.device)
        return random_lifetimes(
            positions, streams, protected, rule.slots, rule.window, rule.expiry(positions)
        )

    def standing(self, layer: int, priorities: Tensor, positions: Tensor, now: Tensor) -> Tensor:
        streams = self._streams[layer].to(positions.device)
        return random_draws(streams[:, None], now, positions.clamp(min=0)).double()
