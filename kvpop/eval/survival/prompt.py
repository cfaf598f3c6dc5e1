"""How much of a prompt is still in the cache at the end."""

from dataclasses import dataclass
from statistics import fmean

from torch import Tensor


@dataclass(frozen=True)
class PromptSurvival:
    """Shares of the prompt's tokens that the last query still sees."""

    heads: list[list[float]]
    """For each layer, in each KV head."""
    layers: list[float]
    """For each layer, in at least one of its heads."""

    @property
    def per_head(self) -> float:
        return fmean(share for layer in self.heads for share in layer)

    @property
    def across_heads(self) -> float:
        return fmean(self.layers)


def prompt_survival(ends: Tensor, prompt_tokens: int) -> PromptSurvival:
    """`ends` is `[layers, kv_heads, tokens]`, as `lifetimes` gives it."""
    alive = ends[..., :prompt_tokens] >= ends.shape[-1]
    return PromptSurvival(alive.double().mean(-1).tolist(), alive.any(1).double().mean(-1).tolist())
