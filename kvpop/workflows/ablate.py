"""Training a grid of variants over seeds, and evaluating them together."""

import inspect
import json
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvpop.digests import digest
from kvpop.errors import KvpopError
from kvpop.eval.report import Report
from kvpop.eval.rows import DENSE, RANDOM_BASELINE
from kvpop.export.format import SCORERS_FILE
from kvpop.export.hub import locate_export
from kvpop.hf.configs import shape_of
from kvpop.imports import import_class
from kvpop.migrations.ablations import FP32, begun_in_fp32, earlier_digest
from kvpop.named_configs import PRESETS
from kvpop.scorers import LayerScorer
from kvpop.signals import noting
from kvpop.train.checkpoint import export_run
from kvpop.train.config import TrainConfig, dotted
from kvpop.train.description import describe_training
from kvpop.train.isolation import isolated
from kvpop.train.run import prepare
from kvpop.workflows.evaluate import Evaluation

_FOLDER_VERSION = 1
# Each setting of `kvpop eval` that comes from the variants unless it is given.
_INHERITED = {
    "model": "model.name",
    "sinks": "model.sinks",
    "window": "model.window",
    "budget": "model.budget",
}


@dataclass(frozen=True)
class _Variant:
    """Holds one way of training, which has passed its checks. Settings go by their dotted names."""

    name: str
    given: dict[str, Any]
    """What `kvpop fit` is told."""
    settings: dict[str, Any]
    """The same, with the defaults."""
    data_fingerprint: str
    scorer_code: bytes | None
    """The file of the user's own scorer."""
    first_weights: bytes | None
    """The scorers' file of the export that it starts from."""

    def folder(self, output: str) -> Path:
        """Return where its runs go. The name follows the settings and data, so a changed variant is trained anew."""
        runs = Path(output, "runs")
        label = re.sub(r"[^A-Za-z0-9]+", "-", self.name)
        training = describe_training(self.settings)
        description = {
            **training,
            "data": self.data_fingerprint,
            "code": self.scorer_code,
            "first_weights": self.first_weights,
        }
        current = runs / f"{label}-{digest('ablation', _FOLDER_VERSION, description)}"

        deciding = [name for name, value in training.items() if value is not None]
        suffix = earlier_digest(self.settings, deciding, self.data_fingerprint, self.scorer_code)
        earlier = runs / f"{label}-{suffix}"
        return earlier if suffix and earlier.exists() and not current.exists() else current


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
    reserved = {name.lower() for name in variants} & {DENSE, RANDOM_BASELINE}
    if not variants or reserved or re.search("[:=/]", "".join(variants)):
        raise KvpopError(
            f"Give at least one variant, with a name that is not {DENSE} or {RANDOM_BASELINE} and has no : = or /."
        )
    sources = {"data.train": list(train), "data.validation": list(validation)}
    shared = [dotted(fit or {}), {name: value for name, value in sources.items() if value}]
    given = {name: _layered([*shared, dotted(changes)]) for name, changes in variants.items()}
    seeds = list(dict.fromkeys(seed))
    evaluation = {
        "against": [next(iter(variants))],
        "data": [f"kl={source}" for source in validation],
        "policy": [RANDOM_BASELINE],
        **(eval or {}),
        "seed": seeds,
        "output": output,
    }
    if "kl" not in evaluation.get("task", ["kl"]) and "data" not in (eval or {}):
        del evaluation["data"]
    checked = _in_their_precision({name: _checked(name, given[name], output) for name in variants}, output)
    _check_evaluation(evaluation, checked)

    policies = []
    for run_seed in seeds:
        for variant in checked:
            print(f"{variant.name}, seed {run_seed}", file=sys.stderr)
            export = _train(variant.given, run_seed, variant.folder(output) / f"seed-{run_seed}")
            scorer = variant.settings["model.scorer"]
            own_class = f"+{scorer}" if ":" in scorer else ""
            policies.append(f"{variant.name}={export}{own_class}")
    return Evaluation(evaluation | {"policy": [*policies, *evaluation["policy"]]}).run(_command)


def _layered(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge settings as a command line does: all their configs first, and then their own keys."""
    configs = [dotted(PRESETS.read(layer["config"])) for layer in layers if "config" in layer]
    return {name: value for layer in (*configs, *layers) for name, value in layer.items() if name != "config"}


def _checked(name: str, given: dict[str, Any], output: str) -> _Variant:
    """Check a variant's settings, and read its data."""
    try:
        config = TrainConfig.from_settings(given | {"trainer.default_root_dir": output})
        with isolated():
            _, module, data = prepare(config)
        start = config.model.init_from
        export = locate_export(start, shape_of(module.source.config)) if start else None
    except KvpopError as error:
        raise KvpopError(f"Variant {name}: {error}") from error
    first_weights = (export / SCORERS_FILE).read_bytes() if export else None
    code = _code_of(config.model.scorer)
    return _Variant(name, given, config.plain_settings(), data.corpus.fingerprint, code, first_weights)


def _code_of(scorer: str) -> bytes | None:
    """Return the file that defines a user's scorer."""
    place = scorer.rpartition(":")[0]
    if not place:
        return None
    file = place if place.endswith(".py") else inspect.getfile(import_class(scorer, LayerScorer, "scorer"))
    return Path(file).read_bytes()


def _in_their_precision(variants: dict[str, _Variant], output: str) -> list[_Variant]:
    """Keep a grid that has begun in the precision that it began in."""

    def has_runs(name: str, settings: dict[str, Any]) -> bool:
        return replace(variants[name], settings=settings).folder(output).exists()

    in_fp32 = begun_in_fp32({name: variant.settings for name, variant in variants.items()}, has_runs)
    return [
        replace(variant, given=variant.given | FP32, settings=variant.settings | FP32)
        if name in in_fp32
        else variant
        for name, variant in variants.items()
    ]


def _check_evaluation(evaluation: dict[str, Any], variants: list[_Variant]) -> None:
    """Refuse all that can be known before training. The first variant stands in for its export."""
    inherited = {}
    for option, setting in _INHERITED.items():
        is_given = evaluation.get(option) not in (None, "", [])
        if is_given or (option == "budget" and evaluation.get("memory")):
            continue
        values = [variant.settings[setting] for variant in variants]
        if len(set(values)) > 1:
            raise KvpopError(f"The variants differ in {setting}. Set the {option} to compare at, under eval.")
        inherited[option] = values[0]
    Evaluation({**evaluation, **inherited, "against": []})


def _train(given: dict[str, Any], seed: int, folder: Path) -> Path:
    """Train in `folder`, unless that is done, and return the export."""
    export = folder / "scorers"
    if export.exists():
        return export
    settings = given | {"seed_everything": seed, "trainer.default_root_dir": str(folder), "ckpt_path": "last"}
    flags = [
        f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in settings.items()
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
    export_run(folder, export)
    return export
