"""From the rows of an evaluation to verdicts, tables, a plot and a page."""

from kvpop.eval.report.lines import Line, Summary
from kvpop.eval.report.result import Report, write_report
from kvpop.eval.report.summary import summarise
from kvpop.eval.report.terminal import print_summary

__all__ = ["Line", "Report", "Summary", "print_summary", "summarise", "write_report"]
