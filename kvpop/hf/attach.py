"""`kvpop.attach`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from kvpop.cache.sequences import Plan
from kvpop.export.shipped import Shipped
from kvpop.hf.cache import FixedCache, cache_among
from kvpop.hf.configs import shape_of
from kvpop.hf.generation import guarded_generation
from kvpop.hf.identity import describe, numerics
from kvpop.hf.layers import layer_attention, layer_devices, room_in, rope_limit_of
from kvpop.hf.routing import pass_input_ids, routed
from kvpop.hf.session import Attachment, Session
from kvpop.hf.shadows import refuse_copy, shadowed
from kvpop.hf.traits import traits_of
from kvpop.hf.tuning import tuned
from kvpop.hf.wrappers import check_call, unwrapped
from kvpop.kernels import Attention
from kvpop.loading import AllocationLike, LoadedPolicy, PolicyLike, load_policy
from kvpop.policy import parse_bytes


@contextmanager
def attach(
    model: PreTrainedModel,
    policy: PolicyLike,
    budget: int | None = None,
    *,
    memory: int | str | None = None,
    bits: int = 16,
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
        policy: What decides which tokens stay: `pretrained`, a folder or Hub id of scorers, a baseline such as
            `snapkv`, or a `kvpop.Policy`.
        budget: How many tokens each attention head keeps, on average. By default the policy's own.
        memory: In place of a budget, the most that a request may take: bytes, or a size such as `"6MB"`.
        bits: 16 stores keys and values in the model's dtype. 8 and 4 round them, so that more fit the same bytes.
        sinks: How many of the first tokens always stay. By default the policy's own setting, or 4.
        window: How many of the newest tokens always stay, the current one included. By default the policy's own, or 32.
        protect_prompt: Never evict the tokens of the first call (True), or so many of the first tokens.
        allocation: How the heads share the budget: `even`, scorers to take it from, or a share for each layer or
            for each head of each layer.
        seed: For policies that draw at random.
        allow_other_weights: Accept scorers that were trained for other weights of the same shape.
    """
    model = unwrapped(model)
    traits_of(model.config)
    shape = shape_of(model.config)
    identity, decoder, devices = describe(model), model.get_decoder(), layer_devices(model)
    attention: list[Attention] = []
    most = None if memory is None else parse_bytes(memory, "memory")

    def load(shipped: Shipped) -> LoadedPolicy:
        loaded = load_policy(policy, shipped)
        return loaded if allocation is None else loaded.allocated(allocation, shipped)

    def plan_for(loaded: LoadedPolicy) -> Plan:
        room = None if most is None else room_in(model, most)
        limits = loaded.budget(budget, sinks, window, protect_prompt, bits, room)
        loaded.check_model(identity, allow_other_weights)
        # Refuses an allocation that does not fit the model.
        limits.rules(shape)
        contents = loaded.contents
        loaded.policy.bind(shape, limits, seed, model.device)
        origin = {
            "model": identity.name,
            "fingerprint": identity.fingerprint,
            "dtype": numerics(model),
            "policy": loaded.identity,
            **contents,
            **{name: str(value) for name, value in limits.arguments().items()},
        }
        return Plan(shape, loaded.policy, limits, attention, devices, identity, origin)

    def earlier_plan() -> Plan:
        earlier = load(Shipped(shape, retired=True))
        return plan_for(replace(earlier, policy=earlier.policy.as_first_released()))

    loaded, decode = load(Shipped(shape)), decoder.forward
    attachment = Attachment(model, plan_for(loaded), earlier_plan, rope_limit_of(decoder), most)

    @wraps(decode)
    def through_cache(*args: Any, **kwargs: Any) -> Any:
        return cache_among(kwargs, model)[1].forward(decode, args, kwargs)

    with ExitStack() as undo:
        undo.enter_context(routed(model))
        undo.enter_context(tuned(model, loaded.export))
        # Only now, since an export's weights may hold other learned sinks.
        attention += layer_attention(decoder, devices)
        undo.enter_context(
            model.register_forward_pre_hook(lambda _, __, kwargs: check_call(kwargs), with_kwargs=True)
        )
        # transformers keeps its compiled step on the model, and must not reuse it under another export's hooks.
        undo.enter_context(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))
        if model.base_model is not decoder:
            undo.enter_context(model.base_model.register_forward_pre_hook(pass_input_ids, with_kwargs=True))
        undo.enter_context(guarded_generation(model))
        for module, forward in ((model, model.forward), (decoder, through_cache)):
            # No gradient flows through the cache's attention, so those of the other weights would be wrong.
            shadows = {"forward": torch.no_grad()(forward), "__reduce_ex__": refuse_copy}
            undo.enter_context(shadowed(module, shadows))
        undo.callback(setattr, attachment, "open", False)
        yield FixedCache(Session(attachment))
