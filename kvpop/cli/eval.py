"""`kvpop eval`."""

import shlex
from pathlib import Path
from typing import Any

from kvpop.cli.options import parse, with_named_configs
from kvpop.eval.report import Report, print_summary
from kvpop.eval.settings import GROUPS
from kvpop.named_configs import SUITES
from kvpop.workflows.evaluate import Evaluation


def parse_settings(argv: list[str]) -> dict[str, Any]:
    summary = "Compare policies with Random Attention, at the same memory and protection."
    return parse(
        GROUPS,
        "eval",
        with_named_configs(argv, SUITES),
        f"{summary} Suites for --config: {', '.join(SUITES.paths)}.",
    )


def print_report(report: Report, output: str) -> None:
    print_summary(report.summary)
    if output:
        print(f"Report: {Path(output) / 'report.html'}")


def main(argv: list[str]) -> None:
    settings = parse_settings(argv)
    print_report(Evaluation(settings).run(shlex.join(["kvpop", "eval", *argv])), settings["output"])
