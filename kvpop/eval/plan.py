"""Which rows an evaluation wants, which of them are still missing, and what a finished one records."""

import hashlib
import json
from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from itertools import product
from typing import Any, NamedTuple

from kvpop import __version__
from kvpop.data import Document
from kvpop.errors import KvpopError
from kvpop.eval.arms import Arm, Entrants
from kvpop.eval.jobs import Item, Job, Outcome
from kvpop.eval.rows import DENSE, Row
from kvpop.eval.tasks import Case, Task
from kvpop.hf.completion import Sampling, sample_seed
from kvpop.policy import EVEN


@dataclass
class Section:
    """One task's cases. `kl` has no grader and no sampling."""

    name: str
    cases: list[Case]
    settings: dict[str, Any]
    task: Task | None = None
    sampling: Sampling | None = None
    samples: int = 1

    @classmethod
    def of_documents(cls, documents: Sequence[Document], length: int, last: int | None) -> "Section":
        # Two sources may give a document the same id, and statistics pair rows by it.
        unique = len({document.id for document in documents}) == len(documents)
        cases = [
            Case(each.id if unique else f"{index}:{each.id}", each.tokens.tolist(), each.prompt_length, None)
            for index, each in enumerate(documents)
        ]
        return cls("kl", cases, {"length": length} | ({"last": last} if last else {}))

    @classmethod
    def of_task(cls, task: Task, sampling: Sampling, samples: int) -> "Section":
        if task.greedy:
            sampling, samples = Sampling(task.max_new_tokens, temperature=0), 1
        return cls(task.name, task.cases, asdict(sampling), task, sampling, samples)

    def check_protection(self, arms: Sequence[Arm]) -> None:
        for arm in {(arm.budget, arm.limits): arm for arm in arms}.values():
            for case in self.cases:
                try:
                    arm.protected(case.prompt_length)
                except KvpopError as error:
                    raise KvpopError(f"{self.name}, case {case.id}: {error}") from error


class _Wanted(NamedTuple):
    section: Section
    case: Case
    sample: int
    item: Item


class Plan:
    """Rows that would be the same, such as a fixed policy's under two seeds, share a key and run once."""

    def __init__(
        self,
        sections: Sequence[Section],
        entrants: Entrants,
        arms: Sequence[Arm],
        model: str,
        settings: dict[str, Any],
        period: int | None,
    ) -> None:
        self._entrants, self._model, self._settings = entrants, model, settings
        self._period = period
        self._versions = {"kvpop": __version__, **{name: version(name) for name in ("torch", "transformers")}}
        dense = [Arm(DENSE, DENSE, seed) for seed in dict.fromkeys(arm.seed for arm in arms)]
        self._wanted = [
            wanted
            for section in sections
            for wanted in self._rows_of(section, [*(dense if section.task else []), *arms])
        ]
        self._by_key = {wanted.item.key: wanted for wanted in reversed(self._wanted)}

    def __len__(self) -> int:
        return len(self._by_key)

    def jobs(self, finished: Container[str], batch_size: int) -> list[Job]:
        groups: dict[tuple[Any, ...], list[_Wanted]] = {}
        for wanted in self._wanted:
            if wanted.item.key not in finished and self._by_key[wanted.item.key] is wanted:
                together = wanted.item.arm if wanted.section.task else wanted.case.id
                groups.setdefault((wanted.section.name, together), []).append(wanted)
        jobs = []
        for group in groups.values():
            items, section = [wanted.item for wanted in group], group[0].section
            size = (
                len(items)
                if section.task is None
                else batch_size
                if self._entrants.batches(items[0].arm)
                else 1
            )
            jobs += [
                Job(items[start : start + size], section.sampling, section.settings.get("last"))
                for start in range(0, len(items), size)
            ]
        return jobs

    def row(self, key: str, outcome: Outcome) -> Row:
        section, case, sample, item = self._by_key[key]
        arm, limits = item.arm, item.arm.limits
        if section.task is not None:
            right = section.task.grade(case, outcome["text"], outcome["truncated"])
            truncated = outcome["truncated"] if section.task.counts_truncation else None
            outcome = outcome | {"score": float(right), "truncated": truncated}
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
            settings=self._settings | section.settings,
            versions=self._versions,
            key=key,
            **outcome,
        )

    def rows(self, finished: dict[str, Row]) -> list[Row]:
        return [
            replace(finished[item.key], policy=item.arm.label, seed=item.arm.seed)
            for *_, item in self._wanted
        ]

    def _rows_of(self, section: Section, arms: Sequence[Arm]) -> Iterator[_Wanted]:
        sampled = section.sampling is not None and section.sampling.temperature != 0
        for case in section.cases:
            common = _digest(__version__, self._settings, section.name, section.settings, vars(case))
            if self._period and len(case.tokens) + section.settings.get("max_new_tokens", 0) > self._period:
                # Earlier releases did not wrap positions, so their rows of such a case are not ours.
                common = _digest(common, self._period)
            for arm, sample in product(arms, range(section.samples)):
                if self._entrants.suits(arm, section.name, case.fact is not None):
                    # Every policy draws the same noise for a sample, which keeps the comparison paired.
                    seed = sample_seed(arm.seed, f"{case.id}/{sample}") if sampled else 0
                    key = _digest(
                        common, arm.identity, arm.budget, arm.limits and arm.limits.record(), sample, seed
                    )
                    yield _Wanted(
                        section,
                        case,
                        sample,
                        Item(key, arm, case.tokens, case.prompt_length, case.fact, seed),
                    )


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
