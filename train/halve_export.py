"""Copies an export with its largest tensor in bf16, so that a large model's scorers fit the wheel.

Usage: python train/halve_export.py --export FOLDER --output FOLDER
"""

import sys
from pathlib import Path

from kvpop.cli.options import run
from kvpop.export.format import read_export, write_weights


def main(*, export: str, output: str) -> None:
    """Write the copy. It loads as any export does, and computes in fp32.

    Args:
        export: The folder that `kvpop fit` or `kvpop export` wrote.
        output: The copy's folder.
    """
    original = read_export(Path(export))
    weights = original.scorer.state_dict()
    largest = max(weights, key=lambda name: weights[name].numel())
    weights[largest] = weights[largest].bfloat16()
    write_weights(original.config, weights, original.weights, Path(output))


if __name__ == "__main__":
    run(main, "halve_export", sys.argv[1:])
