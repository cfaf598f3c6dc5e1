"""A hybrid model's linear layers. They keep no tokens, only a state of fixed size, and run on the model's own code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

# transformers 5.27 renamed the argument, and still accepts the old name.
CACHE_ARGUMENTS = ("cache", "past_key_values")

# Runs one layer on hidden states `[b, T, C]` without padding. It updates the rows' `LinearState`, if given theirs.
Run = Callable[[Tensor, Sequence[Tensor]], Tensor]
# (the layer's number among the linear ones, how to run it, its input) to its output.
Recur = Callable[[int, Run, Tensor], Tensor]


def cache_argument_in(kwargs: dict[str, Any]) -> str:
    """The name under which a layer was given its cache. Before transformers 5.27, Mamba blocks had their own."""
    return next(name for name in (*CACHE_ARGUMENTS, "cache_params") if name in kwargs)


def from_the_start(_: int, run: Run, hidden: Tensor) -> Tensor:
    """A `Recur` for whole sequences."""
    return run(hidden, ())


def continuing(states: Sequence[Tensor], real: Tensor, layer: int, run: Run, hidden: Tensor) -> Tensor:
    """A `Recur` once given `states`, each `[b, layers, ...]`, and which tokens are `real` `[b, T]`."""
    if real.all():
        return run(hidden, [state[:, layer] for state in states])
    # The layer would take padding for tokens of zeros, which push real ones out of its state.
    output = torch.zeros_like(hidden)
    for row, own in enumerate(real.to(hidden.device)):
        if own.any():
            output[row, own] = run(hidden[row, own][None], [state[row, layer][None] for state in states])[0]
    return output


def routed_forward(forward: Callable[..., Tensor], number: int, index: int) -> Callable[..., Tensor]:
    """In place of the `forward` of the linear layer `number`, which is the decoder's layer `index`."""

    def through_recur(hidden_states: Tensor, *args: Any, kvpop_recur: Recur, **kwargs: Any) -> Tensor:
        options = {name: value for name, value in kwargs.items() if not name.startswith("kvpop_")}
        argument = cache_argument_in(kwargs)

        def run(hidden: Tensor, states: Sequence[Tensor]) -> Tensor:
            held = LinearAttentionLayer()
            if states:
                held.update_conv_state(states[0].to(hidden.device))
                held.update_recurrent_state(states[1].to(hidden.device))
            cache = Cache(layers=[held] * (index + 1)) if states else None
            output = forward(hidden, *args, **options | {argument: cache, "attention_mask": None})
            for state, new in zip(states, (held.conv_states, held.recurrent_states), strict=False):
                state.copy_(new[0])
            # In transformers 5.17, Falcon-H1's gated norm drops a single token's dimension.
            return output.reshape(hidden.shape)

        return kvpop_recur(number, run, hidden_states)

    return through_recur
