"""Random Attention (arXiv 2609.03430): the null that every score must beat."""

import torch
from torch import Tensor

from kvpop.kernels import random_draws, random_lifetimes, random_streams
from kvpop.policy import Budget, Held, LayerRule, ModelShape, RoundPolicy, Tokens


class Random(RoundPolicy):
    """Keeps the prompt, and evicts uniformly from the rest, in each layer and head apart unless `shared`.

    A draw depends only on (seed, layer, head, step, token), so chunking and batching change nothing.
    """

    protect_prompt = True

    def __init__(self, interval: int = 1, shared: bool = False) -> None:
        super().__init__(interval)
        self.shared = shared
        # Rounds of one free a slot for each token, so they can take the fast path.
        self.eviction = "ranked" if interval == 1 else "rounds"

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        super().bind(shape, budget, seed, device)
        self._streams = [
            random_streams(seed, layer, shape.kv_heads).to(device) for layer in range(shape.layers)
        ]
        if self.shared:
            self._streams = [self._streams[0][:1].repeat(shape.kv_heads)] * shape.layers

    @property
    def identity(self) -> str:
        return f"Random(interval={self.interval}, shared={self.shared}, seed={self.seed})"

    def score(self, tokens: Tokens) -> Tensor:
        # No score lasts: the tokens draw anew at every eviction.
        return torch.zeros_like(tokens.positions)

    def lifetimes(self, rule: LayerRule, priorities: Tensor, positions: Tensor, protected: int) -> Tensor:
        streams = self._streams[rule.layer].narrow(0, rule.first_head, positions.shape[1])
        return random_lifetimes(
            positions, streams, protected, rule.slots, rule.window, rule.expiry(positions)
        )

    def standing(self, layer: int, priorities: Tensor, positions: Tensor, now: Tensor) -> Tensor:
        return self._draws(layer, positions.clamp(min=0), now)

    def rate(self, held: Held) -> Tensor:
        return self._draws(held.rule.layer, held.positions, held.now)

    def _draws(self, layer: int, positions: Tensor, now: Tensor | int) -> Tensor:
        return random_draws(self._streams[layer].to(positions.device)[:, None], now, positions).double()
