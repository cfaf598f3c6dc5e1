"""From what a user calls a policy to the policy, checked against a model."""

import copy
import hashlib
import inspect
import os
import pkgutil
import re
import runpy
from dataclasses import dataclass, replace
from pathlib import Path

from kvpop.baselines import BASELINES, build_baseline
from kvpop.baselines.triattention import TriAttention
from kvpop.errors import KvpopError
from kvpop.export import Backbone, Export, read_export
from kvpop.export.hub import locate_export
from kvpop.policy import Budget, Policy
from kvpop.scorers import ScorerPolicy


@dataclass
class LoadedPolicy:
    """A policy, and the export it came from if it was trained."""

    policy: Policy
    export: Export | None = None
    source_digest: str = ""
    """Of the file that defines a user's policy, so that results do not outlive an edit."""

    @property
    def identity(self) -> str:
        """Tells apart any two policies that could give different results. Known once the policy is bound."""
        if self.export is None or not self.export.weights:
            return f"{self.policy.identity} {self.source_digest}".rstrip()
        return f"{self.policy.identity}, {self.export.config.tuning} weights {self.export.weights_digest}"

    def budget(
        self, slots: int | None, sinks: int | None, window: int | None, protect_prompt: bool | int | None
    ) -> Budget:
        """The settings given, with the policy's own defaults for those that are None."""
        policy = self.policy
        slots = policy.budget if slots is None else slots
        if slots is None:
            raise KvpopError("This policy has no budget of its own. Give one, such as a budget of 256.")
        return Budget(
            slots,
            policy.sinks if sinks is None else sinks,
            policy.window if window is None else window,
            policy.protect_prompt if protect_prompt is None else protect_prompt,
        )

    def check_backbone(self, actual: Backbone, allow_other_weights: bool) -> None:
        if isinstance(self.policy, TriAttention):
            self.policy.calibration.check(actual.name, None if allow_other_weights else actual.fingerprint)
        if self.export is None:
            return
        trained = self.export.config.backbone
        if str(trained.shape) != str(actual.shape):
            raise KvpopError(
                f"These scorers were trained for {trained.name} ({trained.shape}), not for {actual.name} "
                f"({actual.shape}). Use that model, or train scorers for this one with `kvpop fit`."
            )
        if trained.fingerprint != actual.fingerprint and not allow_other_weights:
            raise KvpopError(
                f"These scorers were trained for {trained}, not for {actual}. Train scorers for this model with "
                "`kvpop fit`, or set allow_other_weights if it is a fine-tune of that one."
            )


PolicyLike = str | os.PathLike[str] | Policy | LoadedPolicy


def load_policy(policy: PolicyLike) -> LoadedPolicy:
    # Copies, because binding a policy to one model must not disturb its use with another.
    if isinstance(policy, LoadedPolicy):
        return replace(policy, policy=copy.copy(policy.policy))
    if isinstance(policy, Policy):
        return LoadedPolicy(copy.copy(policy))
    if isinstance(policy, str) and policy.partition(":")[0].lower() in BASELINES:
        return LoadedPolicy(build_baseline(policy))
    folder = locate_export(os.fspath(policy)) if isinstance(policy, str | os.PathLike) else None
    if folder is None:
        shown = os.fspath(policy) if isinstance(policy, os.PathLike) else policy
        raise KvpopError(
            f"Unknown policy {shown!r}. Give one of {', '.join(BASELINES)}; an export's folder or Hub id; "
            "or an instance of kvpop.Policy."
        )
    export = read_export(folder)
    return LoadedPolicy(ScorerPolicy(export.scorer, export.config.budget), export)


def open_policy(name: str) -> LoadedPolicy:
    """A policy named on a command line, which may also be `MODULE:CLASS` or `FILE.py:CLASS`."""
    match = re.fullmatch(r"(.+\.py|[\w.]+):(\w+)", name)
    if match is None or match[1].lower() in BASELINES or Path(name).exists():
        return load_policy(name)
    place, attribute = match.groups()
    try:
        kind = runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, OSError, KeyError, AttributeError) as error:
        raise KvpopError(
            f"Cannot import the policy {name}: {error!r}. Give FILE.py:CLASS, or MODULE:CLASS on Python's path."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise KvpopError(f"{name} is not a subclass of kvpop.Policy. Name one.")
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise KvpopError(f"{name} is built without arguments ({error}). Give each a default.") from error
    source = Path(place if place.endswith(".py") else inspect.getfile(kind)).read_bytes()
    return LoadedPolicy(kind(), source_digest=hashlib.sha256(source).hexdigest()[:12])
