"""Training a grid of variants over seeds, and evaluating them together."""

import hashlib
import json
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvpop.errors import KvpopError
from kvpop.eval.report import Report
from kvpop.eval.rows import DENSE, RANDOM_BASELINE
from kvpop.named_configs import PRESETS
from kvpop.signals import noting
from kvpop.train.checkpoint import LAST, export_checkpoint, read_checkpoint
from kvpop.workflows.evaluate import Evaluation
from kvpop.workflows.fit import dotted, launch_of

_FP32 = {"trainer.precision": "32-true"}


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
) -> Report:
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
        or {name.lower() for name in variants} & {DENSE, RANDOM_BASELINE}
        or re.search("[:=/]", "".join(variants))
    ):
        raise KvpopError(
            f"Give at least one variant, with a name that is not {DENSE} or {RANDOM_BASELINE} and has no : = or /."
        )
    sources = {"data.train": list(train), "data.validation": list(validation)}
    shared = [dotted(fit or {}), {name: value for name, value in sources.items() if value}]
    recipes = {name: _layered([*shared, dotted(changes)]) for name, changes in variants.items()}
    seeds = list(dict.fromkeys(seed))
    settings = {
        "against": [next(iter(variants))],
        "data": [f"kl={source}" for source in validation],
        **(eval or {}),
    }
    settings |= {"policy": settings.get("policy", [RANDOM_BASELINE]), "seed": seeds, "output": output}
    if "kl" not in settings.get("task", ["kl"]) and "data" not in (eval or {}):
        del settings["data"]
    headers = {name: _checked(name, recipe, output) for name, recipe in recipes.items()}
    for name in _begun_in_fp32(headers, output):
        recipes[name] |= _FP32
        headers[name]["settings"] |= _FP32
    _check_evaluation(settings, [header["settings"] for header in headers.values()])

    trained = []
    for each in seeds:
        for name, recipe in recipes.items():
            print(f"{name}, seed {each}", file=sys.stderr)
            export = _train(recipe, each, _folder(name, headers[name], output) / f"seed-{each}")
            scorer = headers[name]["settings"]["model.scorer"]
            trained.append(f"{name}={export}+{scorer}" if ":" in scorer else f"{name}={export}")
    return Evaluation(settings | {"policy": [*trained, *settings["policy"]]}).run(_command)


def _layered(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """As on a command line: all their configs first, and then their own keys."""
    configs = [dotted(PRESETS.read(layer["config"])) for layer in layers if "config" in layer]
    return {name: value for layer in (*configs, *layers) for name, value in layer.items() if name != "config"}


def _checked(name: str, recipe: dict[str, Any], output: str) -> dict[str, Any]:
    """A variant's settings and the fingerprint of its data."""
    try:
        launch = launch_of(recipe | {"trainer.default_root_dir": output})
    except KvpopError as error:
        raise KvpopError(f"Variant {name}: {error}") from error
    # These change no result, or only through the data. Leaving them out keeps the names of earlier runs' folders.
    idle = {"model.keep_features_limit", "data.train_pool"}
    idle |= set() if launch.model.recipe.scorer == "dms" else {"model.dms_ramp"}
    idle |= {"model.memory_keys"} if launch.model.recipe.memory_keys else set()
    settings = {name: x for name, x in launch.model.settings.items() if name not in idle}
    place = launch.model.recipe.scorer.rpartition(":")[0]
    code = {"code": Path(place).read_bytes().hex()} if place.endswith(".py") else {}
    return {"settings": settings, "data": launch.datamodule.corpus.fingerprint, **code}


def _begun_in_fp32(headers: dict[str, dict[str, Any]], output: str) -> list[str]:
    """The variants that give no precision, if any of them has runs in 32-true, which was once the default on GPUs too.

    They all go on in it, so that no run is lost and they are compared alike.
    """
    in_fp32 = {
        name: header | {"settings": header["settings"] | _FP32}
        for name, header in headers.items()
        if header["settings"]["trainer.precision"] is None
    }
    begun = any(_folder(name, header, output).exists() for name, header in in_fp32.items())
    return list(in_fp32) if begun else []


def _check_evaluation(evaluation: dict[str, Any], variants: list[dict[str, Any]]) -> None:
    """All that can be known before training: the first variant stands in for its export."""
    inherited = {}
    for ours, theirs in (("model", "name"), ("sinks", "sinks"), ("window", "window"), ("budget", "budget")):
        if evaluation.get(ours) in (None, "", []) and not (ours == "budget" and evaluation.get("memory")):
            values = [variant[f"model.{theirs}"] for variant in variants]
            if len(set(values)) > 1:
                raise KvpopError(
                    f"The variants differ in model.{theirs}. Set the {ours} to compare at, under eval."
                )
            inherited[ours] = values[0]
    Evaluation({**evaluation, **inherited, "against": []})


def _folder(name: str, header: dict[str, Any], output: str) -> Path:
    """Named after the settings and the data, so that a changed variant is trained anew."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode()).hexdigest()[:8]
    return Path(output, "runs", f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{digest}")


def _train(recipe: dict[str, Any], seed: int, folder: Path) -> Path:
    export = folder / "scorers"
    if not export.exists():
        own = {"seed_everything": seed, "trainer.default_root_dir": str(folder), "ckpt_path": "last"}
        flags = [
            f"--{name}={x if isinstance(x, str) else json.dumps(x)}" for name, x in (recipe | own).items()
        ]
        # A process of its own: on several devices Lightning starts the same command again for each.
        # Ctrl-C reaches it too, and it needs time to save.
        interrupts: list[signal.Signals] = []
        with noting(interrupts.append, signal.SIGINT):
            status = subprocess.run([sys.executable, "-m", "kvpop", "fit", *flags], check=False).returncode
        if interrupts:
            raise KeyboardInterrupt
        if status:
            raise KvpopError(f"Training in {folder} stopped. Run the same command again to go on from there.")
        export_checkpoint(read_checkpoint(folder / LAST), export)
    return export
