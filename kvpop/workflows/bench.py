"""Running the measurements of speed and memory."""

import gc
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kvpop.bench.checks import check_kernels
from kvpop.bench.plot import write_plot
from kvpop.bench.results_file import ResultsFile
from kvpop.bench.suite import MEASUREMENTS, check_model, select
from kvpop.bench.workload import Workload
from kvpop.errors import KvpopError
from kvpop.eval.settings import Precision
from kvpop.export.bundled import DEFAULT_MODEL, PRETRAINED
from kvpop.files import check_writable
from kvpop.workflows.models import open_model


class BenchOutcome(NamedTuple):
    results: ResultsFile
    measured: list[str]
    skipped: list[str]
    """The measurements that were not asked for, or that time ran out for."""


def bench(
    *,
    model: str = DEFAULT_MODEL,
    scorers: str = "",
    only: Sequence[str] = (),
    kvpress: str = "",
    budget: int | None = None,
    rounds: int = 9,
    steps: int = 3,
    repeats: int = 3,
    shrink: int = 1,
    minutes: float = math.inf,
    device: str = "auto",
    dtype: Precision = "auto",
    output: str = "runs/bench",
) -> BenchOutcome:
    """Check the kernels, then measure speed and memory as ratios between rivals in one run.

    Args:
        model: A Hub id or a folder; or, with no download, random:qwen3-4b, random:qwen3-8b or tiny:llama.
        scorers: An export for it. The default model has pretrained; for others, random weights stand in.
        only: Some of target, sparse, sparse-backward, prefill-kernel, decode-kernel, throughput, lifetimes, launches,
            tiles, training, prefill, dense, backbone, bits, step-dtype, prefill-dtype, policies, position,
            prefill-memory, prefill-time, kvpress, serving and agents. The last two need vLLM, take longer than all
            the others, and run only if named.
        kvpress: The Python of an environment that has kvpress, to compare decoding with.
        budget: Tokens for each head: 512 unless shrunk. serving gets half of that, kvpress twice, and the kernels
            and throughput four times. Targets are judged only at 512.
        rounds: Samples of each short time, such as a decoding step's. Rivals take turns, round by round.
        steps: Calls in one such sample.
        repeats: Samples of each long time, such as a prefill's.
        shrink: Divide all lengths, the window and the default budget by this. Targets are then not judged.
        minutes: Start no further measurement after this long.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU (float16 on one without it) and float32 on the CPU. Only decoding's kernel
            follows it; the others are timed in bfloat16.
        output: A folder for this device's results file and its plot.
    """
    if not minutes > 0:
        raise KvpopError(f"--minutes must be above 0; got {minutes}.")
    deadline = time.monotonic() + 60 * minutes
    if not scorers and model == DEFAULT_MODEL:
        scorers = PRETRAINED
    workload = Workload(budget, shrink, rounds, steps, repeats, scorers, kvpress)
    chosen = select(only, workload)
    check_writable(Path(output, "results.json"))
    network = open_model(model, device, dtype)
    check_model(network, chosen, workload)
    results = ResultsFile(Path(output), network, workload)
    results.data["errors"] = check_kernels(network.device)
    measured: list[str] = []
    for name, measurement in chosen.items():
        if measured and time.monotonic() > deadline:
            break
        # Plain lines: a spinner's thread would compete with what is timed.
        print(f"Measuring {name} ({len(measured) + 1} of {len(chosen)})", file=sys.stderr)
        results.add(name, measurement.run(network, workload))
        measured.append(name)
        # The next one needs the memory of this one's caches.
        gc.collect()
    write_plot(results.data, results.path.with_suffix(".png"))
    skipped = [name for name in only or MEASUREMENTS if name not in measured]
    return BenchOutcome(results, measured, skipped)
