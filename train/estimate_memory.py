"""Estimates a training config's peak memory on each device. kvpop/train/memory.py has the formula."""

import argparse
import sys
from pathlib import Path

from kvpop.errors import KvpopError
from kvpop.hf.models import load_config
from kvpop.named_configs import PRESETS
from kvpop.train.memory import Footprint, estimate

# So that the recipes' figures need no download.
_KNOWN = {"Qwen/Qwen3-4B-Instruct-2507": "random:qwen3-4b", "Qwen/Qwen3-8B": "random:qwen3-8b"}


def table_row(config: str | Path) -> str:
    path = PRESETS.locate(config)
    try:
        run = Footprint.of(PRESETS.read(path))
    except (KeyError, TypeError, ValueError) as error:
        raise KvpopError(
            f"Cannot estimate {path} ({error}). Give a training config that sets model.name, data.length "
            "and trainer.devices, the last as a number."
        ) from error
    parts = estimate(run, load_config(_KNOWN.get(run.recipe.name, run.recipe.name)))
    cells = [f"`{path.stem}`", str(run.ranks), *(f"{size / 2**30:.1f}" for size in (*parts, sum(parts)))]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", help="Presets or YAML files of kvpop fit")
    try:
        rows = [table_row(config) for config in parser.parse_args().configs]
    except (KvpopError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")
    print("| Recipe | GPUs | State | Gathered | Kept | Working | Estimate, GiB |", "|---" * 7 + "|", sep="\n")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
