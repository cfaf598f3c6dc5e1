"""The stateless scorers: a token's score depends on that token alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvpop.policy import ModelShape, PolicyState
from kvpop.scorers.base import (
    WIDEST_IN_KERNELS,
    DecayingScorer,
    HeadLinear,
    ScorerConfig,
    ScorerInputs,
    normed,
)


class HiddenMlp(nn.Module):
    """For each layer, one hidden layer on the normed hidden state, and an output for each KV head."""

    def __init__(self, shape: ModelShape, width: int) -> None:
        super().__init__()

        def uniform(inputs: int, outputs: int) -> nn.Parameter:
            bound = inputs**-0.5
            return nn.Parameter(torch.empty(shape.layers, inputs, outputs).uniform_(-bound, bound))

        self.up_weight = uniform(shape.hidden_size, width)
        self.down_weight = uniform(width, shape.kv_heads)
        self.bias = nn.Parameter(torch.zeros(shape.layers, 1, width))

    def forward(self, inputs: ScorerInputs) -> Tensor:
        """`[L, b, H, T]`."""
        hidden = inputs.hidden
        layers = inputs.layers
        assert hidden is not None
        scaled = functional.rms_norm(hidden.float().flatten(1, 2), hidden.shape[-1:], eps=1e-6)
        features = functional.silu(torch.baddbmm(self.bias[layers], scaled, self.up_weight[layers]))
        return (features @ self.down_weight[layers]).unflatten(1, hidden.shape[1:3]).mT


class HiddenScorer(DecayingScorer):
    reads_vectors = False

    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__(config, shape)
        self.hidden = HiddenMlp(shape, config.width)
        self.fits_kernels = config.width <= WIDEST_IN_KERNELS

    def score(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        return self.hidden(inputs)


class MlpScorer(DecayingScorer):
    """The paper's, on the key and the value."""

    fits_kernels = True

    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__(config, shape)
        self.up = HeadLinear(shape, 2 * shape.head_dim, config.width)
        self.down = HeadLinear(shape, config.width, 1)

    def score(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        features = self.up(normed(inputs.keys, inputs.values), inputs.layers)
        return self.down(functional.silu(features), inputs.layers).squeeze(-1)
