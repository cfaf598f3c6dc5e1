"""`kvpop.evaluate`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from kvpop.data.sources import named
from kvpop.errors import KvpopError
from kvpop.eval.arms import Labelled, PolicySet
from kvpop.eval.grid import EvaluatedModel, Grid
from kvpop.eval.jobs import Job, Outcome
from kvpop.eval.report import Report, summarise
from kvpop.eval.report.result import check_report_folder
from kvpop.eval.rows import RANDOM_BASELINE, Results
from kvpop.eval.sections import load_section
from kvpop.eval.served import ServedWorker
from kvpop.eval.settings import GROUPS
from kvpop.eval.shards import run_sharded
from kvpop.eval.spot_check import come_out_again
from kvpop.eval.worker import Worker
from kvpop.hf.configs import rope_period, shape_of
from kvpop.hf.identity import describe, generation_settings, numerics
from kvpop.hf.probe import needs_smoothing
from kvpop.hf.source import ModelLike, ModelSource
from kvpop.kernels import FULL_PRECISION
from kvpop.keywords import typed
from kvpop.loading import path_name
from kvpop.named_configs import SUITES
from kvpop.policy import Policy
from kvpop.randomness import own_random_numbers
from kvpop.workflows.models import check_engine, model_name, open_model, placement, placement_for


def evaluate(
    model: ModelLike | None = None,
    policy: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **settings: Any,
) -> Report:
    """Compare policies with each other and with random eviction, at the same memory.

    Args:
        model: A Hub id, a folder or a loaded model. By default the one that the first export was trained for.
        policy: A baseline's name, an export or a `kvpop.Policy`; a list of them; or a dict of them by label.
        config: A suite's name or a YAML file. The other arguments win over it.
        tokenizer: By default the one stored under the model's name.
        settings: The flags of `kvpop eval`, such as `data="text.jsonl"` or `budget=[128, 256]`. `data` may also be a
            `datasets.Dataset` or a list of records.
    """
    settings = (SUITES.read(config) if config else {}) | settings
    if policy is not None:
        settings["policy"] = policy
    return Evaluation(settings, model, tokenizer).run()


class Evaluation:
    """Building it reads the data, and refuses all that can be known to fail without the model's weights."""

    @own_random_numbers()
    def __init__(
        self,
        settings: Mapping[str, Any],
        model: ModelLike | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        labelled, self._made = _policies(settings.get("policy"))
        data = None if settings.get("data") is None else named(settings["data"])
        given = {**settings, "policy": [each.source for each in labelled], "data": data}
        compared, cases, runtime = typed(given, GROUPS, unchecked=("data", "memory", "against"))
        self.compared = compared
        self.runtime = runtime
        check_engine(runtime.engine, runtime.engine_args, runtime.device)
        # Not by its truth: a compiled model has none.
        model = compared.model if model in (None, "") else model
        source = None if model == "" else ModelSource(model, tokenizer)
        self.policy_set = PolicySet(labelled, shape_of(source.config) if source else None, self._made)
        self.source = source = source or ModelSource(
            model_name("", list(self.policy_set.loaded.values())), tokenizer
        )
        self._check_placement()
        self.devices, self.precision = placement(runtime.device, runtime.dtype)
        placed = placement_for(source, runtime.device, runtime.dtype)
        self.arms = self.policy_set.arms(compared, placed)
        self._in_memory = self.policy_set.sizes(compared, placed)[0].memory is not None
        trained_length = self.policy_set.leader.default_length
        if cases.length is None and trained_length and not (compared.budget or compared.memory):
            # The usual length would fit that default size.
            cases = replace(cases, length=trained_length // 2)
        self.against = [self.policy_set.row_named(str(name), self.arms) for name in compared.against]
        source.check()
        largest = max(arm.budget or 0 for arm in self.arms)
        self.sections = [load_section(name, cases, source, largest) for name in dict.fromkeys(cases.task)]
        sources = (each for section in self.sections for each in section.sources if isinstance(each, str))
        self._inputs = [Path(each).expanduser().resolve() for each in sources]
        if runtime.output:
            check_report_folder(Path(runtime.output), self._inputs)
        self.results = Results(Path(runtime.output) if runtime.output else None)
        self._check_arms()
        self.served = (
            ServedWorker(source.name, self.sections, runtime.engine_args or {})
            if runtime.engine == "vllm"
            else None
        )
        if self.served:
            self.served.check(self.policy_set)

    @own_random_numbers()
    def run(self, command: str = "") -> Report:
        """`command` is what the report should say that it was made by."""
        with self.results.exclusive():
            return self._run(command)

    def _run(self, command: str) -> Report:
        compared = self.compared
        devices = self.devices
        here = devices[0] if len(devices) == 1 and not self.served else "cpu"
        network = self.source.loaded or open_model(self.source.name, here, self.precision)
        for section in self.sections:
            section.settle_sampling(network.generation_config)
        identity = describe(network)
        charged = compared.charge_state and not self._in_memory
        rounds = any(arm.limits and arm.limits.bits != FULL_PRECISION for arm in self.arms)
        smoothed = rounds and needs_smoothing(network)
        self.arms = [
            self.policy_set.bound(
                arm, identity, network.dtype, compared.allow_other_weights, charged, smoothed
            )
            for arm in self.arms
        ]
        self._check_arms()
        settings = {"fingerprint": identity.fingerprint, "dtype": numerics(network)}
        model = EvaluatedModel(
            name=self.source.name or identity.name,
            identity=identity,
            generation=generation_settings(network),
            numerics=settings | (self.served.row_settings if self.served else {}),
            rope_period=rope_period(self.source.config),
        )
        grid = Grid(self.sections, self.policy_set, self.arms, model)
        worker = Worker(network, self.source.tokenizer, self._made)
        self.results.reuse(grid.reused(self.results.rows, partial(come_out_again, worker=worker)))
        jobs = [
            job._replace(compile=self.runtime.compile)
            for job in grid.jobs(self.results.rows, self.runtime.batch_size)
        ]
        outcomes = self._outcomes(worker, devices, jobs)
        del network, worker
        finished = len(grid) - sum(len(job.items) for job in jobs)
        for key, outcome in tqdm(
            outcomes, "Evaluating", len(grid), initial=finished, unit="row", smoothing=0
        ):
            self.results.add(grid.row(key, outcome))
        rows = grid.rows(self.results.rows)
        report = Report(rows, summarise(rows, [*self.against, RANDOM_BASELINE]), command, self._inputs)
        if self.runtime.output:
            report.save(self.runtime.output)
        return report

    def _outcomes(self, worker: Worker, devices: list[str], jobs: list[Job]) -> Iterator[tuple[str, Outcome]]:
        if self.served:
            return self.served.run(jobs, worker.model.dtype)
        if len(devices) > 1:
            return run_sharded(self.source.name, worker.model.dtype, devices, jobs)
        return worker.run(jobs)

    def _check_placement(self) -> None:
        runtime = self.runtime
        loaded = self.source.loaded
        if loaded and (list(runtime.device), runtime.dtype, runtime.engine) != (
            ["auto"],
            "auto",
            "transformers",
        ):
            raise KvpopError(
                "A loaded model runs where and as it is. Leave out device, dtype and engine, or give its name."
            )
        self.source.check_repeatable()
        if self._made and (len(runtime.device) > 1 or runtime.engine == "vllm"):
            raise KvpopError(
                "Other processes cannot be given a policy that is an object. Name it as FILE.py:CLASS."
            )

    def _check_arms(self) -> None:
        for section in self.sections:
            section.check_protection(self.arms)
        knowledge = [(each.knows_future, each.cases[0].fact is not None) for each in self.sections]
        for arm in self.arms:
            if not any(self.policy_set.suits(arm, *known) for known in knowledge):
                raise KvpopError(
                    f"{arm.label} suits none of these tasks: oracle needs kl, and planted a probe."
                )


def _policies(given: Any) -> tuple[list[Labelled], dict[str, Policy]]:
    """Their labels and sources, and the objects that some of those sources stand for."""
    if not isinstance(given, Policy) and not given:
        raise KvpopError('Name at least one policy, such as policy="snapkv" or an export\'s folder.')
    listed = given if isinstance(given, list | tuple) else [given]
    labelled: list[Labelled] = []
    made = {}
    for key, policy in given.items() if isinstance(given, Mapping) else (("", each) for each in listed):
        label = str(key)
        if isinstance(policy, Policy):
            # In brackets, so that it hides no baseline and no folder.
            entry = Labelled(label or type(policy).__name__, f"<policy {len(labelled) + 1}>")
            made[entry.source] = policy
        elif isinstance(policy, os.PathLike):
            entry = Labelled(label or os.fspath(policy), path_name(policy))
        elif isinstance(policy, str):
            entry = Labelled(label, policy) if label else Labelled.parse(policy)
        else:
            raise KvpopError(
                f"A policy is a name, an export's folder or an instance of kvpop.Policy; got {policy!r}."
            )
        labelled.append(entry)
    labels = [each.label for each in labelled]
    for label, source in labelled:
        if source in made and labels.count(label) > 1:
            raise KvpopError(f"Two policies are called {label}. Give them in a dict, each under a label.")
    return labelled, made
