"""A scorer that a user writes.

An export holds only its class's name and its weights. The class is looked up among those that the program has defined,
so loading imports nothing.
"""

import copy
import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from kvpop.errors import KvpopError
from kvpop.imports import import_class
from kvpop.policy import ModelShape, PolicyState
from kvpop.scorers.base import DecayingScorer, ScorerConfig, ScorerInputs

_DEFINED: dict[str, type["LayerScorer"]] = {}


class LayerScorer(nn.Module):
    """Scores one layer's tokens, each on its own. Subclass it; kvpop makes one for each layer, as `YourClass(shape)`.

    `shape` has `kv_heads`, `head_dim` and `hidden_size`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _DEFINED[cls.__name__] = cls

    def forward(self, keys: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
        """Return `[batch, kv_heads, tokens]`. The lowest score is evicted first.

        Args:
            keys: fp32 `[batch, kv_heads, tokens, head_dim]`, after RoPE.
            values: The same shape.
            hidden: fp32 `[batch, tokens, hidden_size]`, the normed input of the layer's attention.
        """
        raise KvpopError(f"{type(self).__name__} must define forward(self, keys, values, hidden).")


def import_scorer(name: str) -> None:
    """Make the class `FILE.py:CLASS` or `MODULE:CLASS` the one that its name stands for."""
    kind = import_class(name, LayerScorer, "scorer")
    _DEFINED[name.rpartition(":")[2]] = kind


def scorer_name(kind: type) -> str:
    """Make `kind` the class that its name stands for."""
    if not issubclass(kind, LayerScorer):
        raise KvpopError(f"{kind.__name__} is not a subclass of kvpop.LayerScorer. Make it one.")
    _DEFINED[kind.__name__] = kind
    return kind.__name__


def is_defined(name: str) -> bool:
    return name in _DEFINED


class OwnScorer(DecayingScorer):
    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__(config, shape)
        if config.own not in _DEFINED:
            raise KvpopError(
                f"These scorers need the class {config.own}, and kvpop runs no code that you have not named. Define or "
                f"import it first; in a command, give the policy as FOLDER+FILE.py:{config.own}."
            )
        self.reads_hidden = True
        kind = _DEFINED[config.own]
        self.layers = nn.ModuleList(kind(shape) for _ in range(shape.layers))
        with suppress(OSError, TypeError):
            self.code = inspect.getsource(kind.forward)
        self._check()

    def score(self, inputs: ScorerInputs, state: PolicyState) -> Tensor:
        assert inputs.hidden is not None
        tokens = zip(inputs.keys.float(), inputs.values.float(), inputs.hidden.float(), strict=True)
        numbers = range(inputs.layers.start, inputs.layers.stop)
        return torch.stack([self.layers[number](*own) for number, own in zip(numbers, tokens, strict=True)])

    @torch.no_grad()
    def _check(self) -> None:
        name = self.config.own
        shape = self.shape
        layer = copy.deepcopy(self.layers[0]).eval()
        for weight in layer.parameters():
            # Weights that start at 0 would hide what the scorer reads.
            weight.add_(torch.randn_like(weight) / 10)
        keys, values = torch.randn(2, 3, shape.kv_heads, 7, shape.head_dim)
        hidden = torch.randn(3, 7, shape.hidden_size)
        together = layer(keys, values, hidden)
        if not isinstance(together, Tensor) or together.shape != keys.shape[:3]:
            got = list(together.shape) if isinstance(together, Tensor) else type(together).__name__
            raise KvpopError(
                f"{name}.forward must return a tensor of [batch, kv_heads, tokens] = {list(keys.shape[:3])}; got {got}."
            )
        alone = layer(keys[1:2, :, 3:4], values[1:2, :, 3:4], hidden[1:2, 3:4])
        if not together.is_meta and not torch.allclose(alone, together[1:2, :, 3:4], rtol=1e-3, atol=1e-4):
            raise KvpopError(
                f"{name} gives a token another score when it comes alone, as it will while generating. Score each "
                "token from its own key, value and hidden state."
            )
