"""`kvpop traces`."""

from kvpop.cli.options import run
from kvpop.workflows.traces import traces


def main(argv: list[str]) -> None:
    written = run(traces, "traces", argv)
    print(f"{written.path} holds {written.traces} traces of these prompts, {written.new} of them new.")
