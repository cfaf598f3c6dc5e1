"""`kvpop.attach`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers import PreTrainedModel

from kvpop.cache import CacheState
from kvpop.hf.cache import FixedCache
from kvpop.hf.models import describe, shape_of
from kvpop.hf.policies import PolicyLike, load_policy
from kvpop.hf.routing import routed


@contextmanager
def attach(
    model: PreTrainedModel,
    policy: PolicyLike,
    budget: int | None = None,
    *,
    sinks: int | None = None,
    window: int | None = None,
    protect_prompt: bool | int | None = None,
    seed: int = 0,
    allow_other_weights: bool = False,
) -> Iterator[FixedCache]:
    """Run `model` inside a fixed KV cache for the length of a `with` block; afterwards it is as it was.

    Args:
        model: A causal language model from transformers.
        policy: A baseline's name, an export's folder or Hub id, or a `kvpop.Policy`.
        budget: Slots for each KV head. This and the next three default to the policy's own settings.
        sinks: Leading tokens that always stay.
        window: Newest tokens that always stay, the current one included.
        protect_prompt: True keeps each row's tokens of the first call; a count keeps that many leading tokens.
        seed: For policies that draw at random.
        allow_other_weights: Accept scorers that were trained for other weights of the same shape.
    """
    shape = shape_of(model.config)
    loaded = load_policy(policy)
    limits = loaded.budget(budget, sinks, window, protect_prompt)
    backbone = describe(model)
    loaded.check_backbone(backbone, allow_other_weights)
    loaded.policy.bind(shape, limits, seed, model.device)
    cache = FixedCache(model, CacheState(shape, loaded.policy, limits))
    decoder = model.get_decoder()
    with ExitStack() as undo:
        undo.enter_context(routed(model))
        undo.enter_context(decoder.register_forward_pre_hook(cache._before_decoder, with_kwargs=True))
        undo.enter_context(decoder.register_forward_hook(cache._after_decoder, always_call=True))
        yield cache
