"""From what a user calls a policy to the policy, checked against a model."""

import copy
import hashlib
import inspect
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kvpop.baselines import BASELINES, build_baseline
from kvpop.errors import KvpopError
from kvpop.export import Export, read_export
from kvpop.export.hub import locate_export
from kvpop.export.shipped import ANY_MODEL, PRETRAINED, Shipped
from kvpop.imports import CLASS_PATH, import_class
from kvpop.policy import EVEN, Allocation, ModelIdentity, ModelShape, Policy, Shares
from kvpop.policy.identity import contents_digest
from kvpop.scorers import ScorerPolicy, import_scorer


@dataclass
class LoadedPolicy:
    """A policy, and the export it came from if it was trained."""

    policy: Policy
    export: Export | None = None
    source_digest: str = ""
    """Of the file that defines a user's policy, so that results do not outlive an edit."""
    lender: Export | None = None
    """The export whose allocation it uses, if not its own."""
    allocation_given: bool = False
    default_length: int | None = None
    """For `pretrained`, the tokens of a training document. They decide its size when it is given none."""

    @property
    def exports(self) -> list[Export]:
        return [export for export in (self.export, self.lender) if export is not None]

    @property
    def identity(self) -> str:
        """Tells apart any two policies that could give different results. Known once the policy is bound."""
        if self.export is None or not self.export.weights:
            return f"{self.policy.identity} {self.source_digest}".rstrip()
        return f"{self.policy.identity}, {self.export.config.tuning} weights {self.export.weights_digest}"

    @property
    def contents(self) -> dict[str, str]:
        """What `identity` leaves out of a user's policy: its attributes, and its code where Python can find that."""
        own = [kind for kind in type(self.policy).__mro__[:-1] if not kind.__module__.startswith("kvpop.")]
        if not own:
            return {}
        layers = [*(vars(kind) for kind in reversed(own)), vars(self.policy)]
        attributes = {name: value for layer in layers for name, value in layer.items()}
        data = {
            name: value
            for name, value in attributes.items()
            # The defaults of `attach` are recorded as they take effect.
            if not (name.startswith("__") or name in vars(Policy))
            and (name in layers[-1] or not hasattr(value, "__get__"))
        }
        found = {"policy arguments": contents_digest(data)}
        with suppress(OSError, TypeError):
            found["policy code"] = contents_digest(inspect.getsource(type(self.policy).score))
        return found

    def allocated(self, allocation: "AllocationLike", shipped: Shipped = ANY_MODEL) -> "LoadedPolicy":
        """This policy, with its slots shared out in another way."""
        policy, lender = copy.copy(self.policy), None
        if isinstance(allocation, str) and allocation.lower() == EVEN:
            policy.allocation = None
        elif isinstance(allocation, str | os.PathLike):
            lender = load_policy(allocation, shipped).export
            if lender is None or lender.config.budget.allocation is None:
                raise KvpopError(
                    f"{allocation} has no allocation to lend. Name an export that `kvpop fit` calibrated, or {EVEN}."
                )
            policy.allocation = lender.config.budget.allocation
        elif isinstance(allocation, Allocation) and allocation == policy.allocation:
            lender = self.lender
        else:
            policy.allocation = (
                allocation if isinstance(allocation, Allocation) else Allocation.of(allocation)
            )
        if policy.allocation is not None and not policy.eviction.bounded:
            raise KvpopError("dms has no hard budget to share out. Leave the allocation out.")
        return replace(self, policy=policy, lender=lender, allocation_given=True)

    def check_shape(self, shape: ModelShape) -> None:
        for trained in (export.config.backbone for export in self.exports):
            if str(trained.shape) != str(shape):
                raise KvpopError(
                    f"These scorers were trained for {trained.name} ({trained.shape}), not for a model with "
                    f"{shape}. Use that model, or train scorers for this one with `kvpop fit`."
                )

    def check_weights(self, actual: ModelIdentity) -> None:
        self.policy.check_model(actual)
        for trained in (export.config.backbone for export in self.exports):
            if reason := trained.unlike(actual):
                raise KvpopError(
                    f"These scorers were trained for {trained}, not for {actual}: {reason}. Train scorers for this "
                    "model with `kvpop fit`, or set allow_other_weights if it is a close relative of that one, such "
                    "as a fine-tune."
                )

    def check_model(self, actual: ModelIdentity, allow_other_weights: bool) -> None:
        self.check_shape(actual.shape)
        if not allow_other_weights:
            self.check_weights(actual)


def leader(policies: Sequence[LoadedPolicy]) -> LoadedPolicy:
    """Whose defaults a comparison shares: the first export's, else those of the first policy that has a budget."""
    return min(policies, key=lambda each: (each.export is None, each.policy.budget is None))


PolicyLike = str | os.PathLike[str] | Policy | LoadedPolicy
AllocationLike = str | os.PathLike[str] | Allocation | Shares


def load_policy(policy: PolicyLike, shipped: Shipped = ANY_MODEL) -> LoadedPolicy:
    # Copies, because binding a policy to one model must not disturb its use with another.
    if isinstance(policy, LoadedPolicy):
        return replace(policy, policy=copy.copy(policy.policy))
    if isinstance(policy, Policy):
        return LoadedPolicy(copy.copy(policy))
    if isinstance(policy, str) and (pair := _with_lender(policy)):
        return load_policy(pair[0], shipped).allocated(pair[1], shipped)
    if isinstance(policy, str) and policy.partition(":")[0].lower() in BASELINES:
        return LoadedPolicy(build_baseline(policy))
    folder = locate_export(policy, shipped) if isinstance(policy, str | os.PathLike) else None
    if folder is None:
        shown = os.fspath(policy) if isinstance(policy, os.PathLike) else policy
        raise KvpopError(
            f"Unknown policy {shown!r}. Give one of {', '.join(BASELINES)}; an export's folder or Hub id; "
            "pretrained; or an instance of kvpop.Policy."
        )
    export = read_export(folder)
    loaded = LoadedPolicy(ScorerPolicy(export.scorer, export.config.budget), export)
    if isinstance(policy, str) and policy.lower() == PRETRAINED:
        data = export.config.training.get("config", {}).get("data", {})
        loaded.default_length = data.get("length")
    return loaded


def _with_lender(name: str) -> tuple[str, str] | None:
    """The two sides of `POLICY@ALLOCATION`. The name of a file or folder may also hold an @."""
    for at in re.finditer("@", name):
        policy, lender = name[: at.start()], name[at.end() :]
        # The path that this @ would be part of, up to the end of its file or folder.
        path = policy.rpartition("=")[2] + "@" + re.split("[/:,@]", lender)[0]
        if not Path(path).expanduser().exists():
            return policy, lender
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


def open_policy(name: str, shipped: Shipped = ANY_MODEL) -> LoadedPolicy:
    """A policy named on a command line, which may also name code: a policy's class, or `EXPORT+` its scorer's."""
    if pair := _with_lender(name):
        return open_policy(pair[0], shipped).allocated(_after_import(pair[1]), shipped)
    name = _after_import(name)
    place = name.rpartition(":")[0]
    if not re.fullmatch(CLASS_PATH, name) or place.lower() in BASELINES or Path(name).exists():
        return load_policy(name, shipped)
    kind = import_class(name, Policy, "policy")
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise KvpopError(f"{name} is built without arguments ({error}). Give each a default.") from error
    source = Path(place if place.endswith(".py") else inspect.getfile(kind)).read_bytes()
    return LoadedPolicy(kind(), source_digest=hashlib.sha256(source).hexdigest()[:12])
