"""How long each token of a text stays in the cache."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.cache_config import CachePlan
from kvpop.hf.attach import attach_plan
from kvpop.hf.configs import shape_of
from kvpop.hf.overflow import check_finite
from kvpop.randomness import seed_generators


@torch.no_grad()
def token_ends(model: PreTrainedModel, plan: CachePlan, input_ids: Tensor) -> Tensor:
    """For each token of `input_ids` `[S]`, the first query that no longer sees it: `[layers, kv_heads, S]`.

    A layer with fewer heads than others has each of them several times.
    """
    shape = shape_of(model.config)
    length = len(input_ids)
    # One more column, for the slots that held no token.
    ends = torch.stack(
        [
            (torch.arange(length + 1) + (sliding_window or length)).clamp(max=length)
            for sliding_window in shape.sliding_windows
        ]
    )
    ends = ends[:, None].repeat(1, shape.kv_heads, 1)

    def note(layer: int, positions: Tensor, evicted_at: Tensor) -> None:
        heads = torch.arange(shape.kv_heads) * positions.shape[1] // shape.kv_heads
        ends[layer].scatter_reduce_(
            1, positions[0].long().cpu()[heads] % (length + 1), evicted_at[0].long().cpu()[heads], "amin"
        )

    seed_generators(plan.seed)
    with attach_plan(model, replace(plan, observer=note)) as cache:
        output = model.get_decoder()(input_ids[None].to(model.device), **cache.as_argument())
    check_finite(output.last_hidden_state, model.dtype)
    return ends[..., :length].int()
