"""A device's results file: what was measured, and on what. The tables and the plot show it."""

import json
import platform
import re
from contextlib import suppress
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from kvpop import __version__
from kvpop.bench.floors import dtype_name, floor_seconds
from kvpop.bench.results import Figure, Ratio, Result
from kvpop.bench.workload import REFERENCE_BUDGET, Workload
from kvpop.errors import KvpopError
from kvpop.files import atomic_path, check_format

FORMAT = "kvpop-bench"
FORMAT_VERSION = 1
_LIBRARIES = ("torch", "transformers", "numba", "numpy", "triton", "flash-attn")


class ResultsFile:
    """The file in `folder` for this device, model and size. Measurements that a run does not take stay in it."""

    def __init__(self, folder: Path, model: PreTrainedModel, workload: Workload) -> None:
        self._device = model.device
        self._workload = workload
        self._environment = environment(model)
        machine = self._environment["device_name"]
        if model.device.type == "cpu":
            machine += f" {self._environment['threads']} threads"
        name = f"{machine} {self._environment['model']} {self._environment['dtype']}"
        if not workload.is_reference:
            name += f" shrink {workload.shrink} budget {workload.budget.slots}"
        self.path = folder / f"{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')}.json"
        self.data: dict[str, Any] = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "environment": {key: value for key, value in self._environment.items() if key != "versions"},
            "notes": self._notes(),
            "errors": {},
            "measurements": self._earlier(),
        }

    def add(self, name: str, result: Result) -> None:
        """Add a result and save at once, so that a run that stops loses one measurement at most."""
        workload = self._workload
        counts = {key: getattr(workload, key) for key in ("shrink", "rounds", "steps", "repeats")}
        self.data["measurements"][name] = {
            "title": result.title,
            "date": date.today().isoformat(),
            "versions": self._environment["versions"],
            "settings": {"budget": workload.budget.slots, **counts, "scorers": shown_name(workload.scorers)},
            "figures": [_figure(figure, self._device) for figure in result.figures],
            "ratios": [_ratio(ratio, self._device, workload.is_reference) for ratio in result.ratios],
        }
        with atomic_path(self.path) as draft:
            draft.write_text(json.dumps(self.data, indent=1) + "\n", encoding="utf-8")

    def _earlier(self) -> dict[str, Any]:
        if not self.path.exists():
            return {}
        try:
            saved = json.loads(self.path.read_text(encoding="utf-8-sig"))
            check_format(self.path, saved, FORMAT, FORMAT_VERSION)
            return dict(saved["measurements"])
        except KvpopError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise KvpopError(
                f"{self.path} is damaged ({error}). Delete it, or give another --output."
            ) from error

    def _notes(self) -> list[str]:
        notes = [
            "The rival `scorers` is the export that a measurement's settings name, or else an MLP with random "
            "weights and uneven budgets. mlp, mlstm and dms have random weights and even budgets.",
            "A floor is the work's operations at the fastest matmul's rate here, or its bytes at a sum's.",
        ]
        if not self._workload.is_reference:
            notes.append(
                f"Targets are not judged: they hold at full length and a budget of {REFERENCE_BUDGET.slots}."
            )
        return notes


def _figure(figure: Figure, device: torch.device) -> dict[str, Any]:
    entry = {"name": figure.name, "unit": figure.unit, "median": figure.median, "samples": figure.samples}
    if figure.cost is not None:
        entry |= {**figure.cost._asdict(), "floor": floor_seconds(figure.cost, device)}
    if figure.curve is not None:
        curve, tokens = figure.curve
        entry |= {"curve": curve, "tokens": tokens}
    return entry


def _ratio(ratio: Ratio, device: torch.device, judged: bool) -> dict[str, Any]:
    value = ratio.value
    target = ratio.target if ratio.target and ratio.target.device in (None, device.type) else None
    return {
        "name": ratio.name,
        "numerator": ratio.numerator.name,
        "denominator": ratio.denominator.name,
        "value": value,
        "target": target and {"relation": target.relation, "bound": target.bound},
        "met": target.met_by(value) if judged and target is not None and value is not None else None,
    }


def environment(model: PreTrainedModel) -> dict[str, Any]:
    device = model.device
    versions = {"kvpop": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return {
        "model": shown_name(model.config.name_or_path),
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(model.dtype),
        "versions": versions,
    }


def shown_name(name: str) -> str:
    """Leave out a folder's path, since results get published."""
    return Path(name).resolve().name if name and Path(name).is_dir() else name


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
