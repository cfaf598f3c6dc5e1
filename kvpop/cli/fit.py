"""`kvpop fit`."""

import json
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from kvpop.cli.options import OneLineErrors, configs_first
from kvpop.named_configs import PRESETS
from kvpop.train.launch import Launch
from kvpop.workflows.fit import Run


class _Parser(OneLineErrors, LightningArgumentParser):
    pass


def launch(argv: list[str]) -> Launch:
    arguments = configs_first(argv, PRESETS)

    def read(parser: LightningArgumentParser, under: dict[str, Any]) -> Any:
        return parser.parse_args([*([f"--config={json.dumps(under)}"] if under else []), *arguments])

    return Launch(read, _Parser)


def main(argv: list[str]) -> None:
    run = Run.of(launch(argv))
    if run.is_main:
        print(*(f"{name} {value:.4f}" for name, value in run.measures.items()), sep="  ")
        print(f"Checkpoint: {run.checkpoint}")
