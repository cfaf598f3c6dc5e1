"""`kvpop eval`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from kvpop.cli.models import (
    EngineName,
    Precision,
    check_engine,
    model_name,
    open_model,
    placement,
    room_for,
    shipped_for,
)
from kvpop.cli.options import parse
from kvpop.data import Document, load_corpus
from kvpop.errors import KvpopError
from kvpop.eval.arms import Entrants
from kvpop.eval.plan import Plan, Section
from kvpop.eval.report import print_summary, summarise, write_report
from kvpop.eval.results import Results
from kvpop.eval.rows import DENSE, NULL
from kvpop.eval.served import ServedWorker
from kvpop.eval.shards import run_sharded
from kvpop.eval.tasks import TASKS, load_task
from kvpop.eval.worker import Worker
from kvpop.hf.completion import Sampling
from kvpop.hf.configs import rope_period, trained_length
from kvpop.hf.identity import describe, numerics
from kvpop.hf.models import load_config, load_tokenizer

_TASKS = ("kl", *TASKS)


def evaluate(
    *,
    policy: Sequence[str],
    task: Sequence[str] = ("kl",),
    data: Sequence[str] = (),
    model: str = "",
    budget: Sequence[int] = (),
    sinks: int | None = None,
    window: int | None = None,
    protect_prompt: bool | int | Literal["own"] = True,
    memory: Sequence[int | str] = (),
    bits: Sequence[int] = (16,),
    charge_state: bool = False,
    seed: Sequence[int] = (0,),
    against: Sequence[str] = (),
    length: int = 1024,
    last: int | None = None,
    prompt_length: int | None = None,
    limit: Sequence[int | str] = (),
    samples: int = 1,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    batch_size: int = 8,
    allow_code: bool = False,
    allow_other_weights: bool = False,
    device: Sequence[str] = ("auto",),
    dtype: Precision = "auto",
    engine: EngineName = "transformers",
    engine_args: dict[str, Any] | None = None,
    output: str = "",
    _command: str = "",
    _only_check: bool = False,
) -> None:
    """Compare policies with Random Attention, at the same memory and protection.

    Args:
        policy: Baselines, pretrained, exports, or MODULE:CLASS; LABEL=POLICY names one, and POLICY@EXPORT gives
            one that export's allocation. random is always among them.
        task: kl; a probe (passcode, planted-fact, fact-name, fact-place, fact-phrase, fact-identifier, fact-date,
            fact-number, multi-key, multi-value, variable-tracking, qa); or a benchmark (math500, gsm8k, aime24,
            aime25, hmmt, gpqa-diamond, humaneval, livecodebench).
        data: Text for kl, filler for a probe, or a benchmark's problems. TASK=SOURCE is for one task.
        model: A Hub id or a folder. This and the next three default to the first export's.
        budget: Slots for each KV head, on average.
        sinks: Leading tokens that always stay.
        window: Newest tokens that always stay.
        protect_prompt: true, false or a count of leading tokens for all policies; own gives each its default.
        memory: In place of a budget, the bytes that a sequence may take, such as 6MB. Each policy gets the slots
            that fit, and tables name the budget that random gets.
        bits: 16 stores keys and values in the model's dtype; 8 and 4 round them. random always runs at 16 too.
        charge_state: Take as many slots from a policy as its own state has bytes.
        seed: For sampling and random policies. Policies that share a label take one seed each.
        against: Labels to compare with, beside random.
        length: Tokens of a kl document, at most, and of a probe.
        last: Measure kl only on the last this many positions, and only in documents of the full length.
        prompt_length: Take this many leading tokens of each kl document as its prompt.
        limit: Use the first this many cases. TASK=COUNT is for one task.
        samples: Replies to each problem of a benchmark.
        max_new_tokens: A benchmark's longest reply.
        temperature: 0 is greedy. This and the next two default to the model's own.
        top_p: Sample from the likeliest tokens that have this much probability together.
        top_k: Sample from this many likeliest tokens.
        batch_size: Replies to generate at once.
        allow_code: Run the code that the model writes. It is limited in time and memory, but not sandboxed.
        allow_other_weights: Accept scorers that were trained for other weights of the same shape.
        device: cpu, cuda or cuda:N. Several devices share the work.
        dtype: auto is bfloat16 on a GPU and float32 on the CPU.
        engine: What generates. vllm is far faster with many long replies, and needs kvpop's vllm extra.
        engine_args: Arguments for vllm.LLM, as JSON, such as '{"tensor_parallel_size": 2}'.
        output: A folder for the rows and the report. Rows that it already holds are not computed again.
    """
    if min(samples, batch_size) < 1:
        raise KvpopError("--samples and --batch_size must be 1 or more.")
    if prompt_length is not None and prompt_length < 0:
        raise KvpopError(f"--prompt_length must be 0 or more; got {prompt_length}.")
    check_engine(engine, engine_args, device)
    entrants = Entrants(policy, shipped_for(model))
    protection = None if protect_prompt == "own" else protect_prompt
    policies = list(entrants.loaded.values())
    rooms = [room_for(each, model_name(model, policies), device, dtype) for each in memory]
    arms = entrants.arms(budget, list(dict.fromkeys(seed)), sinks, window, protection, bits, rooms)
    labels = dict.fromkeys(arm.label for arm in arms)
    for label in set(against) - {*labels, DENSE}:
        raise KvpopError(f"--against {label} is none of the policies: {'; '.join(labels)}.")
    devices, precision = placement(device, dtype)
    results = Results(Path(output) if output else None)
    name = model_name(model, policies)
    config, tokenizer, sections = load_config(name), load_tokenizer(name), []
    for each in dict.fromkeys(task):
        sources, count = _for_task(each, data, task), _limit(_for_task(each, limit, task))
        if each == "kl":
            documents = _documents(
                sources, tokenizer, length, last, count, max(arm.budget or 0 for arm in arms)
            )
            if max(len(document.tokens) for document in documents) > trained_length(config):
                raise KvpopError(
                    f"kl compares with the dense model, which is sound only for {trained_length(config)} tokens. "
                    "Lower --length to that."
                )
            if prompt_length is not None:
                documents = [document._replace(prompt_length=prompt_length) for document in documents]
            sections.append(Section.of_documents(documents, length, last))
        else:
            cases = load_task(
                each, tokenizer, data=sources, length=length, limit=count, allow_code=allow_code
            )
            longest = cases.max_new_tokens if max_new_tokens is None else max_new_tokens
            sections.append(Section.of_task(cases, Sampling(longest, temperature, top_p, top_k), samples))
        sections[-1].check_protection(arms)
    for arm in arms:
        if not any(entrants.suits(arm, each.name, each.cases[0].fact is not None) for each in sections):
            raise KvpopError(f"{arm.label} suits none of these tasks: oracle needs kl, and planted a probe.")
    served = ServedWorker(name, sections, engine_args or {}) if engine == "vllm" else None
    if served:
        served.check(entrants)
    if _only_check:
        return

    network = open_model(name, devices[0] if len(devices) == 1 and not served else "cpu", precision)
    backbone, weights = describe(network), network.dtype
    arms = [
        entrants.bound(arm, backbone, weights, allow_other_weights, charge_state and not rooms)
        for arm in arms
    ]
    for section in sections:
        section.check_protection(arms)
    settings = {"fingerprint": backbone.fingerprint, "dtype": numerics(network)}
    plan = Plan(
        sections,
        entrants,
        arms,
        name,
        settings | (served.row_settings if served else {}),
        rope_period(config),
    )
    jobs = plan.jobs(results.rows, batch_size)
    if served:
        outcomes = served.run(jobs, weights)
    elif len(devices) == 1:
        outcomes = Worker(network, tokenizer).run(jobs)
    else:
        outcomes = run_sharded(name, weights, devices, jobs)
    del network
    finished = len(plan) - sum(len(job.items) for job in jobs)
    for key, outcome in tqdm(outcomes, "Evaluating", len(plan), initial=finished, unit="row", smoothing=0):
        results.add(plan.row(key, outcome))

    rows = plan.rows(results.rows)
    summary = summarise(rows, [*against, NULL])
    print_summary(summary)
    if output:
        write_report(rows, summary, Path(output), _command)
        print(f"Report: {Path(output) / 'report.html'}")


def _for_task(task: str, values: Sequence[Any], tasks: Sequence[str]) -> list[str]:
    """The values given as TASK=VALUE for this task, or else those given for all."""
    if task not in _TASKS:
        raise KvpopError(f"There is no task {task!r}. Choose from: {', '.join(_TASKS)}.")
    given: dict[str, list[str]] = {}
    for value in map(str, values):
        owner, equals, rest = value.partition("=")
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


def _documents(
    sources: list[str], tokenizer: Any, length: int, last: int | None, limit: int | None, budget: int
) -> list[Document]:
    if not sources:
        raise KvpopError("The task kl needs text. Give --data a file, a folder, hf:NAME or builtin:held-out.")
    if length <= budget:
        raise KvpopError(
            f"--length {length} is not above the budget of {budget}, so nothing would be evicted."
        )
    if last is not None and not 0 < last <= length:
        raise KvpopError(f"--last must lie between 1 and --length ({length}); got {last}.")
    least = length if last else budget + 1
    return list(load_corpus(sources, tokenizer, length=length, min_length=least, limit=limit))


def main(argv: list[str]) -> None:
    evaluate(**parse(evaluate, "eval", argv), _command=shlex.join(["kvpop", "eval", *argv]))
