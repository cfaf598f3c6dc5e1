"""`kvpop.attach`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvpop.cache import CacheState
from kvpop.hf.cache import FixedCache, cache_among
from kvpop.hf.generation import guarded_generation
from kvpop.hf.models import describe, numerics, shape_of
from kvpop.hf.policies import AllocationLike, PolicyLike, load_policy
from kvpop.hf.routing import pass_input_ids, routed
from kvpop.hf.shadows import without_gradients
from kvpop.hf.tuning import tuned


@contextmanager
def attach(
    model: PreTrainedModel,
    policy: PolicyLike,
    budget: int | None = None,
    *,
    sinks: int | None = None,
    window: int | None = None,
    protect_prompt: bool | int | None = None,
    allocation: AllocationLike | None = None,
    seed: int = 0,
    allow_other_weights: bool = False,
) -> Iterator[FixedCache]:
    """Run `model` inside a fixed KV cache for the length of a `with` block; afterwards it is as it was.

    Args:
        model: A causal language model from transformers.
        policy: A baseline (`snapkv`, `snapkv:interval=8`), an export's folder or Hub id, `pretrained`, or a
            `kvpop.Policy`.
        budget: Slots for each KV head, on average. This and the next four default to the policy's own settings.
        sinks: Leading tokens that always stay.
        window: Newest tokens that always stay, the current one included.
        protect_prompt: True keeps each row's tokens of the first call; a count keeps that many leading tokens.
        allocation: How the heads share the slots: `even`, an export to take it from, or a share for each layer or
            for each head of each layer.
        seed: For policies that draw at random.
        allow_other_weights: Accept scorers that were trained for other weights of the same shape.
    """
    # A PEFT wrapper hands its calls on to the model inside it.
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    shape = shape_of(model.config)
    loaded = load_policy(policy)
    if allocation is not None:
        loaded = loaded.allocated(allocation)
    limits = loaded.budget(budget, sinks, window, protect_prompt)
    backbone = describe(model)
    loaded.check_backbone(backbone, allow_other_weights)
    loaded.policy.bind(shape, limits, seed, model.device)
    origin = {
        "model": backbone.name,
        "fingerprint": backbone.fingerprint,
        "dtype": numerics(model),
        "policy": loaded.identity,
        **{name: str(value) for name, value in limits.arguments().items()},
    }
    cache = FixedCache(model, CacheState(shape, loaded.policy, limits), origin)

    def route(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return cache_among(kwargs, model)._route(args, kwargs)

    with ExitStack() as undo:
        undo.enter_context(routed(model))
        undo.enter_context(tuned(model, loaded.export))
        # transformers keeps its compiled step on the model, and must not reuse it under another export's hooks.
        undo.enter_context(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))
        if model.base_model is not model.get_decoder():
            undo.enter_context(model.base_model.register_forward_pre_hook(pass_input_ids, with_kwargs=True))
        undo.enter_context(guarded_generation(model))
        for module in (model, model.get_decoder()):
            undo.enter_context(without_gradients(module))
        undo.enter_context(model.get_decoder().register_forward_pre_hook(route, with_kwargs=True))
        undo.callback(setattr, cache._attachment, "open", False)
        yield cache
