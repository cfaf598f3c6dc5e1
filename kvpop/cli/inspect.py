"""`kvpop inspect`."""

import sys

from kvpop.cli.options import run
from kvpop.workflows.inspect import inspect


def main(argv: list[str]) -> None:
    found = run(inspect, "inspect", argv)
    for note in found.notes:
        print(note, file=sys.stderr)
    print(f"Of {found.prompt_tokens} prompt tokens, alive after {found.tokens} tokens:")
    for label, kept in found.kept.items():
        print(
            f"  {label}: {kept.per_head:.0%} in a head, {kept.across_heads:.0%} in at least one head of a layer"
        )
    print(f"Wrote {found.page}.")
