"""Which rows an evaluation wants, which of them are still missing, and what a finished one records."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import product
from typing import Any, NamedTuple

from kvpop import __version__
from kvpop.digests import digest
from kvpop.eval.arms import Arm, PolicySet
from kvpop.eval.jobs import Item, Job, Outcome
from kvpop.eval.rows import DENSE, Row
from kvpop.eval.sections import Section
from kvpop.eval.spot_check import Doubtful
from kvpop.eval.tasks import Case
from kvpop.hf.completion import sample_seed
from kvpop.migrations.records import ReleasedResults, ResultKeys
from kvpop.policy import EVEN, ModelIdentity


class EvaluatedModel(NamedTuple):
    """The model under evaluation, as its rows record it."""

    name: str
    identity: ModelIdentity
    generation: dict[str, Any]
    numerics: dict[str, Any]
    """Its fingerprint and dtype, and the engine that runs it."""
    rope_period: int | None


class _WantedRow(NamedTuple):
    section: Section
    case: Case
    sample: int
    item: Item
    released_keys: ResultKeys


class Grid:
    """Rows that would be the same, such as a fixed policy's under two seeds, share a key and run once."""

    def __init__(
        self, sections: Sequence[Section], policies: PolicySet, arms: Sequence[Arm], model: EvaluatedModel
    ) -> None:
        self._policies = policies
        self._model = model
        self._settings = model.numerics | {
            "identity": model.identity.digest,
            "generation": digest("generation settings", 1, model.generation),
        }
        self._released = ReleasedResults(model.numerics, model.identity, model.generation)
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

    def reused(
        self, stored: Mapping[str, Row], confirm: Callable[[Sequence[Doubtful]], bool]
    ) -> dict[str, Row]:
        """Return the wanted rows that any release stored, under today's keys and judged by today's graders.

        Those that may be another model's count only if `confirm` passes them.
        """
        found = {}
        doubtful = []
        for key, (section, _, _, item, released) in self._by_key.items():
            if row := stored.get(key) or released.certain(stored):
                found[key] = row
            elif row := released.doubtful(stored, self._model.name):
                doubtful.append(Doubtful(section, item, row))
        if doubtful and confirm(doubtful):
            found |= {each.item.key: each.row for each in doubtful}
        return {key: self._regraded(key, row) for key, row in found.items()}

    def _regraded(self, key: str, row: Row) -> Row:
        wanted = self._by_key[key]
        outcome = {"score": row.score, "text": row.text, "truncated": row.truncated}
        scored = wanted.section.scored(wanted.case, outcome)
        return replace(row, key=key, identity=wanted.item.arm.identity, **scored)

    def jobs(self, finished: Container[str], batch_size: int) -> list[Job]:
        groups: dict[tuple[Section, Any], list[Item]] = {}
        for wanted in self._wanted:
            if wanted.item.key not in finished and self._by_key[wanted.item.key] is wanted:
                shared = wanted.section.shared(wanted.case, wanted.item.arm)
                groups.setdefault((wanted.section, shared), []).append(wanted.item)
        return [
            job
            for (section, _), items in groups.items()
            for job in section.jobs(items, batch_size if self._policies.batches(items[0].arm) else 1)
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
            model=self._model.name,
            identity=arm.identity,
            sinks=limits.sinks if limits else None,
            window=limits.window if limits else None,
            protect_prompt=limits.plain_protection if limits else False,
            allocation=str((limits and limits.allocation) or EVEN),
            settings=self._settings | section.settings,
            versions=self._versions,
            key=key,
            **section.scored(case, outcome),
        )

    def rows(self, finished: dict[str, Row]) -> list[Row]:
        return [
            replace(finished[item.key], policy=item.arm.label, seed=item.arm.seed)
            for item in (wanted.item for wanted in self._wanted)
        ]

    def _rows_of(self, section: Section, arms: Sequence[Arm]) -> Iterator[_WantedRow]:
        sampled = section.sampling is not None and section.sampling.temperature != 0
        budgets = {arm: arm.limits and arm.limits.describe() for arm in arms}
        for case in section.cases:
            case_key, released_case = self._keys_of_case(section, case)
            for arm, sample in product(arms, range(section.samples)):
                if not self._policies.suits(arm, section.knows_future, case.fact is not None):
                    continue
                # Every policy draws the same noise for a sample, which keeps the comparison paired.
                seed = sample_seed(arm.seed, f"{case.id}/{sample}") if sampled else 0
                description = {
                    "case": case_key,
                    "policy": arm.identity,
                    "compared_at": arm.budget,
                    "budget": budgets[arm],
                    "sample": sample,
                    "seed": seed,
                }
                key = digest("result", 1, description)
                item = Item(key, arm, case.tokens, case.prompt_length, case.fact, seed, case.questions)
                released = self._released.keys(released_case, arm.released_identity, description)
                yield _WantedRow(section, case, sample, item, released)

    def _keys_of_case(self, section: Section, case: Case) -> tuple[str, str]:
        """Return what all rows of a case share: as it is named today, and by earlier releases."""
        fields: dict[str, Any] = {
            "id": case.id,
            "tokens": case.tokens,
            "prompt_length": case.prompt_length,
            "answer": case.answer,
            "fact": case.fact,
        }
        if case.questions:
            fields["questions"] = [list(question) for question in case.questions]
        description = {
            "model": self._settings,
            "task": section.name,
            "settings": section.settings,
            "case": fields,
        }
        released = self._released.case(section.name, section.settings, fields, self._model.rope_period)
        return digest("case", 1, description), released
