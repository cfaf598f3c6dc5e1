"""One task's part of an evaluation: its cases, how they are run together, and how each is scored."""

from collections.abc import Hashable, Sequence
from dataclasses import asdict
from typing import Any

from kvpop.data import load_corpus
from kvpop.data.sources import Records
from kvpop.errors import KvpopError
from kvpop.eval.arms import Arm
from kvpop.eval.jobs import Item, Job, Outcome
from kvpop.eval.settings import Cases
from kvpop.eval.tasks import TASKS, Case, load_task
from kvpop.eval.tasks.lookups import load_lookups
from kvpop.eval.tasks.probes import PROBES
from kvpop.hf.completion import Sampling
from kvpop.hf.source import ModelSource


class Section:
    """Built from the task's `name`, what was `asked`, the model, and the largest `budget` that is compared."""

    cases: list[Case]
    settings: dict[str, Any]
    """All that decides its rows, beside the case and the arm."""
    samples = 1
    sampling: Sampling | None = None
    """None if it generates nothing. Dense is then no arm but the measure."""
    knows_future = False
    """Whether an oracle can be told the whole text in advance."""

    def __init__(self, name: str, asked: Cases, model: ModelSource, budget: int) -> None:
        self.name = name
        self._asked = asked
        self.sources = _for_task(name, asked.data, asked.task)
        self._limit = _limit(_for_task(name, asked.limit, asked.task))
        self._load(model, budget)

    def _load(self, model: ModelSource, budget: int) -> None:
        raise NotImplementedError

    def shared(self, case: Case, arm: Arm) -> Hashable:
        """What the rows of one job have in common."""
        raise NotImplementedError

    def jobs(self, items: list[Item], batch_size: int) -> list[Job]:
        raise NotImplementedError

    def scored(self, case: Case, outcome: Outcome) -> Outcome:
        return outcome

    def settle_sampling(self, generation_config: Any) -> None:
        """Make a model that does not sample do so, if its replies are to differ."""
        if self.sampling is not None:
            self.sampling = self.sampling.for_samples(self.samples, generation_config)
            self.settings |= asdict(self.sampling)

    def check_protection(self, arms: Sequence[Arm]) -> None:
        for arm in {(arm.budget, arm.limits): arm for arm in arms}.values():
            for case in self.cases:
                try:
                    arm.protected(case.prompt_length)
                except KvpopError as error:
                    raise KvpopError(f"{self.name}, case {case.id}: {error}") from error


class Divergence(Section):
    """The task `kl`. A job is one document under all arms, which share its dense pass."""

    knows_future = True

    def _load(self, model: ModelSource, budget: int) -> None:
        length = self._asked.tokens
        last = self._asked.last
        prompt_length = self._asked.prompt_length
        if not self.sources:
            raise KvpopError(
                "The task kl needs text. Give --data a file, a folder, hf:NAME or builtin:held-out."
            )
        if length <= budget:
            raise KvpopError(
                f"--length {length} is not above the budget of {budget}, so nothing would be evicted. "
                "Raise it, or give a smaller --budget or --memory."
            )
        if last is not None and not 0 < last <= length:
            raise KvpopError(f"--last must lie between 1 and --length ({length}); got {last}.")
        least = length if last else budget + 1
        documents = list(
            load_corpus(self.sources, model.tokenizer, length=length, min_length=least, limit=self._limit)
        )
        model.check_length(max(len(document.tokens) for document in documents))
        if prompt_length is not None:
            documents = [document._replace(prompt_length=prompt_length) for document in documents]
        # Two sources may give a document the same id, and statistics pair rows by it.
        unique = len({document.id for document in documents}) == len(documents)
        self.cases = [
            Case(each.id if unique else f"{index}:{each.id}", each.tokens.tolist(), each.prompt_length, None)
            for index, each in enumerate(documents)
        ]
        self.settings = {"length": length} | ({"last": last} if last else {})

    def shared(self, case: Case, arm: Arm) -> Hashable:
        return case.id

    def jobs(self, items: list[Item], batch_size: int) -> list[Job]:
        return [Job(items, last=self._asked.last)]


class Lookups(Section):
    """The task `lookup`. A job is one document under all arms."""

    def _load(self, model: ModelSource, budget: int) -> None:
        self.cases = load_lookups(model.tokenizer, self.sources, self._asked.tokens, self._limit)
        lengths = {
            case.id: len(case.tokens) + max(len(question.tokens) for question in case.questions)
            for case in self.cases
        }
        longest = max(lengths, key=lengths.__getitem__)
        model.check_length(lengths[longest], f"Shorten the document {longest}, or lower length.")
        self.settings = {}

    def shared(self, case: Case, arm: Arm) -> Hashable:
        return case.id

    def jobs(self, items: list[Item], batch_size: int) -> list[Job]:
        return [Job(items)]


class Replies(Section):
    """A probe or a benchmark. A job is a batch under one arm."""

    def _load(self, model: ModelSource, budget: int) -> None:
        asked = self._asked
        if self.name in PROBES:
            model.check_length(asked.tokens)
        self._task = task = load_task(
            self.name,
            model.tokenizer,
            data=self.sources,
            length=asked.tokens,
            limit=self._limit,
            allow_code=asked.allow_code,
        )
        largest = max(task.cases, key=lambda case: len(case.tokens))
        model.check_length(len(largest.tokens), f"Leave out the case {largest.id}.")
        longest = task.max_new_tokens if asked.max_new_tokens is None else asked.max_new_tokens
        self.sampling = Sampling(longest, asked.temperature, asked.top_p, asked.top_k)
        self.samples = asked.samples
        if task.greedy:
            self.sampling = Sampling(task.max_new_tokens, temperature=0)
            self.samples = 1
        self.sampling.check_varies(self.samples)
        self.cases = task.cases
        self.settings = asdict(self.sampling)

    def shared(self, case: Case, arm: Arm) -> Hashable:
        return arm

    def jobs(self, items: list[Item], batch_size: int) -> list[Job]:
        return [
            Job(items[start : start + batch_size], self.sampling)
            for start in range(0, len(items), batch_size)
        ]

    def scored(self, case: Case, outcome: Outcome) -> Outcome:
        right = self._task.grade(case, outcome["text"], outcome["truncated"])
        truncated = outcome["truncated"] if self._task.counts_truncation else None
        return outcome | {"score": float(right), "truncated": truncated}


_TASKS: dict[str, type[Section]] = {"kl": Divergence, "lookup": Lookups, **dict.fromkeys(TASKS, Replies)}


def load_section(name: str, asked: Cases, model: ModelSource, budget: int) -> Section:
    if name not in _TASKS:
        raise KvpopError(f"There is no task {name!r}. Choose from: {', '.join(_TASKS)}.")
    return _TASKS[name](name, asked, model, budget)


def _for_task(task: str, values: Sequence[Any], tasks: Sequence[str]) -> list[Any]:
    """The values given as TASK=VALUE for this task, or else those given for all."""
    given: dict[str, list[Any]] = {}
    for value in (each if isinstance(each, Records) else str(each) for each in values):
        owner, equals, rest = str(value).partition("=")
        if equals and owner in _TASKS:
            if owner not in tasks:
                raise KvpopError(
                    f"{value} is for a task that --task does not name. Add it, or leave this out."
                )
            given.setdefault(owner, []).append(rest)
        else:
            given.setdefault("", []).append(value)
    return given.get(task) or given.get("", [])


def _limit(given: list[str]) -> int | None:
    if len(given) > 1 or not all(value.isdecimal() for value in given):
        raise KvpopError(f"--limit takes one count, or one TASK=COUNT for each task; got {' '.join(given)}.")
    return int(given[0]) if given else None
