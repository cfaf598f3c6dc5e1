"""What a user asks of a cache, and the plan that follows from it for one policy and model."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Annotated, Any, NamedTuple, Self

import torch
from torch import Tensor

from kvpop.cache.sizing import most_slots, sequence_bytes
from kvpop.errors import KvpopError, check_names
from kvpop.kernels import FULL_PRECISION
from kvpop.loading import AllocationLike, LoadedPolicy, PolicyLike, load_policy
from kvpop.policy import Budget, Eviction, ModelShape, parse_bytes
from kvpop.policy.budget import MOST_SLOTS, Protection

FEWEST_BITS = 4
# With no size, `pretrained` takes the dense cache's bytes at its training length, divided by this.
_PRETRAINED_SAVING = 8


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The settings of a cache that have one value even in `eval` and `plan`, which try several sizes.

    Args:
        sinks: How many of the first tokens always stay. By default the policy's own setting, or 4.
        window: How many of the newest tokens always stay, the current one included. By default the policy's own, or 32.
        allow_other_weights: Accept scorers that were trained for other weights of the same shape.
    """

    sinks: int | None = None
    window: int | None = None
    allow_other_weights: bool = False

    def common(self) -> "CacheConfig":
        """Return a config of these settings alone."""
        return CacheConfig(**{field.name: getattr(self, field.name) for field in fields(CommonSettings)})


@dataclass(frozen=True, kw_only=True)
class CacheConfig(CommonSettings):
    """How large a cache is, and what it always keeps. A setting that is None is the policy's own.

    Args:
        budget: How many tokens each attention head keeps, on average.
        memory: In place of a budget, the most that a request may take: bytes, or a size such as 6MB. With neither,
            pretrained takes an eighth of the dense cache at the length it was trained on, and other scorers take
            the budget they were trained at.
        bits: 16 stores keys and values in the model's dtype. 8 and 4 round them, so that more fit the same bytes.
            By default a budget has 16, and memory has whichever keeps most tokens.
        protect_prompt: Never evict the prompt (true), its system message and tools (system), or so many of the first
            tokens. By default as the policy does.
        allocation: How the heads share the budget: even, or scorers to take their shares from. In Python also a share
            for each layer, or for each head of each layer.
        seed: For all that is drawn at random. By default 0.
    """

    budget: int | None = None
    memory: int | str | None = None
    bits: int | None = None
    protect_prompt: Protection | None = None
    # The second type is what a command line can give.
    allocation: Annotated[AllocationLike | None, str | None] = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.budget is not None and self.memory is not None:
            raise KvpopError("budget and memory both say how large the cache is. Give one of them.")
        if self.memory is not None:
            parse_bytes(self.memory, "memory")
        if not isinstance(self.allow_other_weights, bool):
            raise KvpopError(f"allow_other_weights must be true or false; got {self.allow_other_weights!r}.")
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise KvpopError(f"seed must be a whole number; got {self.seed!r}.")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Build it from keyword arguments, and name any that is unknown."""
        check_names(settings, cls.__dataclass_fields__)
        return cls(**settings)

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "CacheConfig":
        """Build it from those `options` that are its settings, and remove them."""
        return cls(**{name: options.pop(name) for name in list(options) if name in cls.__dataclass_fields__})

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_bytes(self.memory, "memory")

    @property
    def has_size(self) -> bool:
        return self.budget is not None or self.memory is not None

    def given(self) -> dict[str, Any]:
        """Return the settings that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(CacheConfig))
        return {field.name: value for field, value in values if value is not field.default}

    def or_else(self, other: "CacheConfig") -> "CacheConfig":
        """Fill in from `other` each setting that was not given. The size is one setting."""
        if self.has_size:
            other = replace(other, budget=None, memory=None)
        return CacheConfig(**other.given() | self.given())


class Placement(NamedTuple):
    """What a cache's size depends on, of the model: its shape, its dtype, and on how many devices its layers lie."""

    shape: ModelShape
    dtype: torch.dtype
    devices: int = 1


@dataclass(frozen=True, eq=False)
class CachePlan:
    """A policy with every setting decided. `attach`, the commands, lm-eval and the server all run one of these."""

    loaded: LoadedPolicy
    budget: Budget
    config: CacheConfig
    """What was asked for. A saved cache may fill in the rest in another way."""
    source: PolicyLike | None = None
    """What the user called the policy."""
    observer: Callable[[int, Tensor, Tensor], None] | None = None
    """Is told of a chunk's evictions: the layer, positions `[b, H, n]` (-1 for none), and where each one ends."""

    @property
    def seed(self) -> int:
        return self.config.seed or 0

    def nbytes(self, placement: Placement) -> int:
        """Return what one request takes."""
        policy = copy.copy(self.loaded.policy)
        policy.bind(placement.shape, self.budget, self.seed, torch.device("cpu"))
        return sequence_bytes(policy, self.budget, *placement)

    def protecting(self, protect_prompt: bool | int) -> "CachePlan":
        return replace(self, budget=replace(self.budget, protect_prompt=protect_prompt))


def resolve(policy: PolicyLike, config: CacheConfig, placement: Placement) -> CachePlan:
    """Decide each setting that `config` leaves open, and refuse those that cannot work. It needs no weights."""
    loaded = load_policy(policy, placement.shape)
    if config.allocation is not None:
        loaded = loaded.allocated(config.allocation, placement.shape)
    loaded.check_shape(placement.shape)
    sized = config.or_else(CacheConfig() if config.has_size else default_size(loaded, placement))
    budget = _budget(loaded, sized, placement)
    # These refuse an allocation that does not fit the model, and a budget that the policy cannot run.
    budget.rules(placement.shape)
    plan = CachePlan(loaded, budget, config, policy)
    plan.nbytes(placement)
    return plan


def default_size(loaded: LoadedPolicy, placement: Placement) -> CacheConfig:
    """Return the size of a policy that is given none."""
    if loaded.default_length is not None:
        dense = placement.shape.dense_bytes(loaded.default_length, placement.dtype.itemsize)
        return CacheConfig(memory=dense // _PRETRAINED_SAVING)
    if loaded.policy.budget is None:
        raise KvpopError(
            "This policy has no budget of its own. Give one, such as a budget of 256, or memory."
        )
    bits = loaded.export.config.budget.bits if loaded.export else FULL_PRECISION
    return CacheConfig(budget=loaded.policy.budget, bits=bits)


def _budget(loaded: LoadedPolicy, config: CacheConfig, placement: Placement) -> Budget:
    policy = loaded.policy
    allocation = policy.allocation
    if allocation and policy.eviction.whole_layers:
        allocation = allocation.by_layer()
    own: dict[str, Any] = {
        "sinks": policy.sinks,
        "window": policy.window,
        "protect_prompt": policy.protect_prompt,
    }
    given = {name: value for name, value in config.given().items() if name in Budget.__dataclass_fields__}
    slots = MOST_SLOTS if config.budget is None else config.budget
    settings: dict[str, Any] = own | given | {"allocation": allocation}
    budget = Budget(slots, **settings)
    _check_supported(policy.eviction, budget, config)
    if (memory := config.memory_bytes) is None:
        return budget
    may_round = config.bits is None and policy.eviction.steady
    choices = [budget, replace(budget, bits=FEWEST_BITS)] if may_round else [budget]
    # Sizing binds the policy, which must not disturb the caller's.
    return most_slots(copy.copy(policy), choices, memory, *placement)


def _check_supported(eviction: Eviction, budget: Budget, config: CacheConfig) -> None:
    """Refuse the settings that this kind of eviction cannot take."""
    if budget.bits != FULL_PRECISION and not eviction.steady:
        raise KvpopError(
            f"{budget.bits} bits need a policy that evicts one token a step, such as trained scorers, random or "
            "streaming. dms and the baselines with an interval work only at 16."
        )
    if not eviction.bounded and budget.allocation is not None:
        raise KvpopError("dms has no hard budget to share out. Leave the allocation out.")
    if not eviction.bounded and config.memory is not None:
        raise KvpopError("dms has no fixed size, so memory cannot bound it. Give it a budget.")
