"""Agents' conversations through kvpop's HTTP server, beside stock vLLM's with the same memory for keys and values."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from kvpop.bench.conversations import Dialogue, ScriptedTurn, Traffic, TurnOutcome, converse, dialogues
from kvpop.bench.results import Figure, Ratio, RatioTarget, Result, Unit
from kvpop.bench.servers import running_server
from kvpop.bench.workload import Workload
from kvpop.errors import KvpopError
from kvpop.hf import shapes, tiny
from kvpop.hf.chat_marks import ChatMarks
from kvpop.hf.configs import shape_of
from kvpop.hf.models import load_tokenizer

LENGTH = 2_816
_TRAFFIC = Traffic(conversations=6, turns=21, system_tokens=400, turn_tokens=100, facts=4)
# A page takes the bytes of a dense conversation, divided by this.
_SAVING = 16
# The memory holds so many whole dense conversations, and two of vLLM's largest blocks, of which it reserves one.
_DENSE_CONVERSATIONS = {"cpu": 1, "cuda": 16}
_SPARE_TOKENS = 256
_STOCK_MODULE = "vllm.entrypoints.cli.main"
_OURS = "kvpop"
_DENSE = "dense"
_AMPLE = "dense with ample memory"


class AgentsRun(NamedTuple):
    seconds: float
    turns: list[TurnOutcome]


def check_model(model: PreTrainedModel) -> None:
    name = model.config.name_or_path
    if name.startswith((tiny.PREFIX, shapes.PREFIX)):
        raise KvpopError(
            f"agents serves a model by its name, and {name} is made on the spot. Give a Hub id or a folder."
        )
    ChatMarks.of(load_tokenizer(name)).check_finds_system()


def beside_stock_and_fp8(model: PreTrainedModel, workload: Workload) -> Result:
    tokenizer = load_tokenizer(model.config.name_or_path)
    scale = _DENSE_CONVERSATIONS[model.device.type]
    traffic = _TRAFFIC._replace(
        conversations=scale * _TRAFFIC.conversations,
        turns=max(2 * _TRAFFIC.facts, workload.length(_TRAFFIC.turns)),
    )
    conversations = dialogues(tokenizer, traffic)
    shape = shape_of(model.config)
    dense = shape.dense_bytes(LENGTH, model.dtype.itemsize)
    roomy = shape.dense_bytes(LENGTH + _SPARE_TOKENS, model.dtype.itemsize)
    memory = (scale - 1) * dense + roomy
    opening = [{"role": "system", "content": conversations[0].system}, {"role": "user", "content": "?"}]
    system_length = ChatMarks.of(tokenizer).system_length(
        tokenizer.apply_chat_template(opening, return_dict=False)  # type: ignore[arg-type]
    )
    ours = ["--policy", workload.scorers or "streaming", "--memory", str(dense // _SAVING)]
    ours += ["--protect_prompt", "system", "--longest_prompt", str(system_length)]
    has_fp8 = model.device.type == "cuda" or torch.backends.cpu.get_cpu_capability() == "AVX512"
    fp8 = "fp8" if has_fp8 else "dense with twice the memory, in place of fp8"
    servers = {
        _OURS: ("kvpop", memory, ours),
        _DENSE: (_STOCK_MODULE, memory, []),
        fp8: (_STOCK_MODULE, memory, ["--kv-cache-dtype", "fp8"])
        if has_fp8
        else (_STOCK_MODULE, 2 * memory, []),
        _AMPLE: (_STOCK_MODULE, traffic.conversations * roomy, []),
    }
    runs = {}
    for name, (module, nbytes, options) in servers.items():
        print(f"Serving: {name}", file=sys.stderr)
        runs[name] = _serve(model, module, [*options, "--kv-cache-memory-bytes", str(nbytes)], conversations)
    longest = max(turn.prompt_tokens for turn in runs[_OURS].turns)
    title = (
        f"{traffic.conversations} conversations of {traffic.turns} turns and up to {longest:,} tokens over HTTP, "
        f"with {memory / 1e6:,.0f} MB for keys and values and pages of {dense / _SAVING / 1e6:.1f} MB"
    )
    return Result(title, _ratios(runs, fp8))


def _serve(
    model: PreTrainedModel, module: str, options: Sequence[str], conversations: list[Dialogue]
) -> AgentsRun:
    name = model.config.name_or_path
    arguments = [name, *options, "--host", "127.0.0.1", "--enable-prompt-tokens-details"]
    arguments += ["--dtype", str(model.dtype).removeprefix("torch."), "--max-model-len", str(LENGTH)]
    arguments += ["--max-num-seqs", str(len(conversations))]
    if model.device.type == "cpu":
        # To compile takes minutes there, for each of the four.
        arguments.append("--enforce-eager")
    with TemporaryDirectory() as folder, running_server(module, arguments, Path(folder, "log")) as server:
        # Kernels compile at their first use. This shares no text with what is timed.
        warm_up = [Dialogue("Warm up.", [ScriptedTurn("Count: " + "one, two, " * 40, pause=0)] * 2)]
        asyncio.run(converse(server.address, name, warm_up))
        start = perf_counter()
        turns = asyncio.run(converse(server.address, name, conversations))
        return AgentsRun(perf_counter() - start, turns)


def _ratios(runs: dict[str, AgentsRun], fp8: str) -> list[Ratio]:
    def figures(label: str, unit: Unit, samples: Callable[[AgentsRun], list[float]]) -> dict[str, Figure]:
        return {name: Figure(f"{name}, {label}", unit, samples(run)) for name, run in runs.items()}

    turn = figures("a turn", "seconds", lambda run: [run.seconds / len(run.turns)])
    first = figures("to the first token", "seconds", lambda run: [each.first_token for each in run.turns])
    read = figures(
        "read in a turn",
        "tokens",
        lambda run: [fmean(each.prompt_tokens - each.cached_tokens for each in run.turns)],
    )
    recalled = figures(
        "early facts recalled",
        "share",
        lambda run: [fmean(each.recalled for each in run.turns if each.recalled is not None)],
    )
    targets = {_DENSE: RatioTarget("at least", 4), fp8: RatioTarget("at least", 3), _AMPLE: None}
    ratios = []
    for rival, target in targets.items():
        ratios += [
            Ratio(f"turns a second, kvpop / {rival}", turn[rival], turn[_OURS], target),
            Ratio(f"first token, kvpop / {rival}", first[_OURS], first[rival]),
            Ratio(f"tokens read, kvpop / {rival}", read[_OURS], read[rival]),
            Ratio(f"facts recalled, kvpop / {rival}", recalled[_OURS], recalled[rival]),
        ]
    return ratios
