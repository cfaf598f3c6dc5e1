"""`kvpop ablate`."""

import json
import shlex

from kvpop.cli.eval import parse_settings, print_report
from kvpop.cli.options import parse
from kvpop.eval.rows import RANDOM_BASELINE
from kvpop.named_configs import SUITES
from kvpop.workflows.ablate import ablate


def main(argv: list[str]) -> None:
    arguments = parse([ablate], "ablate", argv)
    if given := arguments["eval"]:
        given = (SUITES.read(given.pop("config")) if "config" in given else {}) | given
        # For the same types and messages as the flags have.
        parsed = parse_settings([f"--config={json.dumps({'policy': [RANDOM_BASELINE], **given})}"])
        arguments["eval"] = {name: value for name, value in parsed.items() if name in given}
    print_report(ablate(**arguments, _command=shlex.join(["kvpop", "ablate", *argv])), arguments["output"])
