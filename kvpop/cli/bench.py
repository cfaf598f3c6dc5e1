"""`kvpop bench`."""

import json
import sys
from pathlib import Path

from kvpop.bench.report import build_report
from kvpop.bench.suite import MEASUREMENTS, check_model, select
from kvpop.bench.tables import print_report
from kvpop.bench.workload import Workload
from kvpop.cli.models import Precision, open_model
from kvpop.cli.options import run
from kvpop.files import atomic_path, check_writable

_ALL_MEASUREMENTS = list(MEASUREMENTS)


def bench(
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    only: list[str] = _ALL_MEASUREMENTS,
    budget: int | None = None,
    rounds: int = 9,
    steps: int = 3,
    repeats: int = 3,
    shrink: int = 1,
    device: str = "auto",
    dtype: Precision = "auto",
    output: str = "",
) -> None:
    """Measure the cache's speed and memory, as ratios between rivals in one run.

    Args:
        model: A Hub id, a folder, or tiny:llama.
        only: The measurements to take.
        budget: Slots for each KV head: 512 unless shrunk. Targets are judged only at 512.
        rounds: Samples of each decoding time. Rivals take turns, round by round.
        steps: Decoding steps in one sample.
        repeats: Samples of each prefill time.
        shrink: Divide all lengths, the window and the default budget by this. Targets are then not judged.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU and float32 on the CPU.
        output: A JSON file for every sample and ratio, with the device and the libraries' versions.
    """
    workload = Workload(budget, shrink, rounds, steps, repeats)
    chosen = select(only, workload)
    if output:
        check_writable(Path(output))
    network = open_model(model, device, dtype)
    check_model(network, chosen, workload)
    results = {}
    for index, (name, measurement) in enumerate(chosen.items(), 1):
        # Plain lines: a spinner's thread would compete with what is timed.
        print(f"Measuring {name} ({index} of {len(chosen)})", file=sys.stderr)
        results[name] = measurement.run(network, workload)
    report = build_report(network, workload, results)
    print_report(report)
    if output:
        with atomic_path(output) as draft:
            draft.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def main(argv: list[str]) -> None:
    run(bench, "bench", argv)
