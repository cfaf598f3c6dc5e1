"""Writes the pages beside it from kvpop's signatures and docstrings. `make docs` runs it."""

import argparse
import ast
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import docstring_parser

import kvpop
from kvpop.cache_config import CacheConfig, CommonSettings
from kvpop.cli import eval as eval_command
from kvpop.cli import plan, serve
from kvpop.cli.main import COMMANDS
from kvpop.cli.options import parser_of
from kvpop.eval.report import Report
from kvpop.eval.settings import GROUPS
from kvpop.train.config import RUN_OPTIONS, SEED_HELP, TRAINER_DEFAULTS
from kvpop.train.recipe import Recipe
from kvpop.train.run import Run
from kvpop.workflows.plan import Plan

NOTICE = "<!-- Written by generate.py: edit the docstrings, and run `make docs`. -->"
TERMS = "[Concepts](../concepts.md) defines the terms."
EXAMPLE = """```yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, budget: 256}
data: {train: "builtin:docs"}
trainer: {max_steps: 200}
```"""
# Each class, with the members that programs may rely on.
CLASSES = {
    kvpop.FixedCache: "prefill fork reset save load as_argument nbytes peak_slots positions",
    Run: "export model tokenizer measures checkpoint is_main verdict",
    Report: "rows summary table page save",
    Plan: "shrinkable training_refusal serving_refusal sizes training_bytes budget bits nbytes kl line to_json",
    kvpop.ScorerTraining: "export model tokenizer",
    kvpop.TextData: "",
    kvpop.LayerScorer: "forward",
    kvpop.Policy: "score state",
    kvpop.Tokens: "layer keys values positions hidden counts state",
    kvpop.Imported: "",
    kvpop.KvpopError: "",
}


def prose(text: str | None) -> str:
    return " ".join((text or "").split())


def table(heads: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in rows]
    if lines:
        yield "\n".join([f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *lines])


def option(name: str, default: Any, meaning: str | None, kind: Any = None) -> list[str]:
    """Two columns, which fit a phone."""
    if get_origin(kind) is Literal:
        meaning = f"{meaning} One of {', '.join(f'`{each}`' for each in get_args(kind))}."
    if default not in (None, "", (), [], MISSING, argparse.SUPPRESS, inspect.Parameter.empty):
        shown = " ".join(map(str, default)) if isinstance(default, list | tuple) else default
        meaning = f"{meaning} Default: `{str(shown).lower() if isinstance(shown, bool) else shown}`."
    return [f"`{name}`", prose(meaning)]


def call(name: str, function: Callable[..., Any]) -> str:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return name + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def described(thing: Any, name: str) -> Iterator[str]:
    doc = docstring_parser.parse(inspect.getdoc(thing) or "")
    yield f"## `{name}`"
    if doc.params and thing is not kvpop.TextData:
        yield f"```text\n{call(name, thing)}\n```"
    yield prose(doc.description)
    if thing is kvpop.TextData:
        yield "Its arguments are [the keys under `data`](config.md#data)."
    else:
        yield from table(
            ["Argument", "Meaning"], ([f"`{p.arg_name}`", prose(p.description)] for p in doc.params)
        )


def member(owner: type, name: str) -> list[str]:
    found = getattr(owner, name, None)
    if inspect.isfunction(found):
        doc = docstring_parser.parse(found.__doc__ or "")
        arguments = (f"`{each.arg_name}`: {each.description}" for each in doc.params)
        return [f"`{call(name, found)}`", prose(" ".join([doc.description or "", *arguments]))]
    if isinstance(found, property):
        return [f"`{name}`", prose(found.__doc__)]
    body = ast.parse(inspect.getsource(owner)).body[0].body
    (note,) = (after for field, after in pairwise(body) if ast.unparse(field).startswith(f"{name}:"))
    return [f"`{name}`", prose(note.value.value)]


def python_page() -> Iterator[str]:
    yield "# Python reference"
    yield f"Programs may rely on these names; all others are internal. {TERMS}"
    for name in ("attach", "fit", "evaluate", "plan"):
        yield from described(getattr(kvpop, name), f"kvpop.{name}")
        if name == "attach":
            yield from keys_of(CacheConfig, "Setting")
            yield from keys_of(CommonSettings, "Setting")
    for owner, members in CLASSES.items():
        yield from described(owner, f"{'kvpop.' * (owner.__name__ in kvpop.__all__)}{owner.__name__}")
        yield from table(["Member", "Meaning"], (member(owner, name) for name in members.split()))


def parser_for(command: str) -> argparse.ArgumentParser:
    """Of any command but `fit`, whose flags are the config's keys."""
    if command == "serve":
        return serve.parser_of_serve()
    if command == "eval":
        return parser_of(GROUPS, command, eval_command.SUMMARY)
    own = plan.SIGNATURES if command == "plan" else [getattr(import_module(f"kvpop.cli.{command}"), command)]
    return parser_of(own, command)


def commands_page() -> Iterator[str]:
    yield "# Command reference"
    yield (
        "`kvpop COMMAND --help` prints the same. Every command but `serve` also reads its options from a YAML file, "
        f"with `--config FILE`. {TERMS}"
    )
    for command in COMMANDS:
        yield f"## `kvpop {command}`"
        if command == "fit":
            yield "Train scorers. `kvpop fit MODEL` [needs nothing else](../training.md#with-no-data)."
            yield "Each [config key](config.md) is a flag, such as `--model.budget 256`."
            continue
        parser = parser_for(command)
        yield from map(prose, filter(None, [parser.description, parser.epilog]))
        actions = (each for each in parser._actions if not re.search("^(help|config)$|print_", each.dest))
        rows = [
            option(
                next(iter(x.option_strings), x.dest.upper()), x.default, x.help, getattr(x, "_typehint", None)
            )
            for x in sorted(actions, key=lambda each: bool(each.option_strings))
        ]
        yield from table(["Option", "Meaning"], rows)


def keys_of(group: type, head: str = "Key") -> Iterator[str]:
    doc = docstring_parser.parse(group.__doc__ or "")
    known = {each.name: each for each in fields(group)}
    yield prose(doc.description)
    own = ((known[each.arg_name], each.description) for each in doc.params)
    yield from table([head, "Meaning"], (option(x.name, x.default, meaning, x.type) for x, meaning in own))


def config_page() -> Iterator[str]:
    yield "# Config reference"
    yield "A training config is a YAML file of three sections. This is a whole one:"
    yield EXAMPLE
    yield (
        "Each key is also a flag of `kvpop fit`, as in `--model.budget 256`, and a keyword of `kvpop.fit`, as in "
        f"`budget=256`. {TERMS} [Method](../method.md) explains the losses."
    )
    yield "## `model`"
    for group in filter(is_dataclass, reversed(Recipe.__bases__)):
        yield from keys_of(group)
    yield "## `data`"
    yield from keys_of(kvpop.TextData)
    yield "## `trainer`"
    yield "Any argument of Lightning's `Trainer`. These have other defaults here:"
    yield from table(["Key", "Default"], ([f"`{name}`", f"`{x}`"] for name, x in TRAINER_DEFAULTS.items()))
    yield "`precision` is `bf16-mixed` on GPUs from Ampere on, and else `32-true`."
    yield "## Outside the sections"
    rows = [option(name, *about) for name, about in RUN_OPTIONS.items()]
    yield from table(
        ["Key", "Meaning"],
        [option("seed_everything", "0", SEED_HELP), *rows],
    )


def pages() -> dict[str, str]:
    writers = {"python": python_page, "commands": commands_page, "config": config_page}
    return {f"{name}.md": "\n\n".join([NOTICE, *write()]) + "\n" for name, write in writers.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
