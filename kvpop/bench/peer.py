"""Decoding beside kvpress, which runs in a process of its own and takes turns with ours."""

import json
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import PreTrainedModel

from kvpop.bench.results import Ratio, RatioTarget, Result
from kvpop.bench.rivals import NO_ATTENTION, SCORERS, decoder_without_attention, full_decoder
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import BATCH, Workload
from kvpop.errors import KvpopError

_SCRIPT = Path(__file__).with_name("kvpress_peer.py")
_INTERVAL = 32


def check_peer(python: str) -> None:
    probe = "import importlib.metadata as m; m.version('kvpress')"
    try:
        subprocess.run([python, "-c", probe], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise KvpopError(
            f"--kvpress must name a Python that has kvpress, such as .kvpress/bin/python; got {python!r}."
        ) from error


def beside_kvpress(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a step against the press, which compresses at every step, as we do, or in rounds, which cost it less.

    A sample is one round.
    """
    interval = max(2, workload.length(_INTERVAL))
    slots = workload.budget.slots
    with ExitStack() as stack:
        ours = full_decoder(stack, model, SCORERS, workload, BATCH)
        folder = stack.enter_context(TemporaryDirectory())
        model.save_pretrained(folder)
        settings = {"model": folder, "device": str(model.device), "threads": torch.get_num_threads()}
        settings |= {"batch": BATCH, "slots": slots, "intervals": [1, interval]}
        # -P keeps this folder's modules off the script's path.
        command = [workload.kvpress, "-P", str(_SCRIPT), json.dumps(settings)]
        peer = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        versions = _answer(peer)
        rivals: dict[str, Callable[[], object]] = {
            f"kvpress, interval {each}": partial(_step, peer, each) for each in (1, interval)
        }
        costs = dict.fromkeys([*rivals, SCORERS], ours.cost)
        backbone = decoder_without_attention(stack, model, BATCH)
        rivals |= {SCORERS: ours, NO_ATTENTION: backbone}
        costs[NO_ATTENTION] = backbone.cost
        times = interleaved(
            rivals, model.device, rounds=workload.repeats, calls=interval, warm_up=2, costs=costs
        )
    own = times.pop(SCORERS)
    no_attention = times.pop(NO_ATTENTION)
    ratios = [Ratio.of(time, own, RatioTarget("at least", 2, "cpu")) for time in times.values()]
    # No cache at all could lead by more than this.
    ratios.append(Ratio.of(times[f"kvpress, interval {interval}"], no_attention))
    return Result(
        f"A step against the decoding press with StreamingLLM's score ({versions}), batch {BATCH}, {slots:,} slots",
        ratios,
    )


def _step(peer: subprocess.Popen[str], interval: int) -> None:
    print(interval, file=peer.stdin, flush=True)
    _answer(peer)


def _answer(peer: subprocess.Popen[str]) -> str:
    assert peer.stdout is not None
    if line := peer.stdout.readline():
        return line.strip()
    raise KvpopError("kvpress stopped with the error above. The comparison was written for kvpress 0.5.5.")
