"""`kvpop fit`."""

from jsonargparse import Namespace

from kvpop.cli.options import configs_first, parser_of
from kvpop.named_configs import PRESETS
from kvpop.train.config import TrainConfig, add_settings, dotted
from kvpop.train.run import fit

# The parser requires these, though they may yet come from a checkpoint.
_PLACEHOLDERS = {"model.name": "?", "data.train": "?"}
# What the parser notes of the files that it has read.
_NOT_SETTINGS = ("config", "__path__")


def parse_config(argv: list[str]) -> TrainConfig:
    parser = parser_of([], "fit", f"Train scorers. Presets: {', '.join(PRESETS.paths)}.")
    add_settings(parser)
    # Defaults would hide a checkpoint's settings, so they are filled in here only to be printed.
    printing = any(word.startswith("--print") for word in argv)
    parsed = parser.parse_args(configs_first(argv, PRESETS), Namespace(_PLACEHOLDERS), defaults=printing)
    given = {
        name: value
        for name, value in dotted(parsed.as_dict()).items()
        if name.rpartition(".")[2] not in _NOT_SETTINGS and (name, value) not in _PLACEHOLDERS.items()
    }
    return TrainConfig.from_settings(given)


def main(argv: list[str]) -> None:
    run = fit(parse_config(argv))
    if run.is_main:
        print(*(f"{name} {value:.4f}" for name, value in run.measures.items()), sep="  ")
        print(f"Checkpoint: {run.checkpoint}")
