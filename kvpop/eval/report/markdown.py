"""The summary as one Markdown table: policies down, tasks and budgets across."""

import re

from kvpop.eval.report import words
from kvpop.eval.report.lines import Line, Summary


def markdown(summary: Summary, command: str) -> str:
    header = ["Policy"]
    columns = []
    for task in summary.tasks:
        sections = summary.sections(task)
        dense = sections.pop(None, [])
        for budget, lines in sections.items() or [(None, [])]:
            header.append(_escape(f"{task}, {words.budget(budget, lines)}"))
            columns.append({line.policy: _cell(line, len(summary.against) > 1) for line in [*dense, *lines]})
            # Dense has no budget, so it stands once for a task.
            dense = []
    body = [[_escape(name), *(column.get(name, "") for column in columns)] for name in summary.policies]
    table = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body)]
    notes = [f"- {_escape(note)}" for note in summary.notes]
    opening = _escape(summary.conclusion)
    legend = _escape(_legend(summary))
    return "\n".join([opening, "", *table, "", legend, "", *notes, "", *_code_block(command)])


def _code_block(command: str) -> list[str]:
    if not command:
        return []
    longest_run = max(map(len, re.findall("`+", command)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return [f"{fence}sh", command, fence, ""]


def _legend(summary: Summary) -> str:
    cases = {task: max(line.cases for line in summary.lines if line.task == task) for task in summary.tasks}
    tasks = " ".join(f"{task}: {words.measure(task)}; {words.count(n, 'case')}." for task, n in cases.items())
    verdict = f", and the verdict against {words.listing(summary.against)}" if summary.against else ""
    return f"A cell gives the mean with its 95% interval{verdict}. {tasks}"


def _cell(line: Line, named: bool) -> str:
    verdicts = []
    for name, result in line.against.items():
        verdict = "**better**" if result.verdict == "better" else result.verdict
        verdicts.append(f"{_escape(name)}: {verdict}" if named else verdict)
    parts = [words.score(line)]
    if spread := words.seed_spread(line):
        parts.append(f"({spread})")
    if verdicts:
        parts.append("; ".join(verdicts))
    return " ".join(parts)


def _escape(text: str) -> str:
    # Markdown leaves an underscore inside a word alone, and names are full of those.
    return re.sub(r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
