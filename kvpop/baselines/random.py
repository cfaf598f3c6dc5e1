"""Random Attention (arXiv 2609.03430): evicting by chance, which every score must beat."""

from typing import Any

import torch
from torch import Tensor

from kvpop.kernels import random_draws, random_streams
from kvpop.policy import Budget, CachedTokens, Eviction, ModelShape, RoundPolicy, Tokens


class Random(RoundPolicy):
    """Keeps the prompt, and evicts uniformly from the rest, in each layer and head apart unless `shared`.

    A draw depends only on (seed, layer, head, step, token), so chunking and batching change nothing.
    """

    protect_prompt = True
    reads_vectors = False

    def __init__(self, interval: int = 1, shared: bool = False) -> None:
        super().__init__(interval)
        self.shared = shared
        # Rounds of one free a slot for each token, so they can take the fast path.
        self.eviction = Eviction.RANKED if interval == 1 else Eviction.ROUNDS

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        super().bind(shape, budget, seed, device)
        self._streams = [
            random_streams(seed, layer, heads.kv_heads).to(device) for layer, heads in enumerate(shape.heads)
        ]
        if self.shared:
            self._streams = [self._streams[0][:1].repeat(heads.kv_heads) for heads in shape.heads]

    def describe(self) -> dict[str, Any]:
        return {"name": "Random", "interval": self.interval, "shared": self.shared, "seed": self.seed}

    def score(self, tokens: Tokens) -> Tensor:
        # No score lasts: the tokens draw anew at every eviction.
        return torch.zeros_like(tokens.positions)

    def streams(self, layer: int) -> Tensor | None:
        return self._streams[layer] if self.eviction.steady else None

    def rate(self, held: CachedTokens) -> Tensor:
        streams = self._streams[held.rule.layer].to(held.positions.device)
        return random_draws(streams[:, None], held.now, held.positions).double()
