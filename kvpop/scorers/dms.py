"""Dynamic Memory Sparsification (arXiv 2506.05345): a gate on each token, and no hard budget."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvpop.policy import Eviction, ModelShape, PolicyState
from kvpop.scorers.base import Scorer, ScorerConfig, ScorerInputs

_GAIN = 100.0
_OFFSET = 5.0


class DmsScorer(Scorer):
    """The score is minus the gate's logit: a token below 0 is evicted as it leaves the window."""

    eviction = Eviction.GATED

    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__(config, shape)
        self.reads_hidden = True
        self.weight = nn.Parameter(torch.zeros(shape.layers, shape.kv_heads, shape.hidden_size))

    def score(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        assert inputs.hidden is not None
        hidden = functional.rms_norm(inputs.hidden.float(), (self.shape.hidden_size,), eps=1e-6)
        return _OFFSET - _GAIN * torch.einsum("lbtc,lhc->lbht", hidden, self.weight[inputs.layers])
