"""The sentence that a report opens with."""

import math
from collections.abc import Collection, Sequence

from kvpop.eval.report import words
from kvpop.eval.report.lines import KL, Line
from kvpop.eval.report.notes import BYTES_TOLERANCE

_TASKS_NAMED = 3


def conclusion(lines: Sequence[Line], reference: str, controls: Collection[str]) -> str:
    """Sum up each task at its smallest budget. `controls`, which are told the future or the answer, cannot win."""
    tables = {}
    for task in dict.fromkeys(line.task for line in lines):
        judged = [
            line
            for line in lines
            if line.task == task and reference in line.against and line.policy not in controls
        ]
        if judged:
            smallest = min(line.budget or 0 for line in judged)
            tables[task] = [line for line in judged if line.budget == smallest]
    if not tables:
        return "Nothing is compared here."
    reference_bytes = {(line.task, line.budget): line.nbytes for line in lines if line.policy == reference}
    clauses = [_clause(table, reference, reference_bytes) for table in tables.values()]
    if len(clauses) > _TASKS_NAMED:
        won = sum(1 for table in tables.values() if _with_verdict(table, reference, "better"))
        return f"On {won} of the {len(tables)} tasks, at their smallest budget, some policy is better than {reference}."
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _clause(table: list[Line], reference: str, reference_bytes: dict[tuple[str, int | None], int]) -> str:
    task = table[0].task
    budget = table[0].budget
    where = f"on {task} at budget {budget}"
    better = _with_verdict(table, reference, "better")
    if better:
        allowed_bytes = BYTES_TOLERANCE * reference_bytes.get((task, budget), math.inf)
        fitting = [line for line in better if line.nbytes <= allowed_bytes]
        pick_best = min if task == KL else max
        best = pick_best(fitting or better, key=lambda line: line.score.value)
        gap = words.effect(task, best.against[reference])
        clause = f"{where}, {best.policy} is better than {reference} ({gap})"
        return clause if fitting else f"{clause}, but takes more memory"
    if worse := _with_verdict(table, reference, "worse"):
        who = f"{worse[0].policy} is" if len(worse) == 1 else f"{len(worse)} are"
        return f"{where}, no policy is better than {reference}, and {who} worse"
    cases = words.count(max(line.cases for line in table), "case")
    return f"{where}, {cases} cannot tell any policy from {reference}"


def _with_verdict(table: list[Line], reference: str, verdict: str) -> list[Line]:
    return [line for line in table if line.against[reference].verdict == verdict]
