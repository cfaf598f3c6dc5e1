"""The stateless scorer: a token's score depends on its key and value alone."""

from torch import Tensor
from torch.nn import functional

from kvpop.policy import ModelShape, PolicyState
from kvpop.scorers.base import DecayingScorer, HeadLinear, ScorerConfig, ScorerInputs, normed_pair


class MlpScorer(DecayingScorer):
    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__(config, shape)
        self.up = HeadLinear(shape, 2 * shape.head_dim, config.width)
        self.down = HeadLinear(shape, config.width, 1)

    def score(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        features = self.up(normed_pair(inputs.keys, inputs.values), inputs.layers)
        return self.down(functional.silu(features), inputs.layers).squeeze(-1)
