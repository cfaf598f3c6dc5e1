"""What a scorer learns to predict: the attention that a token would go on to receive."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import Attention, future_attention
from kvpop.policy import LayerRule

_BAND_GROWTH = 4


class Target(NamedTuple):
    """The log of a power mean of a token's attention, in the query head of its group that wants it most."""

    overall: Tensor
    """`[b, H, S]`, over all queries after the token leaves the window."""
    by_age: Tensor
    """`[bands, b, H, S]`, over the queries of each of the `age_bands`."""


def age_bands(rule: LayerRule, length: int) -> list[tuple[int, int]]:
    """Ranges of age from the window on, each ending at four times its start. There is at least one."""
    young = rule.window
    oldest = min(length, rule.sliding_window or length)
    bands: list[tuple[int, int]] = []
    while young < oldest or not bands:
        bands.append((young, max(young, min(_BAND_GROWTH * young, oldest))))
        young *= _BAND_GROWTH
    return bands


def band_queries(rule: LayerRule, length: int, device: torch.device) -> Tensor:
    """How many queries find each token at an age within each band: `[bands, 1, 1, S]`."""
    later = length - torch.arange(length, device=device)
    counts = [(later.clamp(max=old) - young).clamp(min=0) for young, old in age_bands(rule, length)]
    return torch.stack(counts)[:, None, None]


@torch.no_grad()
def attention_target(
    query: Tensor,
    keys: Tensor,
    lse: Tensor,
    attention: Attention,
    rule: LayerRule,
    epsilon: float,
    order: float = 1.0,
) -> Target:
    """`query` is `[b, Hq, S, D]`, `keys` `[b, H, S, D]` and `lse` `[b, Hq, S]`. `order` is the mean's."""
    heads, length = keys.shape[1:3]
    scale = order * attention.scale
    softcap = attention.softcap and order * attention.softcap
    masses = torch.stack(
        [
            future_attention(query, keys, order * lse, scale, *band, softcap)
            for band in age_bands(rule, length)
        ]
    )
    queries = band_queries(rule, length, keys.device)

    def log_mean(log_mass: Tensor, count: Tensor) -> Tensor:
        mean = (log_mass.unflatten(-2, (heads, -1)).amax(-2) - count.clamp(min=1).log()) / order
        return torch.logaddexp(mean, mean.new_full((), math.log(epsilon)))

    return Target(log_mean(masses.logsumexp(0), queries.sum(0)), log_mean(masses, queries))
