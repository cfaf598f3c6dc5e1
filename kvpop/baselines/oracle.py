"""The paper's training target itself: the ceiling for a scorer of that target with the same slots."""

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.policy import Budget, ModelShape, Policy, Tokens


class Oracle(Policy):
    reads_future = True
    targets: list[Tensor] | None = None
    """For each layer `[1, kv_heads, S]`, from a dense pass over the whole text."""

    def inform(self, targets: list[Tensor] | None, fact: tuple[int, int] | None) -> None:
        self.targets = targets

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        if self.targets is None:
            raise KvpopError("oracle reads the future, so it runs only in `kvpop eval --task kl`.")

    def score(self, tokens: Tokens) -> Tensor:
        assert self.targets is not None
        return self.targets[tokens.layer].to(tokens.keys.device).gather(-1, tokens.positions.long())
