"""Draws plot.png and writes table.md from the rows of measure.py.

Usage: python eval/by_bytes/plot.py FOLDER
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from kvpop.journal import Journal

# By the start of a cache's name. Okabe and Ito's colours.
STYLES = {
    "kvpop, 4": {"color": "#0072b2", "marker": "o", "linewidth": 2.5},
    "kvpop, 16": {"color": "#56b4e9", "marker": "o"},
    "random": {"color": "#777777", "marker": "x"},
    "kvpress": {"color": "#d55e00", "marker": "s"},
    "transformers": {"color": "#009e73", "marker": "D"},
}
LABELS = {
    "random": "Random Attention",
    "kvpress": "kvpress, best of four presses",
    "transformers": "transformers' quantized cache, 2 and 4 bits",
}


def main(folder):
    groups = defaultdict(list)
    for row in Journal(folder / "rows.jsonl", "by-bytes", 1).read():
        groups[row["cache"], row["setting"]].append(row)
    texts = set.intersection(*({row["text"] for row in rows} for rows in groups.values()))
    points = {
        key: (
            max(row["nbytes"] for row in rows) / 1e6,
            fmean(row["kl"] for row in rows if row["text"] in texts),
        )
        for key, rows in groups.items()
    }
    lines = [f"| {name} | {size:.1f} | {kl:.3g} |\n" for (name, _), (size, kl) in sorted(points.items())]
    head = f"Means over {len(texts)} texts.\n\n| Cache | MB | KL |\n|---|---|---|\n"
    (folder / "table.md").write_text(head + "".join(lines), encoding="utf-8")

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")
    for start, style in STYLES.items():
        own = {key: point for key, point in points.items() if key[0].startswith(start)}
        settings = sorted({setting for _, setting in own})
        best = [
            min((point for key, point in own.items() if key[1] == each), key=lambda x: x[1])
            for each in settings
        ]
        axes.plot(*zip(*best, strict=True), label=LABELS.get(start, next(iter(own))[0]), **style)
    (dense,) = (size for (name, _), (size, _) in points.items() if name == "dense")
    axes.axvline(
        dense, color="black", linewidth=1, linestyle="--", label=f"dense cache: {dense:.0f} MB, KL 0"
    )
    axes.set(xlabel="Megabytes a sequence", ylabel="KL from the dense model (lower is better)")
    axes.set_title("SmolLM2-135M-Instruct after 4,096 tokens")
    axes.set_xticks([3, 6, 12, 24, 48, 96])
    axes.xaxis.set_minor_locator(NullLocator())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(folder / "plot.png", dpi=150, metadata={"Software": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
