"""A scorer that a user writes.

An export holds only its class's name, its weights, and a few scores that tell the class from others of that name.
The class is looked up among those that the program has defined, so loading imports nothing.
"""

import copy
import inspect
import math
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from tokenize import TokenError
from typing import Any

import torch
from torch import Tensor, nn

from kvpop.errors import KvpopError
from kvpop.imports import import_class
from kvpop.policy import ModelShape, PolicyState
from kvpop.scorers.base import DecayingScorer, ScorerConfig, ScorerInputs

# The classes of each name, oldest first.
_DEFINED: dict[str, list[type["LayerScorer"]]] = defaultdict(list)
_SAMPLED_TOKENS = 32
# Of the largest score. It allows for another machine's rounding.
_TOLERANCE = 5e-3


class LayerScorer(nn.Module):
    """Scores one layer's tokens, each on its own. Subclass it; kvpop makes one for each layer, as `YourClass(shape)`.

    `shape` has `kv_heads`, `head_dim` and `hidden_size`. Where layers differ in the first two, it has the largest,
    and keys and values are filled up with zeros.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _DEFINED[cls.__name__].append(cls)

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
    _DEFINED[name.rpartition(":")[2]].append(kind)


def scorer_name(kind: type) -> str:
    """Make `kind` the class that its name stands for."""
    if not issubclass(kind, LayerScorer):
        raise KvpopError(f"{kind.__name__} is not a subclass of kvpop.LayerScorer. Make it one.")
    _DEFINED[kind.__name__].append(kind)
    return kind.__name__


def is_defined(name: str) -> bool:
    return name in _DEFINED


def _class_of(config: ScorerConfig, shape: ModelShape) -> type[LayerScorer]:
    """Return the newest class of this name that scores as the one in training did."""
    if config.own not in _DEFINED:
        raise KvpopError(
            f"These scorers need the class {config.own}, and kvpop runs no code that you have not named. Define or "
            f"import it first; in a command, give the policy as FOLDER+FILE.py:{config.own}."
        )
    if not config.own_scores:
        return _DEFINED[config.own][-1]
    tolerance = _TOLERANCE * max(map(abs, config.own_scores))
    failure = None
    for kind in reversed(_DEFINED[config.own]):
        try:
            pairs = zip(_sample_scores(kind, shape), config.own_scores, strict=True)
            if all(abs(ours - theirs) <= tolerance for ours, theirs in pairs):
                return kind
        except Exception as error:
            # A draft that does not run must not hide the version before it.
            failure = failure or error
    raise KvpopError(
        f"These scorers were trained with another version of the class {config.own}: this one gives other scores. "
        "Define the class as it was, or train again."
    ) from failure


@torch.no_grad()
def _sample_scores(kind: type[LayerScorer], shape: ModelShape) -> tuple[float, ...]:
    """Return its scores of fixed tokens under fixed weights. Only what the class computes decides them."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        layer = kind(shape).eval()
        parameters = dict(layer.named_parameters())
        for name, weight in layer.state_dict().items():
            if weight.is_floating_point():
                values = _fixed_noise(name, *weight.shape) / math.sqrt(weight.shape[-1] if weight.ndim else 1)
                # A buffer may be a variance.
                weight.copy_(values if name in parameters else 1 + values / 2)
        keys, values = _fixed_noise("vectors", 2, 1, shape.kv_heads, _SAMPLED_TOKENS, shape.head_dim)
        scores = layer(keys, values, _fixed_noise("hidden", 1, _SAMPLED_TOKENS, shape.hidden_size))
        tokens = torch.arange(_SAMPLED_TOKENS)
        return tuple(scores[0, tokens % shape.kv_heads, tokens].float().nan_to_num(0, 0, 0).tolist())


def _fixed_noise(name: str, *sizes: int) -> Tensor:
    """Values from -1 to 1. Exports depend on them, so they come from no generator that torch could change."""
    steps = torch.arange(math.prod(sizes)) + zlib.crc32(name.encode()) % 2**16
    return (steps * steps % 65_521).double().sin().float().reshape(sizes)


class OwnScorer(DecayingScorer):
    def __init__(self, config: ScorerConfig, shape: ModelShape) -> None:
        super().__init__(config, shape)
        self.reads_hidden = True
        kind = _class_of(config, shape)
        self.layers = nn.ModuleList(kind(shape) for _ in range(shape.layers))
        with suppress(OSError, TypeError, TokenError):
            self.code = inspect.getsource(kind.forward)
        self._check()
        self.config = replace(config, own_scores=config.own_scores or _sample_scores(kind, shape))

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
