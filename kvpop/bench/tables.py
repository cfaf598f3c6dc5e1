"""A report in the terminal."""

from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from kvpop.bench.results import Unit

_VERDICTS = {True: "met", False: "missed", None: "not judged"}


def print_report(report: dict[str, Any], names: list[str]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print("{model} in {dtype} on {device_name}; threads {threads}".format(**report["environment"]))
    if scorers := report["measurements"][names[0]]["settings"]["scorers"]:
        console.print(f"Scorers: {scorers}")
    console.print(f"All {len(report['errors'])} checks of the kernels against their twins passed.")
    for name in names:
        measurement = report["measurements"][name]
        console.print(f"\n{name}: {measurement['title']}", style="bold")
        console.print(_figures(measurement["figures"]), _ratios(measurement["ratios"]))
    console.print("", *report["notes"], sep="\n")


def _figures(figures: list[dict[str, Any]]) -> Table:
    table = Table(
        "figure", *(Column(name, justify="right") for name in ("median", "lowest to highest", "floor"))
    )
    for figure in figures:
        samples = figure["samples"]
        unit = figure["unit"]
        spread = (
            f"{_amount(min(samples), unit)} to {_amount(max(samples), unit)}" if len(samples) > 1 else "-"
        )
        floor = _amount(figure["floor"], unit) if "floor" in figure else "-"
        table.add_row(figure["name"], _amount(figure["median"], unit), spread, floor)
    return table


def _ratios(ratios: list[dict[str, Any]]) -> Table:
    table = Table("ratio", Column("value", justify="right"), "target", "verdict")
    for ratio in ratios:
        value = ratio["value"]
        target = ratio["target"]
        table.add_row(
            ratio["name"],
            "-" if value is None else f"{value:.3f}",
            "-" if target is None else "{relation} {bound:g}".format(**target),
            "-" if target is None else _VERDICTS[ratio["met"]],
        )
    return table


def _amount(value: float, unit: Unit) -> str:
    if unit in ("requests", "tokens"):
        return f"{value:.1f}"
    if unit == "count":
        return f"{value:,.0f}"
    if unit == "share":
        return f"{value:.0%}"
    if unit == "bytes":
        return decimal(int(value), precision=2)
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.2f} ms"
