"""Picks the subcommand, and turns bad input into one line."""

import argparse
import sys
from importlib import import_module

from kvpop import KvpopError, __version__
from kvpop.errors import shown

# Each is a module here with a `main(argv)`, imported only when it runs.
COMMANDS = {
    "plan": "find how much memory a request needs",
    "fit": "train scorers, which learn which tokens a model will need",
    "export": "turn a checkpoint into a folder of scorers",
    "generate": "generate text inside a fixed cache",
    "serve": "serve a model through vLLM, with a fixed cache for each request",
    "eval": "compare policies with each other and with random eviction",
    "ablate": "train and evaluate a grid of settings over seeds",
    "inspect": "show how long each token of a text survives",
    "traces": "let a model write its own training text",
    "calibrate": "measure a model's queries for the triattention baseline",
    "bench": "measure speed and memory",
}


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="kvpop",
        description="Run a language model inside a KV cache of fixed size, and train small scorers that choose which "
        "tokens stay in it.",
        epilog="`kvpop COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"kvpop {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        import_module(f"kvpop.cli.{command}").main(arguments[1:])
    except (KvpopError, OSError) as error:
        print(f"kvpop {command}: error: {shown(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as stop:
        print("\nStopped.", *getattr(stop, "__notes__", ()), file=sys.stderr)
        sys.exit(130)
