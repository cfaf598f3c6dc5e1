"""`kvpop fit`."""

import json
import re
from typing import Any

from jsonargparse import Namespace

from kvpop.cli.options import configs_first, parser_of
from kvpop.errors import KvpopError
from kvpop.named_configs import PRESETS
from kvpop.train.config import SOURCES, TrainConfig, add_settings, dotted, is_path_in_brackets
from kvpop.train.run import fit
from kvpop.workflows.own_recipe import fit_with_own_recipe

# The parser requires these, though they may yet come from a checkpoint.
_PLACEHOLDERS = {"model.name": "?", "data.train": "?"}
# What the parser notes of the files that it has read.
_NOT_SETTINGS = ("config", "__path__")
_SUMMARY = (
    "Train scorers. `kvpop fit MODEL` needs nothing else: it makes its own text, chooses its settings, exports, and "
    "says what the scorers keep. `--data FILE` after it adds your text, and any other flag wins over its choice. "
    "Without MODEL, give a config or all the settings. Presets: {}."
)


def parse_config(argv: list[str]) -> TrainConfig:
    return TrainConfig.from_settings(_given(argv))


def _given(argv: list[str]) -> dict[str, Any]:
    parser = parser_of([], "fit", _SUMMARY.format(", ".join(PRESETS.paths)))
    add_settings(parser)
    # Defaults would hide a checkpoint's settings, so they are filled in here only to be printed.
    printing = any(word.startswith("--print") for word in argv)
    words = _with_sources_listed(configs_first(argv, PRESETS))
    parsed = parser.parse_args(words, Namespace(_PLACEHOLDERS), defaults=printing)
    return {
        name: value
        for name, value in dotted(parsed.as_dict()).items()
        if name.rpartition(".")[2] not in _NOT_SETTINGS and (name, value) not in _PLACEHOLDERS.items()
    }


def _with_sources_listed(argv: list[str]) -> list[str]:
    """Write the sources that follow a flag, as in `--data.train A B`, as the one list that the parser takes."""
    groups: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("-"):
            groups.append([])
        groups[-1].append(word)
    words = groups[0]
    for group in groups[1:]:
        flag, *values = *group[0].split("=", 1), *group[1:]
        takes_sources = flag.removeprefix("--").removesuffix("+") in SOURCES
        if takes_sources and (len(values) > 1 or any(map(is_path_in_brackets, values))):
            words += [flag, json.dumps(values, ensure_ascii=False)]
        else:
            words += group
    return words


def _fit_with_own_recipe(model: str, flags: list[str]) -> None:
    if any(word.startswith("--print") for word in flags):
        raise KvpopError(
            "kvpop fit MODEL writes its settings to config.yaml, beside its logs. Leave out --print_config."
        )
    given = _given([re.sub(r"^--data(?==|$)", "--data.train", word) for word in flags])
    if given.pop("model.name", model) != model:
        raise KvpopError(f"The flags or the config name another model than {model}. Name one.")
    fit_with_own_recipe(model, given, given.pop("data.train", None))


def main(argv: list[str]) -> None:
    if argv and not argv[0].startswith("-"):
        _fit_with_own_recipe(argv[0], argv[1:])
        return
    run = fit(parse_config(argv))
    if run.is_main:
        print(*(f"{name} {value:.4f}" for name, value in run.measures.items()), sep="  ")
        print(f"Checkpoint: {run.checkpoint}")
