"""Quality against budget, one panel a task."""

import io
import math
import textwrap
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, PercentFormatter

from kvpop.eval.report import words
from kvpop.eval.report.lines import KL, Line, Summary
from kvpop.policy import EVEN

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"]
_MARKERS = "osD^vP"
_MAX_COLUMNS = 3
_MIN_BUDGETS_FOR_CURVES = 3


def plot(summary: Summary) -> bytes:
    """Draw a PNG: curves for a few policies over many budgets, and else a row of dots for each policy."""
    budgets = sorted({line.budget for line in summary.lines if line.budget is not None}, reverse=True)
    policies = [
        p for p in summary.policies if any(line.policy == p and line.budget for line in summary.lines)
    ]
    most_budgets = max(len(summary.sections(task).keys() - {None}) for task in summary.tasks)
    curves = most_budgets >= _MIN_BUDGETS_FOR_CURVES and len(policies) <= len(_COLOURS)
    columns = min(len(summary.tasks), _MAX_COLUMNS)
    rows = math.ceil(len(summary.tasks) / columns)
    height = (
        4.4 if curves else 1.9 + 0.16 * most_budgets + len(summary.policies) * (0.14 + 0.09 * most_budgets)
    )
    # With parse_math on, a name with dollar signs would be read as a formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 10}):
        figure = Figure(figsize=(2 + 4.4 * columns, height * rows), layout="constrained")
        for index, task in enumerate(summary.tasks):
            axes = figure.add_subplot(rows, columns, index + 1)
            if curves:
                handles = _curves(axes, summary, task, policies)
            else:
                handles = _dots(axes, summary, task, budgets)
                axes.tick_params(labelleft=index % columns == 0)
            _finish(axes, summary, task, handles, curves)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=150, metadata={"Software": None})
    return image.getvalue()


def _dots(axes: Axes, summary: Summary, task: str, budgets: list[int]) -> list[Line2D]:
    sections = summary.sections(task)
    reference = next(iter(summary.against), None)
    handles = []
    for line in sections.pop(None, []):
        axes.axvline(line.score.value, color="black", linewidth=0.9)
        _point(axes, line, summary.policies.index(line.policy), {"color": "black", "marker": "o"}, None)
    for index, (budget, lines) in enumerate(sections.items()):
        style = _style(budgets.index(budget or 0))
        shift = 0.7 * ((index + 0.5) / len(sections) - 0.5)
        for line in lines:
            _point(axes, line, summary.policies.index(line.policy) + shift, style, reference)
            if line.policy == reference:
                axes.axvline(line.score.value, color=style["color"], linestyle="--", linewidth=0.9)
        handles.append(Line2D([], [], label=words.budget(budget, lines), **style))
    for row in range(0, len(summary.policies), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f3f4f6", zorder=0)
    axes.set_yticks(range(len(summary.policies)), [_policy_label(summary, name) for name in summary.policies])
    for label, name in zip(axes.get_yticklabels(), summary.policies, strict=True):
        if name in summary.against or any(
            line.policy == name and line.budget is None for line in summary.lines
        ):
            label.set_fontweight("bold")
    axes.set_ylim(len(summary.policies) - 0.5, -0.5)
    axes.tick_params(left=False)
    if any(line.policy == reference for lines in sections.values() for line in lines):
        handles.append(Line2D([], [], color="grey", linestyle="--", label=_label(str(reference))))
    return handles


def _policy_label(summary: Summary, policy: str) -> str:
    """Name a policy, and say if it holds more than its budget, since a plot travels without the notes."""
    even = [line for line in summary.lines if line.policy == policy and line.allocation == EVEN]
    peaks = [line.peak_slots for line in even if line.budget and line.peak_slots > line.budget]
    if not peaks:
        return _label(policy)
    return f"{_label(policy)}\n(up to {max(peaks)} slots)"


def _curves(axes: Axes, summary: Summary, task: str, policies: list[str]) -> list[Line2D]:
    sections = summary.sections(task)
    reference = next(iter(summary.against), None)
    handles = [
        axes.axhline(line.score.value, color="black", linewidth=0.9, label=_label(line.policy))
        for line in sections.pop(None, [])
    ]
    for index, policy in enumerate(policies):
        lines = [line for section in sections.values() for line in section if line.policy == policy]
        style = {**_style(index), "linestyle": "--" if policy == reference else "-"}
        # A small shift, so that intervals at one budget do not hide each other.
        shift = 1.015 ** (index - (len(policies) - 1) / 2)
        places = [(line.budget or 0) * shift for line in lines]
        axes.plot(places, [line.score.value for line in lines], linewidth=1.2, markersize=0, **style)
        for line, place in zip(lines, places, strict=True):
            _point(axes, line, place, style, reference, vertical=True)
        if lines:
            handles.append(Line2D([], [], label=_label(policy), **style))
    axes.set_xscale("log")
    axes.set_xticks([budget or 0 for budget in sections], [str(budget) for budget in sections])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("budget, in tokens for each head")
    return handles


def _point(
    axes: Axes, line: Line, place: float, style: dict[str, Any], reference: str | None, vertical: bool = False
) -> None:
    result = line.against.get(reference or "")
    score = line.score
    if score.low is not None and score.high is not None:
        draw_interval = axes.vlines if vertical else axes.hlines
        draw_interval(place, score.low, score.high, style["color"], linewidth=1.4)
    hollow = result is not None and result.verdict == "not distinguishable"
    where = (place, score.value) if vertical else (score.value, place)
    axes.plot(*where, markersize=5, markerfacecolor="white" if hollow else style["color"], zorder=3, **style)


def _finish(axes: Axes, summary: Summary, task: str, handles: list[Line2D], vertical: bool) -> None:
    lines = [line for line in summary.lines if line.task == task]
    scale = axes.yaxis if vertical else axes.xaxis
    cases = words.count(max(line.cases for line in lines), "case")
    axes.set_title(f"{_label(task)}: {cases}, 95% intervals", loc="left", fontweight="bold")
    scale.set_label_text(words.measure(task))
    scale.grid(color="#dddddd", linewidth=0.6)
    if task != KL:
        scale.set_major_formatter(PercentFormatter(1))
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if summary.against and any(summary.against[0] in line.against for line in lines):
        label = _label(f"not distinguishable from {summary.against[0]}", 40)
        handles.append(Line2D([], [], color="grey", marker="o", mfc="white", linestyle="", label=label))
    if handles:
        axes.legend(
            handles,
            [str(handle.get_label()) for handle in handles],
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=4.6,
            ncols=2,
            columnspacing=1,
            fontsize=8,
            frameon=False,
        )


def _style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def _label(name: str, width: int = 30) -> str:
    return textwrap.fill(name, width)
