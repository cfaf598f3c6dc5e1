"""From what a user calls a policy to the policy, checked against a model."""

import copy
import hashlib
import inspect
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvpop.baselines import BASELINES, build_baseline
from kvpop.digests import digest
from kvpop.errors import KvpopError
from kvpop.export import Export, read_export
from kvpop.export.bundled import PRETRAINED
from kvpop.export.format import SCORERS_FILE
from kvpop.export.hub import locate_export
from kvpop.imports import CLASS_PATH, import_class
from kvpop.policy import EVEN, Allocation, Evictor, ModelIdentity, ModelShape, Policy, Shares
from kvpop.policy.user import UserEvictor
from kvpop.scorers import ScorerPolicy, import_scorer


@dataclass
class LoadedPolicy:
    """A policy, and the export it came from if it was trained."""

    policy: Evictor
    export: Export | None = None
    source_digest: str = ""
    """Of the file that defines a user's policy, so that results do not outlive an edit."""
    allocation_source: Export | None = None
    """The export whose allocation it uses, if not its own."""
    allocation_given: bool = False
    default_length: int | None = None
    """For `pretrained`, the tokens of a training document. They decide its size when it is given none."""

    @property
    def exports(self) -> list[Export]:
        return [export for export in (self.export, self.allocation_source) if export is not None]

    @property
    def description(self) -> dict[str, Any]:
        """All that decides its priorities, as `digest` takes it. It is known once the policy is bound."""
        return {
            "evictor": self.policy.describe(),
            "file": self.source_digest or None,
            "tuning": self.export and self.export.describe_tuning(),
        }

    @property
    def identity(self) -> str:
        """The `description` in one line: a baseline's options in full, and anything else by its digest."""
        description = self.description
        options = {key: value for key, value in description["evictor"].items() if value is not None}
        name = options.pop("name")
        if self.source_digest or not all(isinstance(value, int | float) for value in options.values()):
            return f"{name} {digest('policy', 1, description)[:12]}"
        listed = ", ".join(f"{key}={value}" for key, value in options.items())
        return f"{name}({listed})" if listed else name

    def allocated(self, allocation: "AllocationLike", shape: ModelShape | None = None) -> "LoadedPolicy":
        """This policy, with its slots shared out in another way."""
        policy = copy.copy(self.policy)
        allocation_source = None
        if isinstance(allocation, str) and allocation.lower() == EVEN:
            check_not_an_export(allocation, "the even allocation")
            policy.allocation = None
        elif isinstance(allocation, str | os.PathLike):
            allocation_source = load_policy(allocation, shape).export
            if allocation_source is None or allocation_source.config.budget.allocation is None:
                raise KvpopError(
                    f"{allocation} has no allocation to lend. Name an export that `kvpop fit` calibrated, or {EVEN}."
                )
            policy.allocation = allocation_source.config.budget.allocation
        elif isinstance(allocation, Allocation) and allocation == policy.allocation:
            allocation_source = self.allocation_source
        else:
            policy.allocation = (
                allocation if isinstance(allocation, Allocation) else Allocation.of(allocation)
            )
        return replace(self, policy=policy, allocation_source=allocation_source, allocation_given=True)

    def check_shape(self, shape: ModelShape) -> None:
        for trained in (export.config.backbone for export in self.exports):
            if not shape.fits_scorers_of(trained.shape):
                raise KvpopError(
                    f"These scorers were trained for {trained.name} ({trained.shape}), not for a model with "
                    f"{shape}. Use that model, or train scorers for this one with `kvpop fit`."
                )

    def check_weights(self, actual: ModelIdentity) -> None:
        self.policy.check_model(actual)
        for trained in (export.config.backbone for export in self.exports):
            if reason := trained.incompatibility(actual):
                raise KvpopError(
                    f"These scorers were trained for {trained}, not for {actual}: {reason}. Train scorers for this "
                    "model with `kvpop fit`, or set allow_other_weights if it is a close relative of that one, such "
                    "as a fine-tune."
                )

    def check_model(self, actual: ModelIdentity, allow_other_weights: bool) -> None:
        self.check_shape(actual.shape)
        if not allow_other_weights:
            self.check_weights(actual)
        elif (
            self.export
            and self.export.config.tuning == "full"
            and self.export.config.backbone.other_weights(actual)
        ):
            raise KvpopError(
                f"This export brings all of its model's weights, which would replace those of {actual.name}. Load "
                f"{self.export.config.backbone.name} for it, or train scorers for this model with `kvpop fit`."
            )


def leader(policies: Sequence[LoadedPolicy]) -> LoadedPolicy:
    """Whose defaults a comparison shares: the first export's, else those of the first policy that has a budget."""
    return min(policies, key=lambda each: (each.export is None, each.policy.budget is None))


@dataclass(frozen=True)
class Imported:
    """A policy named as in a command, so that it may name code to run: `FILE.py:CLASS`, or `EXPORT+FILE.py:CLASS`."""

    name: str


PolicyLike = str | os.PathLike[str] | Policy | Imported | Evictor | LoadedPolicy
AllocationLike = str | os.PathLike[str] | Allocation | Shares
Baselines = Mapping[str, type[Evictor]]


def load_policy(
    policy: PolicyLike, shape: ModelShape | None = None, baselines: Baselines = BASELINES
) -> LoadedPolicy:
    """Find the policy that a user names. `shape` says which scorers `pretrained` are.

    A name runs no code of theirs, unless it is `Imported`.
    """
    if isinstance(policy, Imported):
        return open_policy(policy.name, shape, baselines)
    # Copies, because binding a policy to one model must not disturb its use with another.
    if isinstance(policy, LoadedPolicy):
        return replace(policy, policy=copy.copy(policy.policy))
    if isinstance(policy, Policy):
        return LoadedPolicy(UserEvictor(copy.copy(policy)))
    if isinstance(policy, Evictor):
        return LoadedPolicy(copy.copy(policy))
    if isinstance(policy, str) and (pair := _with_allocation_source(policy)):
        return load_policy(pair[0], shape, baselines).allocated(pair[1], shape)
    if isinstance(policy, str) and policy.partition(":")[0].lower() in baselines:
        check_not_an_export(policy, f"a baseline, which is also called {baseline_name(policy)!r},")
        return LoadedPolicy(build_baseline(policy, baselines))
    folder = locate_export(policy, shape) if isinstance(policy, str | os.PathLike) else None
    if folder is None:
        shown = os.fspath(policy) if isinstance(policy, os.PathLike) else policy
        raise KvpopError(
            f"Unknown policy {shown!r}. Give one of {', '.join(baselines)}; an export's folder or Hub id; "
            "pretrained; or an instance of kvpop.Policy."
        )
    export = read_export(folder)
    loaded = LoadedPolicy(ScorerPolicy(export.scorer, export.config.budget), export)
    if isinstance(policy, str) and policy.lower() == PRETRAINED:
        data = export.config.training.get("config", {}).get("data", {})
        loaded.default_length = data.get("length")
    return loaded


def check_not_an_export(word: str, meaning: str) -> None:
    """Refuse a `word` that has a `meaning` of its own, if an export here is called so too."""
    if Path(word, SCORERS_FILE).exists():
        raise KvpopError(
            f"{word} names both {meaning} and an export in this folder. Write ./{word} for the export, or rename it."
        )


def baseline_name(name: str) -> str:
    """Return the name that means this baseline even beside an export that is called so: it has empty options."""
    return f"{name}:"


def path_name(path: os.PathLike[str]) -> str:
    """Return the name that means this folder, and never a baseline or a Hub id."""
    return os.path.join(os.curdir, Path(path).expanduser())  # noqa: PTH118, as Path drops the dot


def _with_allocation_source(name: str) -> tuple[str, str] | None:
    """Return the two sides of `POLICY@ALLOCATION`. The name of a file or folder may also hold an @."""
    for at in re.finditer("@", name):
        policy = name[: at.start()]
        allocation_source = name[at.end() :]
        # The path that this @ would be part of, up to the end of its file or folder.
        path = policy.rpartition("=")[2] + "@" + re.split("[/:,@]", allocation_source)[0]
        if not Path(path).expanduser().exists():
            return policy, allocation_source
    return None


def split_scorer(name: str) -> tuple[str, str]:
    """The two sides of `EXPORT+FILE.py:CLASS`. The name of a file or folder may also hold a +."""
    export, _, scorer = name.rpartition("+")
    whole = Path(name).exists() or Path(name.rpartition(":")[0]).is_file()
    return (export, scorer) if export and re.fullmatch(CLASS_PATH, scorer) and not whole else (name, "")


def _after_import(name: str) -> str:
    export, scorer = split_scorer(name)
    if scorer:
        import_scorer(scorer)
    return export


def open_policy(
    name: PolicyLike, shape: ModelShape | None = None, baselines: Baselines = BASELINES
) -> LoadedPolicy:
    """As `load_policy`, for a name that may also be of code: a policy's class, or `EXPORT+` its scorer's."""
    if not isinstance(name, str):
        return load_policy(name, shape, baselines)
    if pair := _with_allocation_source(name):
        return open_policy(pair[0], shape, baselines).allocated(_after_import(pair[1]), shape)
    name = _after_import(name)
    place = name.rpartition(":")[0]
    if not re.fullmatch(CLASS_PATH, name) or place.lower() in baselines or Path(name).exists():
        return load_policy(name, shape, baselines)
    kind = import_class(name, Policy, "policy")
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise KvpopError(f"{name} is built without arguments ({error}). Give each a default.") from error
    source = Path(place if place.endswith(".py") else inspect.getfile(kind)).read_bytes()
    return LoadedPolicy(UserEvictor(kind()), source_digest=hashlib.sha256(source).hexdigest()[:12])
