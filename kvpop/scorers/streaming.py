"""No scorer at all: newest first. Training the backbone under it gives StreamingLLM+."""

import torch
from torch import Tensor

from kvpop.policy import PolicyState
from kvpop.scorers.base import Scorer, ScorerInputs


class StreamingScorer(Scorer):
    def score(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        # Ties go to the newer token.
        return torch.zeros(inputs.keys.shape[:-1], device=inputs.keys.device)
