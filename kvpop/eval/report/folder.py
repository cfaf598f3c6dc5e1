"""The files of a report."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from kvpop.eval.report.lines import Summary
from kvpop.eval.report.markdown import markdown
from kvpop.eval.report.page import page
from kvpop.eval.report.sheets import rows_csv, summary_csv
from kvpop.eval.rows import Row
from kvpop.files import atomic_path

FORMAT = "kvpop-summary"
FORMAT_VERSION = 1


def write_report(rows: Sequence[Row], summary: Summary, folder: Path, command: str) -> None:
    """Each file is replaced whole, and only once all are made. Other files in `folder` stay."""
    # Matplotlib takes a second to import, and only this needs it.
    from kvpop.eval.report.plot import plot

    places = {(line.task, line.budget, line.policy): index for index, line in enumerate(summary.lines)}
    ordered = sorted(rows, key=lambda r: (places[r.task, r.budget, r.policy], r.case, r.seed, r.sample))
    # A command line may hold bytes that are not UTF-8.
    command = command.encode(errors="backslashreplace").decode()
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, "command": command, **asdict(summary)}
    image = plot(summary)
    files = {
        # Unlike the json module, this writes NaN as null, which every parser reads.
        "summary.json": TypeAdapter(dict[str, Any]).dump_json(record, indent=2) + b"\n",
        "summary.csv": summary_csv(summary).encode(),
        "rows.csv": rows_csv(ordered).encode(),
        "table.md": markdown(summary, command).encode(),
        "plot.png": image,
        "report.html": page(ordered, summary, image, command).encode(),
    }
    for name, content in files.items():
        with atomic_path(folder / name) as draft:
            draft.write_bytes(content)
