"""What the caches of one `attach` block share: the model, and the plans that are bound to it."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpop.cache.sequences import BoundPlan, Sequences
from kvpop.cache.storage import SavedCache
from kvpop.cache_config import CacheConfig, CachePlan, resolve
from kvpop.errors import KvpopError
from kvpop.export import bundled
from kvpop.hf.chat_marks import ChatMarks
from kvpop.hf.identity import adapters_in_use, checksums_of, numerics, sketch
from kvpop.hf.layers import layer_attention, layer_devices, placement_of, rope_limit_of
from kvpop.hf.models import load_tokenizer
from kvpop.hf.probe import find_smoothing
from kvpop.hf.spec import ModelSpec
from kvpop.kernels import FULL_PRECISION, Smoothing
from kvpop.loading import load_policy
from kvpop.migrations.caches import RETIRED, EarlierMeaning, earlier_meanings
from kvpop.policy import ModelIdentity
from kvpop.policy.budget import SYSTEM

LayerSmoothing = Sequence[Smoothing | None]


class Attachment:
    """Build it once the `model` is routed and tuned.

    `identity` is the model's `sketch` from before that, and `originals` are the weights that an export has replaced.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        spec: ModelSpec,
        identity: ModelIdentity,
        originals: Mapping[str, Tensor],
        asked: CachePlan,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> None:
        decoder = model.get_decoder()
        self.model = model
        self.open = True
        self.rope_limit = rope_limit_of(decoder)
        self._spec = spec
        self._identity = identity
        self._originals = originals
        self._asked = asked
        # The decoder's own, before `attach` sends its calls through a cache.
        self._decode = decoder.forward
        self._devices = layer_devices(model)
        self._attention = layer_attention(decoder, spec, self._devices)
        self._tokenizer = tokenizer
        if asked.budget.protect_prompt == SYSTEM:
            self.chat_marks.check_finds_system()
        self.plan = self._bound(asked)

    @cached_property
    def chat_marks(self) -> ChatMarks:
        if self._tokenizer is not None:
            return ChatMarks.of(self._tokenizer)
        try:
            return ChatMarks.of(load_tokenizer(self.model.config.name_or_path))
        except KvpopError as error:
            raise KvpopError(
                'protect_prompt="system" needs the model\'s chat template, and no tokenizer is stored with this model. '
                "Give attach one, as tokenizer=."
            ) from error

    def with_current_adapter(self, plan: BoundPlan) -> BoundPlan:
        """Return `plan` with the adapter that is on at this moment: it may be switched inside the block."""
        return plan._replace(model=plan.model.model_copy(update={"adapters": adapters_in_use(self.model)}))

    def exact_identity(self, plan: BoundPlan) -> ModelIdentity:
        """Return the identity of the plan's model with a checksum of every weight, which only stored work needs."""
        if not self._originals and sketch(self.model).sample != self._identity.sample:
            raise KvpopError(
                "The model's weights have changed since it was attached, so no file can name the model that filled "
                "this cache. Attach again, and read the text anew."
            )
        return plan.model.model_copy(update=self._checksums)

    def plan_for(self, saved: SavedCache) -> BoundPlan:
        """Return the plan that goes on from a file. If none does, the nearest, which the file will refuse."""
        stated = CacheConfig(**saved.settings())
        if self._asked.loaded.allocation_given:
            stated = replace(stated, allocation=None)
        config = self._asked.config.or_else(stated)
        smoothing = None if saved.is_empty else saved.smoothing(self._devices)
        plan = self.plan
        with suppress(KvpopError):
            plan = self._bound(resolve(self._asked.loaded, config, placement_of(self.model)), smoothing)
        if saved.has_policy_of(plan):
            return plan
        # A file goes on with the policy that filled it, even if its name has since come to mean another.
        for meaning in earlier_meanings(bundled.exports_for(self._spec.shape, bundled.FOLDER / RETIRED)):
            with suppress(KvpopError):
                earlier = self._bound(self._as_meant(meaning, config), smoothing)
                if saved.has_policy_of(earlier):
                    message = f"{saved.path} goes on with the earlier version of this policy that filled it."
                    warnings.warn(message, stacklevel=3)
                    return earlier
        return plan

    def affords(self, sequences: Sequences, snapshot: Sequences) -> bool:
        memory = self._asked.config.memory_bytes
        return memory is None or sequences.nbytes + snapshot.nbytes <= memory * len(sequences)

    def check_length(self, length: int) -> None:
        if self.rope_limit is not None and length > self.rope_limit:
            raise KvpopError(
                f"This model changes its RoPE frequencies after {self.rope_limit} tokens, and cached keys cannot "
                "follow. Stay below that length, or load it with fixed frequencies: for longrope, give from_pretrained "
                "rope_parameters whose 'short_factor' is their 'long_factor'."
            )

    def _bound(self, plan: CachePlan, smoothing: LayerSmoothing | None = None) -> BoundPlan:
        """Bind it to the model. Without a `smoothing` from a file, quantized keys get the one that the model needs."""
        loaded = load_policy(plan.loaded)
        loaded.policy.bind(self._spec.shape, plan.budget, plan.seed, self.model.device)
        attention = self._attention
        if plan.budget.bits != FULL_PRECISION:
            layers = zip(attention, smoothing or self._smoothing, strict=True)
            attention = [layer._replace(smoothing=own) for layer, own in layers]
        origin = {
            "model": self._identity.name,
            "fingerprint": self._identity.fingerprint,
            "dtype": numerics(self.model),
            "policy": loaded.identity,
            **loaded.policy.contents(),
        }
        return BoundPlan(
            shape=self._spec.shape,
            policy=loaded.policy,
            budget=plan.budget,
            attention=attention,
            devices=self._devices,
            model=self._identity,
            origin=origin,
            description=loaded.description,
            seed=plan.seed,
            observer=plan.observer,
        )

    def _as_meant(self, meaning: EarlierMeaning, config: CacheConfig) -> CachePlan:
        policy = self._asked.source or self._asked.loaded
        if isinstance(policy, str):
            policy = meaning.name_today(policy)
        if isinstance(config.allocation, str):
            config = replace(config, allocation=meaning.name_today(config.allocation))
        return resolve(policy, config, placement_of(self.model))

    @cached_property
    def _smoothing(self) -> LayerSmoothing:
        return find_smoothing(
            self._decode, self.model.get_decoder(), self._spec, self._attention, self._devices[0]
        )

    @cached_property
    def _checksums(self) -> dict[str, str]:
        return checksums_of(self.model, self._originals)
