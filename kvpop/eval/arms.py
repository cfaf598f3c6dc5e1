"""The grid of an evaluation: each policy at each budget and seed."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import torch

from kvpop.baselines import BASELINES
from kvpop.cache import slot_bytes
from kvpop.cache_config import CacheConfig, Placement, default_size, resolve
from kvpop.digests import digest
from kvpop.errors import KvpopError, shown
from kvpop.eval.controls import CONTROLS, Oracle, Planted
from kvpop.eval.rows import DENSE, RANDOM_BASELINE
from kvpop.eval.settings import PolicyArgs
from kvpop.kernels import FULL_PRECISION
from kvpop.loading import LoadedPolicy, baseline_name, check_not_an_export, leader, load_policy, open_policy
from kvpop.migrations.identities import released_policy
from kvpop.policy import Budget, ModelIdentity, ModelShape, Policy
from kvpop.policy.dependencies import dependencies_digest
from kvpop.policy.user import UserEvictor
from kvpop.randomness import own_random_numbers, seed_generators

_LABELLED = re.compile(r"([^:=/]+)=(.+)")
_RANDOM_SOURCE = baseline_name(RANDOM_BASELINE)


class Labelled(NamedTuple):
    """A policy's name in tables, and the name that opens it."""

    label: str
    source: str

    @classmethod
    def parse(cls, name: str) -> "Labelled":
        """Read `SOURCE` or `LABEL=SOURCE`."""
        if not Path(name).exists() and (match := _LABELLED.fullmatch(name)):
            return cls(*match.groups())
        return cls(name.lower() if name.lower() in (DENSE, RANDOM_BASELINE) else name, name)


@dataclass(frozen=True)
class Arm:
    """`budget` is the one that arms are compared at; `limits` is what this one runs with. Dense has neither."""

    label: str
    source: str
    seed: int
    budget: int | None = None
    limits: Budget | None = None
    identity: str = DENSE
    released_identity: str = DENSE
    """What earlier releases called it, under which they stored its rows."""

    def protected(self, prompt_length: int | None) -> int:
        """Counted at the shared budget, so that an arm that pays for its state protects as much as the others."""
        assert self.limits is not None and self.budget is not None
        count = replace(self.limits, slots=self.budget).protected(prompt_length)
        return replace(self.limits, protect_prompt=count).protected(None)


@dataclass(frozen=True)
class Opener:
    """From a source to its policy. Those that the caller has `made` go by their keys."""

    shape: ModelShape | None
    made: Mapping[str, Policy]

    def __call__(self, source: str) -> LoadedPolicy:
        if source in self.made:
            # Nothing tells whether an object is the same as in an earlier run, so its rows are never taken from one.
            return replace(load_policy(self.made[source]), source_digest=uuid4().hex[:12])
        with own_random_numbers():
            # A class that draws its weights must have the same in every process.
            seed_generators(0)
            loaded = open_policy(source, self.shape, BASELINES | CONTROLS)
        if isinstance(loaded.policy, UserEvictor):
            description = {
                "file": loaded.source_digest,
                "contents": loaded.policy.contents(),
                "dependencies": dependencies_digest(loaded.policy.user_policy),
            }
            loaded.source_digest = digest("own policy", 1, description)
        return loaded


class PolicySet:
    """The policies that are compared. The random baseline is always among them.

    It also runs under the first allocation that they bring, which tells what scores add to budgets.
    """

    def __init__(
        self,
        named: Sequence[Labelled],
        shape: ModelShape | None = None,
        made: Mapping[str, Policy] | None = None,
    ) -> None:
        opener = Opener(shape, made or {})
        self.sources: dict[str, list[str]] = {}
        for label, source in dict.fromkeys(named):
            if label in (DENSE, RANDOM_BASELINE):
                if source.lower() not in (label, baseline_name(label)):
                    raise KvpopError(f"The label {label} is taken. Give {source} another.")
                check_not_an_export(source, "a row that every report has")
            if shown(label) != label:
                raise KvpopError(f"The name {label!r} cannot be printed. Give a plain one, as LABEL=POLICY.")
            if label != DENSE:
                self.sources.setdefault(label, []).append(source)
        self._random_was_named = RANDOM_BASELINE in self.sources
        self.sources[RANDOM_BASELINE] = [_RANDOM_SOURCE]
        self.loaded = {source: opener(source) for sources in self.sources.values() for source in sources}
        for label, sources in self.sources.items():
            if all(_has_own_allocation(self.loaded[source]) for source in sources):
                controls = self.sources.setdefault(
                    f"{RANDOM_BASELINE}@{label}", [f"{_RANDOM_SOURCE}@{each}" for each in sources]
                )
                self.loaded |= {source: opener(source) for source in controls}
                break
        self.leader = leader([self.loaded[_RANDOM_SOURCE], *self.loaded.values()])

    def sizes(self, compared: PolicyArgs, placement: Placement) -> list[CacheConfig]:
        """Return the sizes to compare at: those that were asked for, or else what `attach` gives the first export."""
        if compared.budget and compared.memory:
            raise KvpopError("budget and memory both say how large the cache is. Give one of them.")
        sizes = [CacheConfig(budget=each) for each in compared.budget] + [
            CacheConfig(memory=each) for each in compared.memory
        ]
        return sizes or [default_size(self.leader, placement)]

    def arms(self, compared: PolicyArgs, placement: Placement) -> list[Arm]:
        """Sinks and a window that are not given come from the first export, and are then the same for all.

        In a memory, each arm has the slots that fit, and is compared at the budget that random has at 16 bits.
        """
        protection = None if compared.protect_prompt == "own" else compared.protect_prompt
        leader = self.leader.policy
        shared = compared.common().or_else(
            CacheConfig(sinks=leader.sinks, window=leader.window, protect_prompt=protection)
        )
        sizes = {}
        for size in self.sizes(compared, placement):
            plain = replace(size.or_else(shared), bits=FULL_PRECISION, protect_prompt=False)
            sizes[resolve(self.loaded[_RANDOM_SOURCE], plain, placement).budget.slots] = size.or_else(shared)
        arms: list[Arm] = []
        for label in self.sources:
            own = [
                arm
                for slots, size in sizes.items()
                for arm in self._arms_at(label, slots, size, compared, placement)
            ]
            if not own:
                raise KvpopError(
                    f"{label} runs only at the budget it was trained for. Give that as --budget."
                )
            if taken := {arm.label for arm in own} & {arm.label for arm in arms}:
                raise KvpopError(f"Two policies would be shown as {min(taken)}. Give {label} another label.")
            arms += own
        return arms

    def _arms_at(
        self, label: str, slots: int, size: CacheConfig, compared: PolicyArgs, placement: Placement
    ) -> list[Arm]:
        seeds = list(dict.fromkeys(compared.seed))
        arms = []
        for bits in self._widths(label, compared.bits, size):
            for seed, source in self._by_seed(label, self.sources[label], size.budget, seeds):
                loaded = self.loaded[source]
                config = replace(size, bits=bits)
                if not loaded.policy.eviction.bounded:
                    # No size binds a gate, so it runs as it was trained, and the report gives its real bytes.
                    config = replace(config, memory=None)
                limits = resolve(loaded, config, placement).budget
                arms.append(Arm(_with_bits(label, limits.bits), source, seed, slots, limits))
        return list(dict.fromkeys(arms))

    def _widths(self, label: str, asked: Sequence[int], size: CacheConfig) -> list[int | None]:
        """Return the bits to run at. None leaves them to `resolve`, as `attach` does.

        random always runs at 16 too. A policy that cannot be quantized runs only so, if that was asked for at all.
        """
        quantizes = all(self.loaded[source].policy.eviction.steady for source in self.sources[label])
        if not asked:
            own = size.bits if quantizes else FULL_PRECISION
            return [FULL_PRECISION, own] if label == RANDOM_BASELINE else [own]
        if label == RANDOM_BASELINE:
            return [FULL_PRECISION, *(asked if self._random_was_named else ())]
        return [FULL_PRECISION] if FULL_PRECISION in asked and not quantizes else list(asked)

    def row_named(self, name: str, arms: Sequence[Arm]) -> str:
        """Return the label that `name` stands for. It may leave out the bits of a policy with one width."""
        labels = list(dict.fromkeys(arm.label for arm in arms))
        if name in (*labels, DENSE):
            return name
        found = {arm.label for arm in arms if arm.limits and arm.label == _with_bits(name, arm.limits.bits)}
        if len(found) != 1:
            raise KvpopError(f"--against {name} is none of the policies: {'; '.join(labels)}.")
        return found.pop()

    def bound(
        self,
        arm: Arm,
        model: ModelIdentity,
        dtype: torch.dtype,
        allow_other_weights: bool,
        charge_state: bool,
        smoothed: bool,
    ) -> Arm:
        """Check `arm` against the model, and fill in what depends on it. `smoothed` is of its quantized keys."""
        assert arm.limits is not None
        loaded = load_policy(self.loaded[arm.source])
        shape = model.shape
        limits = arm.limits
        loaded.check_model(model, allow_other_weights)
        limits.rules(shape)
        loaded.policy.bind(shape, limits, arm.seed, torch.device("cpu"))
        if charge_state and loaded.policy.eviction.bounded:
            state = sum(tensor.nbytes for tensor in loaded.policy.new_state(1).values())
            slot = slot_bytes(limits, shape, dtype)
            limits = replace(limits, slots=limits.slots - math.ceil(state / slot))
            loaded.policy.bind(shape, limits, arm.seed, torch.device("cpu"))
        # A user's policy may draw random numbers, which are seeded for it.
        drawn = f", seed {arm.seed}" if loaded.source_digest else ""
        suffix = _with_bits(drawn, limits.bits)
        if smoothed and limits.bits != FULL_PRECISION:
            suffix += ", smoothed"
        released = released_policy(loaded.description)
        return replace(
            arm, limits=limits, identity=loaded.identity + suffix, released_identity=released + suffix
        )

    def suits(self, arm: Arm, knows_future: bool, has_fact: bool) -> bool:
        policy = self.loaded[arm.source].policy if arm.limits else None
        if isinstance(policy, Oracle):
            return knows_future
        return has_fact or not isinstance(policy, Planted)

    def batches(self, arm: Arm) -> bool:
        """Whether rows may share a cache: a gate's storage, a planted fact and room for a prompt belong to one row."""
        if arm.limits is None:
            return True
        policy = self.loaded[arm.source].policy
        return policy.eviction.bounded and not (isinstance(policy, Planted) or arm.limits.sized_by_prompt)

    def _by_seed(
        self, label: str, sources: list[str], slots: int | None, seeds: Sequence[int]
    ) -> list[tuple[int, str]]:
        # A gate evicts the share it was trained to, whatever budget it is given.
        policies = {source: self.loaded[source].policy for source in sources}
        fitting = [
            name
            for name, policy in policies.items()
            if policy.eviction.bounded or slots in (None, policy.budget)
        ]
        if len(fitting) > 1 and len(fitting) != len(seeds):
            raise KvpopError(
                f"{len(fitting)} policies share the label {label}, so each stands for one training seed. "
                f"Give --seed {len(fitting)} seeds, or use other labels."
            )
        return list(zip(seeds, fitting * len(seeds), strict=False))


def _with_bits(name: str, bits: int) -> str:
    return name if bits == FULL_PRECISION else f"{name}, {bits} bits"


def _has_own_allocation(loaded: LoadedPolicy) -> bool:
    export = loaded.export
    return export is not None and loaded.policy.allocation is export.config.budget.allocation is not None
