"""A results file as a picture: each ratio of times beside its target, and memory against length."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from kvpop.files import atomic_path

_COLOURS = {True: "#0072B2", False: "#D55E00", None: "#777777"}


def write_plot(report: dict[str, Any], path: Path) -> None:
    ratios = []
    curves = defaultdict(list)
    for name, measurement in report["measurements"].items():
        timed = {figure["name"] for figure in measurement["figures"] if figure["unit"] == "seconds"}
        ratios += [(name, ratio) for ratio in measurement["ratios"] if ratio["numerator"] in timed]
        for figure in measurement["figures"]:
            if "curve" in figure:
                curves[figure["curve"]].append((figure["tokens"], figure["median"] / 1e6))
    heights = {}
    if ratios:
        heights["ratios"] = 0.25 * len(ratios) + 1.2
    if curves:
        heights["memory"] = 2.6
    picture = Figure(figsize=(9, sum(heights.values()) + 0.5), layout="constrained")
    axes = picture.subplot_mosaic([[name] for name in heights], height_ratios=list(heights.values()))
    picture.suptitle("{model} in {dtype} on {device_name}".format(**report["environment"]), parse_math=False)
    if ratios:
        _draw_ratios(axes["ratios"], ratios)
    if curves:
        _draw_memory(axes["memory"], curves)
    with atomic_path(path) as draft:
        picture.savefig(draft, format="png", dpi=110)


def _draw_ratios(axes: Axes, ratios: list[tuple[str, dict[str, Any]]]) -> None:
    for row, (_, ratio) in enumerate(ratios):
        value = ratio["value"]
        colour = _COLOURS[ratio["met"]]
        axes.plot(value, row, "o", color=colour)
        bound = ratio["target"]["bound"] if ratio["target"] else value
        if ratio["target"]:
            axes.plot(bound, row, "|", color="black", markersize=12)
        label = f"{value:.2f}" if value < 100 else f"{value:.0f}"
        axes.annotate(
            label, (max(value, bound), row), (8, 0), textcoords="offset points", va="center", color=colour
        )
    axes.set_yticks(range(len(ratios)), [f"{name}: {ratio['name']}" for name, ratio in ratios], fontsize=9)
    axes.set(xscale="log", xmargin=0.12, ylim=(len(ratios) - 0.5, -0.5))
    axes.set_xlabel("Ratio of times. A bar is a target: blue met, orange missed.")
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    axes.axvline(1, color="#cccccc", zorder=0)


def _draw_memory(axes: Axes, curves: dict[str, list[tuple[int, float]]]) -> None:
    for name, points in curves.items():
        axes.plot(*zip(*sorted(points), strict=True), "o-", label=name)
    axes.set(xlabel="Tokens in the prompt", ylabel="Peak MB above the weights", ylim=(0, None))
    axes.legend()
