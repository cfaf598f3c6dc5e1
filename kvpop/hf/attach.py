"""`kvpop.attach`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpop.cache_config import CacheConfig, CachePlan, resolve
from kvpop.hf.attachment import Attachment
from kvpop.hf.cache import FixedCache, cache_among
from kvpop.hf.generation import guarded_generation
from kvpop.hf.identity import sketch
from kvpop.hf.layers import placement_of
from kvpop.hf.patches import patched, refuse_copy
from kvpop.hf.routing import pass_input_ids, routed
from kvpop.hf.session import Session
from kvpop.hf.spec import model_spec
from kvpop.hf.tuning import tuned
from kvpop.hf.wrappers import check_call, unwrapped
from kvpop.loading import PolicyLike


@contextmanager
def attach(
    model: PreTrainedModel,
    policy: PolicyLike,
    budget: int | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **settings: Any,
) -> Iterator[FixedCache]:
    """Run `model` inside a fixed KV cache for the length of a `with` block; afterwards it is as it was.

    Args:
        model: A causal language model from transformers.
        policy: What decides which tokens stay: `pretrained`, a folder or Hub id of scorers, a baseline such as
            `snapkv`, or a `kvpop.Policy`.
        budget: How many tokens each attention head keeps, on average.
        tokenizer: With `protect_prompt="system"`, its chat template shows where a system message ends. By default
            the one stored with the model.
        settings: The other settings of a cache, such as `memory="6MB"`. The prompt is the tokens of the first call.
    """
    config = CacheConfig.of({"budget": budget, **settings})
    model = unwrapped(model)
    # Refuses a model that is not supported.
    model_spec(model.config)
    with attach_plan(model, resolve(policy, config, placement_of(model)), tokenizer) as cache:
        yield cache


@contextmanager
def attach_plan(
    model: PreTrainedModel, plan: CachePlan, tokenizer: PreTrainedTokenizerBase | None = None
) -> Iterator[FixedCache]:
    """As `attach`, for a caller that has resolved the settings before it loaded the model."""
    model = unwrapped(model)
    decoder = model.get_decoder()
    decode = decoder.forward
    identity = sketch(model)
    plan.loaded.check_model(identity, plan.config.allow_other_weights)

    @wraps(decode)
    def through_cache(*args: Any, **kwargs: Any) -> Any:
        return cache_among(kwargs, model)[1].forward(decode, args, kwargs)

    with ExitStack() as undo:
        undo.enter_context(routed(model))
        originals = undo.enter_context(tuned(model, plan.loaded.export))
        # Only now, since an export's weights change the model's keys and learned sinks.
        attachment = Attachment(model, model_spec(model.config), identity, originals, plan, tokenizer)
        undo.enter_context(
            model.register_forward_pre_hook(lambda _, __, kwargs: check_call(kwargs), with_kwargs=True)
        )
        # transformers keeps its compiled step on the model, and must not reuse it under another export's hooks.
        undo.enter_context(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))
        if model.base_model is not decoder:
            undo.enter_context(model.base_model.register_forward_pre_hook(pass_input_ids, with_kwargs=True))
        undo.enter_context(guarded_generation(model))
        for module, forward in ((model, model.forward), (decoder, through_cache)):
            patches = {"forward": _guarded(model, forward), "__reduce_ex__": refuse_copy}
            undo.enter_context(patched(module, patches))
        undo.callback(setattr, attachment, "open", False)
        yield FixedCache(Session(attachment))


def _guarded(model: PreTrainedModel, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return `forward` without gradients, as one call of the cache that it is given."""

    @wraps(forward)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        session = cache_among(kwargs, model)[1]
        # No gradient flows through the cache's attention, so those of the other weights would be wrong.
        with torch.no_grad(), nullcontext() if torch.compiler.is_compiling() else session.all_or_nothing():
            return forward(*args, **kwargs)

    return guarded
