"""kvpop inside vLLM, beside stock vLLM with the same memory for keys and values."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from kvpop.bench.results import Figure, Ratio, RatioTarget, Result, Unit
from kvpop.bench.rivals import SCORERS, budget_of, policy_of
from kvpop.bench.workload import Workload
from kvpop.errors import KvpopError
from kvpop.export import Export, ExportConfig, write_export
from kvpop.hf.configs import shape_of
from kvpop.hf.identity import describe
from kvpop.scorers import ScorerPolicy
from kvpop.serving.offline import running_vllm
from kvpop.serving.settings import ServerConfig, Service

LENGTH = 4_096
# As in the Random Attention paper, nearly all of a request is generated.
_PROMPT = 128
# The memory holds so many whole dense requests, and two of vLLM's largest blocks, of which it reserves one.
_DENSE_REQUESTS = {"cpu": 1, "cuda": 16}
_SPARE_TOKENS = 256
# Ample memory for every request that kvpop holds would not fit the machine.
_AMPLE_REQUESTS = {"cpu": 15, "cuda": 64}
_BITS = 4
_LEAD = 8
_OURS = "kvpop"
_DENSE = "dense"
_AMPLE = "dense with ample memory"


class Load(NamedTuple):
    """`requests` arrive at once. A run is cut off at `deadline` seconds, but not before one of them has ended."""

    requests: int
    prompt: int
    length: int
    deadline: float = math.inf


class ServingRun(NamedTuple):
    seconds: float
    tokens: int
    first_tokens: list[float]
    """Seconds to each request's first token, of those that got one."""
    in_flight: list[int]
    """The requests that got a token, at each step."""
    at_full_length: int
    """The same at the step in which the first request ended."""


def beside_stock(model: PreTrainedModel, workload: Workload) -> Result:
    workload = replace(workload, slots=workload.budget.slots // 2)
    shape = shape_of(model.config)
    length = workload.length(LENGTH)
    itemsize = model.dtype.itemsize
    dense_request = shape.dense_bytes(length + _SPARE_TOKENS, itemsize)
    memory = shape.dense_bytes(length, itemsize) * (_DENSE_REQUESTS[model.device.type] - 1) + dense_request
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        settings = _settings(model, workload, Path(folder, "scorers"))
        page = Service(settings, model.config, model.dtype).layout().nbytes
        load = Load(memory // page - 1, workload.length(_PROMPT), length)
        arguments = {"dtype": model.dtype, "max_model_len": length, "max_num_seqs": load.requests}
        arguments |= {"skip_tokenizer_init": True, "enable_prefix_caching": False}

        def run(settings: ServerConfig | None, nbytes: int, load: Load) -> ServingRun:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                options = arguments | {"kv_cache_memory_bytes": nbytes}
                return process.submit(_serve, folder, settings, options, load).result()

        runs = {_OURS: run(settings, memory, load)}
        # Tokens of unfinished requests count, and early ones come fastest, so the cut favours dense.
        runs[_DENSE] = run(None, memory, load._replace(deadline=runs[_OURS].seconds))
        fitting = min(load.requests, _AMPLE_REQUESTS[model.device.type])
        runs[_AMPLE] = run(None, dense_request * fitting, load._replace(requests=fitting))
    title = f"{load.requests} requests of {length:,} tokens in vLLM, with {memory / 1e6:,.0f} MB for keys and values"
    return Result(
        f"{title} and {workload.budget.slots} slots of {_BITS} bits; ample is for {fitting} requests",
        _ratios(runs),
    )


def _ratios(runs: dict[str, ServingRun]) -> list[Ratio]:
    def figures(label: str, unit: Unit, samples: Callable[[ServingRun], list[float]]) -> dict[str, Figure]:
        return {name: Figure(f"{name}, {label}", unit, samples(run)) for name, run in runs.items()}

    token = figures("an output token", "seconds", lambda run: [run.seconds / run.tokens])
    first = figures("to the first token", "seconds", lambda run: run.first_tokens)
    full = figures("in flight at full length", "requests", lambda run: [run.at_full_length])
    mean = figures("in flight on average", "requests", lambda run: [fmean(run.in_flight)])
    return [
        Ratio("tokens a second, kvpop / dense", token[_DENSE], token[_OURS], RatioTarget("at least", _LEAD)),
        Ratio("tokens a second, kvpop / ample", token[_AMPLE], token[_OURS]),
        Ratio(
            "in flight at full length, kvpop / dense", full[_OURS], full[_DENSE], RatioTarget("at least", 12)
        ),
        Ratio("in flight on average, kvpop / dense", mean[_OURS], mean[_DENSE]),
        Ratio("first token, kvpop / dense", first[_OURS], first[_DENSE]),
        Ratio("first token, kvpop / ample", first[_OURS], first[_AMPLE]),
    ]


def _settings(model: PreTrainedModel, workload: Workload, folder: Path) -> ServerConfig:
    policy = policy_of(model, SCORERS, workload).policy
    budget = budget_of(model, SCORERS, workload)
    assert isinstance(policy, ScorerPolicy)
    if not workload.scorers:
        config = ExportConfig(backbone=describe(model), scorer=policy.scorer.config, budget=budget)
        write_export(Export(config, policy.scorer), folder)
    window = max(budget.window, policy.delay + 1)
    return ServerConfig(
        policy=workload.scorers or str(folder),
        budget=budget.slots,
        bits=_BITS,
        window=window,
        protect_prompt=False,
    )


def _serve(model: str, settings: ServerConfig | None, arguments: dict[str, Any], load: Load) -> ServingRun:
    """Serve a load, in a fresh process. It holds vLLM's scheduler and worker, so that each step can be counted."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with running_vllm(model, settings, arguments) as llm:
        _drive(llm, load._replace(length=load.prompt + 2))
        run = _drive(llm, load)
        if settings is not None and not all(llm.apply_model(_has_evicted)):
            raise KvpopError("Nothing was evicted, so this run measured dense attention. Lower --budget.")
    return run


def _drive(llm: Any, load: Load) -> ServingRun:
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine = llm.llm_engine
    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    prompts = torch.randint(
        vocabulary, (load.requests, load.prompt), generator=torch.Generator().manual_seed(0)
    )
    options = {
        "max_tokens": load.length - load.prompt,
        "ignore_eos": True,
        "output_kind": RequestOutputKind.DELTA,
    }
    start = perf_counter()
    rendered = engine.renderer.render_cmpl([{"prompt_token_ids": ids} for ids in prompts.tolist()])
    for index, prompt in enumerate(rendered):
        engine.add_request(str(index), prompt, SamplingParams(temperature=0, **options))
    first: dict[str, float] = {}
    in_flight = []
    at_full_length = 0
    tokens = 0
    while engine.has_unfinished_requests():
        if at_full_length and perf_counter() - start > load.deadline:
            break
        outputs = engine.step()
        for output in outputs:
            first.setdefault(output.request_id, perf_counter() - start)
            tokens += len(output.outputs[0].token_ids)
        if outputs:
            in_flight.append(len(outputs))
        if not at_full_length and any(output.finished for output in outputs):
            at_full_length = len(outputs)
    return ServingRun(perf_counter() - start, tokens, list(first.values()), in_flight, at_full_length)


def _has_evicted(model: Any) -> bool:
    """Whether some head holds a position beyond its count of slots."""
    pool = model.pages.engine.pool
    return bool(pool.view("positions").max() >= min(map(min, pool.spec.sizes)))
