"""What `kvpop.evaluate` returns, and the files that it is saved as."""

import html
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from kvpop.errors import KvpopError
from kvpop.eval.report.lines import Summary
from kvpop.eval.report.markdown import markdown
from kvpop.eval.report.page import page
from kvpop.eval.report.sheets import rows_csv, summary_csv
from kvpop.eval.rows import ROWS_FILE, Row
from kvpop.files import atomic_path, check_writable

FORMAT = "kvpop-summary"
FORMAT_VERSION = 1
_FILES = ("summary.json", "summary.csv", "rows.csv", "table.md", "plot.png", "report.html")


@dataclass(frozen=True, repr=False)
class Report:
    """What `kvpop.evaluate` returns. It prints as its table, and a notebook shows its page."""

    rows: list[Row]
    """One result for each case, policy, budget and seed."""
    summary: Summary
    """Its `conclusion` is one sentence, and its `lines` have the means, intervals and verdicts."""
    command: str = ""
    _inputs: Sequence[Path] = ()

    @property
    def table(self) -> str:
        """In Markdown."""
        return markdown(self.summary, self.command)

    @property
    def page(self) -> str:
        """HTML that needs no other file."""
        from kvpop.eval.report.plot import plot

        return page(self.rows, self.summary, plot(self.summary), self.command)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the page, the table, the plot and the CSV files."""
        check_report_folder(Path(folder), self._inputs)
        write_report(self.rows, self.summary, Path(folder), self.command)

    def __repr__(self) -> str:
        return self.table

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles leave the notebook's alone.
        return f'<iframe sandbox srcdoc="{html.escape(self.page)}" style="width:100%;height:48em;border:0"></iframe>'


def check_report_folder(folder: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuse a folder in which a report would replace or join the data in `inputs`, or replace another kind of file."""
    for name in (*_FILES, ROWS_FILE):
        check_writable(folder / name, inputs)
    place = folder.resolve()
    for source in filter(place.is_relative_to, inputs):
        # Hidden folders are not read as data.
        if not any(part.startswith(".") for part in place.relative_to(source).parts):
            raise KvpopError(
                f"The output {folder} is in the data folder {source}, so the report would replace that data or be "
                "read as part of it. Name a folder outside it."
            )
    taken = [name for name in _FILES if (folder / name).exists()]
    has_report = "summary.json" in taken and FORMAT.encode() in (folder / "summary.json").read_bytes()
    if taken and not has_report and not (folder / ROWS_FILE).exists():
        raise KvpopError(f"A report would overwrite {folder / taken[0]}. Move it, or name another folder.")


def write_report(rows: Sequence[Row], summary: Summary, folder: Path, command: str) -> None:
    """Write a report's files. Each is replaced whole, once all are made. Other files in `folder` stay."""
    # Matplotlib takes a second to import, and only this needs it.
    from kvpop.eval.report.plot import plot

    check_report_folder(folder)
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
    earlier = [folder / name for name in (*_FILES, ROWS_FILE)]
    for name, content in files.items():
        with atomic_path(folder / name, like=earlier) as draft:
            draft.write_bytes(content)
