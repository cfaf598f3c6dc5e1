"""`kvpop calibrate`."""

from kvpop.cli.options import run
from kvpop.workflows.calibrate import calibrate


def main(argv: list[str]) -> None:
    path = run(calibrate, "calibrate", argv)
    print(f"Use it as --policy triattention:calibration={path}")
