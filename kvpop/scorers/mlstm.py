"""The stateful scorer: a matrix memory takes in every token, and each token queries it `delay` steps later."""

import torch
from torch import Tensor
from torch.nn import functional

from kvpop.policy import ModelShape, PolicyState
from kvpop.scorers.base import (
    WIDEST_IN_KERNELS,
    WIDEST_MEMORY_IN_KERNELS,
    DecayingScorer,
    HeadLinear,
    ScorerConfig,
    ScorerInputs,
    normed,
)
from kvpop.scorers.mlp import HiddenMlp
from kvpop.scorers.recurrence import Memory, mlstm_chunkwise, mlstm_step


class MlstmScorer(DecayingScorer):
    """An MLP on the token, with what its query reads from the memory added to the hidden layer.

    The hidden state is scored as it arrives, and that one number waits for its token's turn.
    """

    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__(config, shape)
        size = config.memory_width
        read = (1 + config.memory_keys) * shape.head_dim
        self.write = HeadLinear(shape, read, 2 * size + 2)
        self.up = HeadLinear(shape, read, size + config.width)
        self.read = HeadLinear(shape, size, config.width)
        self.down = HeadLinear(shape, config.width, 1)
        self.hidden = HiddenMlp(shape, config.width) if config.hidden_state else None
        self.fits_kernels = config.width <= WIDEST_IN_KERNELS and size <= WIDEST_MEMORY_IN_KERNELS
        with torch.no_grad():
            # The gates start constant, remembering some fifty tokens.
            self.write.weight[..., -2:] = 0
            self.write.bias[..., -1] = 4

    def new_state(self, layers: int, batch: int, device: torch.device) -> PolicyState:
        heads = (layers, batch, self.shape.kv_heads)
        size = self.config.memory_width
        state = Memory.empty(heads, size, size, device)._asdict()
        if self.hidden is not None:
            state["waiting"] = torch.zeros(*heads, self.config.delay, device=device)
        return state

    def score(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        size = self.config.memory_width
        layers = inputs.layers
        used = slice(0 if self.config.memory_keys else 1, None)
        newest = normed(*(inputs.keys, inputs.values)[used])
        judged = newest if inputs.lagged is None else normed(*inputs.lagged[used])
        keys, values, input_gate, forget_gate = self.write(newest, layers).split([size, size, 1, 1], dim=-1)
        queries, features = self.up(judged, layers).split([size, self.config.width], dim=-1)
        if inputs.counts is not None:
            # Filler writes nothing and forgets nothing.
            filler = torch.arange(keys.shape[-2], device=keys.device) >= inputs.counts.view(-1, 1, 1)
            input_gate = input_gate.masked_fill(filler[..., None], -1e30)
            forget_gate = forget_gate.masked_fill(filler[..., None], 1e30)
        recur = mlstm_step if keys.shape[-2] == 1 else mlstm_chunkwise
        recalled, memory = recur(
            queries,
            keys,
            values,
            input_gate[..., 0],
            forget_gate[..., 0],
            Memory(state["matrix"], state["log_scale"]),
        )
        state.update(memory._asdict())
        features = features + self.read(functional.rms_norm(recalled, (size,), eps=1e-4), layers)
        scores = self.down(functional.silu(features), layers).squeeze(-1)
        if self.hidden is None:
            return scores
        queue = torch.cat([state["waiting"], self.hidden(inputs)], dim=-1)
        due, state["waiting"] = queue.split([scores.shape[-1], self.config.delay], dim=-1)
        if inputs.counts is not None:
            newest = inputs.counts.view(-1, 1, 1) + torch.arange(self.config.delay, device=queue.device)
            state["waiting"] = queue.gather(-1, newest.expand_as(state["waiting"]))
        return scores + due
