"""`kvpop ablate`."""

import hashlib
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvpop.cli.eval import evaluate
from kvpop.cli.fit import FitCLI
from kvpop.cli.options import parse
from kvpop.errors import KvpopError
from kvpop.eval.rows import DENSE, NULL
from kvpop.export import write_export
from kvpop.train.checkpoint import LAST, export_of, read_checkpoint


def ablate(
    *,
    variants: dict[str, dict[str, Any]],
    output: str,
    fit: dict[str, Any] | None = None,
    eval: dict[str, Any] | None = None,
    seed: Sequence[int] = (0, 1, 2),
    train: Sequence[str] = (),
    validation: Sequence[str] = (),
    _command: str = "",
) -> None:
    """Train each variant with each seed, and evaluate them all into one report. Run it again to go on.

    Args:
        variants: For each name, what it changes in the settings of `kvpop fit`. All are compared with the first.
        output: A folder for the runs and the report.
        fit: The settings of `kvpop fit` that all variants share. Its `config` names a preset or a file.
        eval: Settings of `kvpop eval`. Its `policy` adds baselines.
        seed: Training seeds.
        train: Sources to train on, in place of those in `fit`.
        validation: Sources to validate on, and the text of the task kl.
    """
    if (
        not variants
        or {name.lower() for name in variants} & {DENSE, NULL}
        or re.search("[:=/]", "".join(variants))
    ):
        raise KvpopError(
            f"Give at least one variant, with a name that is not {DENSE} or {NULL} and has no : = or /."
        )
    sources = {"data.train": list(train), "data.validation": list(validation)}
    shared = [*_flags(fit or {}), *_flags({name: value for name, value in sources.items() if value})]
    recipes = {name: [*shared, *_flags(changes)] for name, changes in variants.items()}
    seeds = list(dict.fromkeys(seed))
    settings = {
        "against": [next(iter(variants))],
        "data": [f"kl={source}" for source in validation],
        **(eval or {}),
    }
    settings |= {"policy": settings.get("policy", [NULL]), "seed": seeds, "output": output}
    if "kl" not in settings.get("task", ["kl"]) and "data" not in (eval or {}):
        del settings["data"]
    evaluation = parse(evaluate, "eval", [f"--config={json.dumps(settings)}"])
    headers = {name: _checked(name, flags, output) for name, flags in recipes.items()}
    _check_evaluation(evaluation, [header["settings"] for header in headers.values()])

    trained = []
    for each in seeds:
        for name, flags in recipes.items():
            print(f"{name}, seed {each}", file=sys.stderr)
            trained.append(
                f"{name}={_train(flags, each, _folder(name, headers[name], output) / f'seed-{each}')}"
            )
    evaluation["policy"] = [*trained, *evaluation["policy"]]
    evaluate(**evaluation, _command=_command)


def _flags(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict) and name in ("model", "data", "trainer"):
            yield from _flags(value, f"{name}.")
        else:
            yield f"--{prefix}{name}={value if isinstance(value, str) else json.dumps(value)}"


def _checked(name: str, flags: list[str], output: str) -> dict[str, Any]:
    """A variant's settings and the fingerprint of its data."""
    try:
        return FitCLI([*flags, f"--trainer.default_root_dir={output}"]).header
    except KvpopError as error:
        raise KvpopError(f"Variant {name}: {error}") from error


def _check_evaluation(evaluation: dict[str, Any], variants: list[dict[str, Any]]) -> None:
    """All that can be known before training: the first variant stands in for its export."""
    inherited = {}
    for ours, theirs in (("model", "name"), ("sinks", "sinks"), ("window", "window"), ("budget", "budget")):
        if evaluation[ours] in (None, "", []):
            values = [variant[f"model.{theirs}"] for variant in variants]
            if len(set(values)) > 1:
                raise KvpopError(
                    f"The variants differ in model.{theirs}. Set the {ours} to compare at, under eval."
                )
            inherited[ours] = values[:1] if ours == "budget" else values[0]
    stand_ins: dict[str, Any] = {**evaluation, **inherited, "against": []}
    evaluate(**stand_ins, _only_check=True)


def _folder(name: str, header: dict[str, Any], output: str) -> Path:
    """Named after the settings and the data, so that a changed variant is trained anew."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode()).hexdigest()[:8]
    return Path(output, "runs", f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{digest}")


def _train(flags: list[str], seed: int, folder: Path) -> Path:
    export = folder / "scorers"
    if not export.exists():
        own = [f"--seed_everything={seed}", f"--trainer.default_root_dir={folder}", "--ckpt_path=last"]
        # A process of its own: on several devices Lightning starts the same command again for each.
        if subprocess.run([sys.executable, "-m", "kvpop", "fit", *flags, *own], check=False).returncode:
            raise KvpopError(f"Training in {folder} stopped. Run the same command again to go on from there.")
        write_export(export_of(read_checkpoint(folder / LAST)), export)
    return export


def main(argv: list[str]) -> None:
    ablate(**parse(ablate, "ablate", argv), _command=shlex.join(["kvpop", "ablate", *argv]))
