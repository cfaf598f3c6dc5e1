"""What a scorer learns to predict: the attention that a token would go on to receive."""

import math

import torch
from torch import Tensor

from kvpop.kernels import future_attention
from kvpop.policy import LayerRule


@torch.no_grad()
def attention_target(
    query: Tensor, keys: Tensor, lse: Tensor, scale: float, rule: LayerRule, epsilon: float
) -> Tensor:
    """The log of a token's mean attention after it leaves the window, in the query head that wants it most.

    `query` is `[b, Hq, S, D]`, `keys` `[b, H, S, D]`, `lse` `[b, Hq, S]`, and the result `[b, H, S]`.
    """
    heads, length = keys.shape[1:3]
    log_mass = future_attention(query, keys, lse, scale, rule.window, rule.horizon)
    queries = (length - torch.arange(length, device=keys.device)).clamp(
        max=rule.horizon or length
    ) - rule.window
    log_mean = log_mass.unflatten(1, (heads, -1)).amax(2) - queries.clamp(min=1).log()
    return torch.logaddexp(log_mean, log_mean.new_full((), math.log(epsilon)))
