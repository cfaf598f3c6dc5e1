"""The summary as tables for a terminal of 80 columns or more."""

from collections.abc import Callable
from functools import partial

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from kvpop.eval.report import words
from kvpop.eval.report.lines import Line, Summary

_STYLES = {"better": "green", "worse": "red", "not distinguishable": ""}
_WIDEST_NAME = 24
# What a narrow terminal loses first. The notes tell where slots and memory differ.
_DROPPED_FIRST = ("slots", "reply", "memory", "evicted", "cut off", "same token")

_TERMS = (
    "The budget is how many tokens each head keeps; the dense model keeps all. KL is how far the next-token "
    "probabilities move from that model's. Brackets hold 95% intervals."
)

_Figures = dict[str, Callable[[Line], str]]


def print_summary(summary: Summary) -> None:
    # Names come from users: nothing here is markup or an emoji code.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print()
    console.print(summary.conclusion, style="bold")
    for task in summary.tasks:
        console.print()
        console.print(_title(summary, task))
        console.print(_table(summary, task, console.width))
    console.print()
    notes = Table.grid(padding=(0, 1))
    notes.add_column()
    notes.add_column(overflow="fold")
    for note in [_TERMS, *summary.notes]:
        notes.add_row("-", note)
    console.print(notes)


def _title(summary: Summary, task: str) -> Text:
    cases = max(line.cases for line in summary.lines if line.task == task)
    return Text.assemble((task, "bold"), f": {words.measure(task)}; {words.count(cases, 'case')}")


def _table(summary: Summary, task: str, width: int) -> Table:
    lines = [line for line in summary.lines if line.task == task]
    references = [name for name in summary.against if any(name in line.against for line in lines)]
    longest_name = max(cell_len(line.policy) for line in lines)
    name_width = min(_WIDEST_NAME, max(len("budget 1024"), longest_name))
    longest_score = max(len(row) for line in lines for row in _score(line).plain.splitlines())
    score_width = max(len("accuracy [95%]"), longest_score)
    verdict_width = len("distinguishable") + 2 if references else 0
    figures, hidden = _fitting(lines, width - name_width - 2 - score_width - verdict_width)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    if hidden:
        table.caption = f"A wider terminal also shows: {', '.join(hidden)}."
        table.caption_justify = "left"
    table.add_column("policy", overflow="fold", width=name_width)
    table.add_column(f"{words.figure(task)} [95%]", no_wrap=True)
    if references:
        table.add_column(f"against {references[0]}" if len(references) == 1 else "against", overflow="fold")
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    for budget, section in summary.sections(task).items():
        if budget is not None:
            table.add_row(f"budget {budget}", words.size(section), style="italic")
        for line in section:
            judged = [_verdicts(line, len(references) > 1)] if references else []
            table.add_row(line.policy, _score(line), *judged, *(show(line) for show in figures.values()))
        table.add_section()
    return table


def _fitting(lines: list[Line], free_width: int) -> tuple[_Figures, list[str]]:
    """Return the figures that fit, and the names of the rest. Rich alone would cut up names and verdicts."""
    figures = _figures(lines)
    hidden = []
    widths = {
        name: 2 + max(len(name), *(len(show(line)) for line in lines)) for name, show in figures.items()
    }
    for name in _DROPPED_FIRST:
        if name in figures and sum(widths[shown] for shown in figures) > free_width:
            del figures[name]
            hidden.append(name)
    return figures, hidden


def _figures(lines: list[Line]) -> _Figures:
    """Return the narrow columns, without those that would say nothing."""
    bounded = [line for line in lines if line.budget is not None]
    columns: list[tuple[str, bool, Callable[[Line], str]]] = [
        ("same token", any(line.top1 is not None for line in lines), partial(_figure, "top1", ".1%")),
        ("reply", any(line.generated is not None for line in lines), partial(_figure, "generated", ".0f")),
        ("cut off", any(line.truncated for line in lines), partial(_figure, "truncated", ".0%")),
        ("evicted", any(line.evicted < 1 for line in bounded), partial(_figure, "evicted", ".0%")),
        (
            "slots",
            any(line.peak_slots != line.budget for line in bounded),
            partial(_figure, "peak_slots", "d"),
        ),
        ("memory", True, lambda line: decimal(line.nbytes)),
    ]
    return {name: show for name, applies, show in columns if applies}


def _figure(field: str, form: str, line: Line) -> str:
    value = getattr(line, field)
    return "" if value is None else format(value, form)


def _score(line: Line) -> Text:
    text = Text(words.score(line))
    if spread := words.seed_spread(line):
        text.append(f"\n{spread}", style="dim")
    return text


def _verdicts(line: Line, named: bool) -> Text:
    return Text("\n").join(
        Text.assemble(
            f"{name}: " if named else "",
            (result.verdict, _STYLES[result.verdict]),
            f" ({words.effect(line.task, result)})",
        )
        for name, result in line.against.items()
    )
