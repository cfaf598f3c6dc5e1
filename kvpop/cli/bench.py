"""`kvpop bench`."""

from kvpop.bench.tables import print_report
from kvpop.cli.options import run
from kvpop.workflows.bench import bench


def main(argv: list[str]) -> None:
    results, measured, skipped = run(bench, "bench", argv)
    print_report(results.data, measured)
    if skipped:
        print(f"Not measured in this run: {', '.join(skipped)}.")
    print(f"Results: {results.path}")
