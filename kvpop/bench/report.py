"""A run as plain data: what the results file holds and the tables show."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from kvpop.bench.environment import environment
from kvpop.bench.results import Figure, Ratio, Result
from kvpop.bench.workload import REFERENCE_BUDGET, Workload

FORMAT, FORMAT_VERSION = "kvpop-bench", 1


def build_report(model: PreTrainedModel, workload: Workload, results: Mapping[str, Result]) -> dict[str, Any]:
    notes = ["Scorers have random weights at their default sizes: their values do not change the cost."]
    if not workload.is_reference:
        notes.append(
            f"Targets are not judged: they hold at full length and a budget of {REFERENCE_BUDGET.slots}."
        )
    counts = {name: getattr(workload, name) for name in ("shrink", "rounds", "steps", "repeats")}
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "environment": environment(model),
        "settings": workload.budget.arguments() | counts,
        "notes": notes,
        "measurements": {
            name: {
                "title": result.title,
                "figures": [_figure(figure) for figure in result.figures],
                "ratios": [_ratio(ratio, workload.is_reference) for ratio in result.ratios],
            }
            for name, result in results.items()
        },
    }


def _figure(figure: Figure) -> dict[str, Any]:
    return {"name": figure.name, "unit": figure.unit, "median": figure.median, "samples": figure.samples}


def _ratio(ratio: Ratio, judged: bool) -> dict[str, Any]:
    target, value = ratio.target, ratio.value
    return {
        "name": ratio.name,
        "numerator": ratio.numerator.name,
        "denominator": ratio.denominator.name,
        "value": value,
        "target": None if target is None else target._asdict(),
        "met": target.met_by(value) if judged and target is not None and value is not None else None,
    }
