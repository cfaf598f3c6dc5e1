"""What the caches of one `attach` block share: the model, and the plans that are bound to it."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from transformers import PreTrainedModel

from kvpop.cache.sequences import BoundPlan, Sequences
from kvpop.cache.storage import SavedCache
from kvpop.cache_config import CacheConfig, CachePlan, resolve
from kvpop.errors import KvpopError
from kvpop.hf.identity import adapters_in_use, numerics
from kvpop.hf.layers import layer_attention, layer_devices, placement_of, rope_limit_of
from kvpop.hf.probe import find_smoothing
from kvpop.kernels import FULL_PRECISION, Smoothing
from kvpop.loading import load_policy
from kvpop.policy import ModelIdentity


class Attachment:
    """Build it once the `model` is routed, and has the weights of the export in `asked`."""

    def __init__(self, model: PreTrainedModel, identity: ModelIdentity, asked: CachePlan) -> None:
        decoder = model.get_decoder()
        self.model = model
        self.open = True
        self.rope_limit = rope_limit_of(decoder)
        self._identity = identity
        self._asked = asked
        # The decoder's own, before `attach` sends its calls through a cache.
        self._decode = decoder.forward
        self._devices = layer_devices(model)
        self._attention = layer_attention(decoder, self._devices)
        self.plan = self._bound(asked)

    def now(self, plan: BoundPlan) -> BoundPlan:
        """Return `plan` with the adapter that is on at this moment: it may be switched inside the block."""
        return plan._replace(model=plan.model.model_copy(update={"adapters": adapters_in_use(self.model)}))

    def plan_for(self, saved: SavedCache) -> BoundPlan:
        """Return the plan that goes on from a file. If none does, the block's own, which the file will refuse."""
        smoothing = None if saved.is_empty else saved.smoothing(self._devices)
        stated = CacheConfig(**saved.settings())
        if self._asked.loaded.allocation_given:
            stated = replace(stated, allocation=None)
        config = self._asked.config.or_else(stated)
        placement = placement_of(self.model)
        current = self.plan
        with suppress(KvpopError):
            current = self._bound(resolve(self._asked.loaded, config, placement), smoothing)
        if saved.has_policy_of(current) or self._asked.source is None:
            return current
        # A file goes on with the policy that filled it, even if its name has since come to mean another.
        with suppress(KvpopError):
            retired = resolve(self._asked.source, config, placement, retired=True)
            loaded = replace(retired.loaded, policy=retired.loaded.policy.as_first_released())
            earlier = self._bound(replace(retired, loaded=loaded), smoothing)
            if saved.has_policy_of(earlier):
                message = f"{saved.path} goes on with the earlier version of this policy that filled it."
                warnings.warn(message, stacklevel=3)
                return earlier
        return current

    def affords(self, held: Sequences, snapshot: Sequences) -> bool:
        memory = self._asked.config.memory_bytes
        return memory is None or held.nbytes + snapshot.nbytes <= memory * len(held)

    def check_length(self, length: int) -> None:
        if self.rope_limit is not None and length > self.rope_limit:
            raise KvpopError(
                f"This model changes its RoPE frequencies after {self.rope_limit} tokens, and cached keys cannot "
                "follow. Stay below that length, or load it with fixed frequencies: for longrope, give from_pretrained "
                "rope_parameters whose 'short_factor' is their 'long_factor'."
            )

    def _bound(self, plan: CachePlan, smoothing: Sequence[Smoothing | None] | None = None) -> BoundPlan:
        """Without a `smoothing` from a file, quantized keys get the one that the model needs."""
        shape = self._identity.shape
        loaded = load_policy(plan.loaded)
        contents = loaded.contents
        loaded.policy.bind(shape, plan.budget, plan.seed, self.model.device)
        origin = {
            "model": self._identity.name,
            "fingerprint": self._identity.fingerprint,
            "dtype": numerics(self.model),
            "policy": loaded.identity,
            **contents,
            **{name: str(value) for name, value in plan.budget.arguments().items()},
        }
        attention = self._attention
        if plan.budget.bits != FULL_PRECISION:
            layers = zip(attention, smoothing or self._smoothing, strict=True)
            attention = [layer._replace(smoothing=own) for layer, own in layers]
        return BoundPlan(
            shape, loaded.policy, plan.budget, attention, self._devices, self._identity, origin, plan.seed
        )

    @cached_property
    def _smoothing(self) -> list[Smoothing | None]:
        return find_smoothing(self._decode, self.model.get_decoder(), self._attention, self._devices[0])
