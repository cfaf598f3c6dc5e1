"""`kvpop eval`."""

import shlex
from pathlib import Path
from typing import Any

from kvpop.cli.options import parse, with_named_configs
from kvpop.eval.report import Report, print_summary
from kvpop.eval.settings import GROUPS
from kvpop.named_configs import SUITES
from kvpop.workflows.evaluate import Evaluation

SUMMARY = "Compare policies with each other and with random eviction, at the same memory."


def parse_settings(argv: list[str]) -> dict[str, Any]:
    return parse(
        GROUPS,
        "eval",
        with_named_configs(argv, SUITES),
        f"{SUMMARY} Suites for --config: {', '.join(SUITES.paths)}.",
    )


def print_report(report: Report, output: str) -> None:
    print_summary(report.summary)
    if output:
        print(f"Report: {Path(output) / 'report.html'}")


def main(argv: list[str]) -> None:
    settings = parse_settings(argv)
    print_report(Evaluation(settings).run(shlex.join(["kvpop", "eval", *argv])), settings["output"])
