"""How long each token of a text stays in the cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.hf.attach import attach
from kvpop.hf.policies import PolicyLike


@torch.no_grad()
def lifetimes(model: PreTrainedModel, policy: PolicyLike, input_ids: Tensor, **settings: Any) -> Tensor:
    """For each token of `input_ids` `[S]`, the first query that no longer sees it: `[layers, kv_heads, S]`.

    `settings` go to `kvpop.attach`.
    """
    heads: list[Tensor] = []
    with attach(model, policy, **settings) as cache:
        cache._state.observer = lambda _, ends: heads.append(ends[0].cpu())
        model.get_decoder()(input_ids[None].to(model.device), **cache.as_argument())
    return torch.cat(heads).unflatten(0, (cache._state.shape.layers, -1))
