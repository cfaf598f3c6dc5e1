"""What `kvpop.evaluate` returns."""

import html
import os
from dataclasses import dataclass
from pathlib import Path

from kvpop.eval.report.folder import write_report
from kvpop.eval.report.lines import Summary
from kvpop.eval.report.markdown import markdown
from kvpop.eval.report.page import page
from kvpop.eval.rows import Row


@dataclass(frozen=True, repr=False)
class Report:
    """What `kvpop.evaluate` returns. It prints as its table, and a notebook shows its page."""

    rows: list[Row]
    """One result for each case, policy, budget and seed."""
    summary: Summary
    """Its `conclusion` is one sentence, and its `lines` have the means, intervals and verdicts."""
    command: str = ""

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
        write_report(self.rows, self.summary, Path(folder), self.command)

    def __repr__(self) -> str:
        return self.table

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles leave the notebook's alone.
        return f'<iframe sandbox srcdoc="{html.escape(self.page)}" style="width:100%;height:48em;border:0"></iframe>'
