"""`kvpop bench`."""

from kvpop.bench.tables import print_report
from kvpop.cli.options import run
from kvpop.workflows.bench import bench


def main(argv: list[str]) -> None:
    report, taken, left = run(bench, "bench", argv)
    print_report(report.data, taken)
    if left:
        print(f"Not measured in this run: {', '.join(left)}.")
    print(f"Results: {report.path}")
