"""`kvpop generate`."""

import sys
from collections.abc import Iterator
from functools import partial

from rich.filesize import decimal

from kvpop.cli.options import parse
from kvpop.workflows.generate import generate


def _typed_turns() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def main(argv: list[str]) -> None:
    arguments = parse([generate], "generate", argv)
    totals = generate(**arguments, _turns=_typed_turns(), _show=partial(print, end="", flush=True))
    print(
        f"{totals.tokens} tokens, {totals.tokens / (totals.seconds or 1):.1f} a second (reading the prompt included). "
        f"Cache: {decimal(totals.cache_bytes)}; dense would hold {decimal(totals.dense_bytes)}.",
        file=sys.stderr,
    )
