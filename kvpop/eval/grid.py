"""Which rows an evaluation wants, which of them are still missing, and what a finished one records."""

import hashlib
import json
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import product
from typing import Any, NamedTuple

from kvpop import __version__
from kvpop.eval.arms import Arm, PolicySet
from kvpop.eval.jobs import Item, Job, Outcome
from kvpop.eval.rows import DENSE, Row
from kvpop.eval.sections import Section
from kvpop.eval.tasks import Case
from kvpop.hf.completion import sample_seed
from kvpop.policy import EVEN


class _Wanted(NamedTuple):
    section: Section
    case: Case
    sample: int
    item: Item
    first_key: str
    """Its key in the first release, which knew less of the model."""


class Grid:
    """Rows that would be the same, such as a fixed policy's under two seeds, share a key and run once."""

    def __init__(
        self,
        sections: Sequence[Section],
        policy_set: PolicySet,
        arms: Sequence[Arm],
        model: str,
        settings: dict[str, Any],
        identity: dict[str, str],
        period: int | None,
    ) -> None:
        self._entrants = policy_set
        self._model = model
        self._settings = settings
        self._identity = identity
        self._period = period
        self._versions = {"kvpop": __version__, **{name: version(name) for name in ("torch", "transformers")}}
        dense = [Arm(DENSE, DENSE, seed) for seed in dict.fromkeys(arm.seed for arm in arms)]
        self._wanted = [
            wanted
            for section in sections
            for wanted in self._rows_of(section, [*(dense if section.sampling else []), *arms])
        ]
        self._by_key = {wanted.item.key: wanted for wanted in reversed(self._wanted)}

    def __len__(self) -> int:
        return len(self._by_key)

    def adopted(self, stored: dict[str, Row]) -> dict[str, Row]:
        """The first release's rows of a model of this name, under today's keys and judged by today's graders."""
        found = {}
        for key, (section, case, *_, first_key) in self._by_key.items():
            if key not in stored and (row := stored.get(first_key)) and row.model == self._model:
                outcome = {"score": row.score, "text": row.text, "truncated": row.truncated}
                found[key] = replace(row, key=key, **section.scored(case, outcome))
        return found

    def jobs(self, finished: Container[str], batch_size: int) -> list[Job]:
        groups: dict[tuple[Section, Any], list[Item]] = {}
        for wanted in self._wanted:
            if wanted.item.key not in finished and self._by_key[wanted.item.key] is wanted:
                shared = wanted.section.shared(wanted.case, wanted.item.arm)
                groups.setdefault((wanted.section, shared), []).append(wanted.item)
        return [
            job
            for (section, _), items in groups.items()
            for job in section.jobs(items, batch_size if self._entrants.batches(items[0].arm) else 1)
        ]

    def row(self, key: str, outcome: Outcome) -> Row:
        section, case, sample, item, _ = self._by_key[key]
        arm = item.arm
        limits = item.arm.limits
        return Row(
            task=section.name,
            case=case.id,
            policy=arm.label,
            budget=arm.budget,
            seed=arm.seed,
            sample=sample,
            model=self._model,
            identity=arm.identity,
            sinks=limits.sinks if limits else None,
            window=limits.window if limits else None,
            protect_prompt=limits.protect_prompt if limits else False,
            allocation=str((limits and limits.allocation) or EVEN),
            settings=self._settings | self._identity | section.settings,
            versions=self._versions,
            key=key,
            **section.scored(case, outcome),
        )

    def rows(self, finished: dict[str, Row]) -> list[Row]:
        return [
            replace(finished[item.key], policy=item.arm.label, seed=item.arm.seed)
            for item in (wanted.item for wanted in self._wanted)
        ]

    def _rows_of(self, section: Section, arms: Sequence[Arm]) -> Iterator[_Wanted]:
        sampled = section.sampling is not None and section.sampling.temperature != 0
        for case in section.cases:
            common = _digest(__version__, self._settings, section.name, section.settings, vars(case))
            if self._period and len(case.tokens) + section.settings.get("max_new_tokens", 0) > self._period:
                # Earlier releases did not wrap positions, so their rows of such a case are not ours.
                common = _digest(common, self._period)
            for arm, sample in product(arms, range(section.samples)):
                if self._entrants.suits(arm, section.sampling is None, case.fact is not None):
                    # Every policy draws the same noise for a sample, which keeps the comparison paired.
                    seed = sample_seed(arm.seed, f"{case.id}/{sample}") if sampled else 0
                    key = _digest(
                        common, arm.identity, arm.budget, arm.limits and arm.limits.record(), sample, seed
                    )
                    item = Item(
                        _digest(key, self._identity), arm, case.tokens, case.prompt_length, case.fact, seed
                    )
                    yield _Wanted(section, case, sample, item, key)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
