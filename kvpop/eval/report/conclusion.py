"""The sentence that a report opens with."""

from collections.abc import Collection, Sequence

from kvpop.eval.report import words
from kvpop.eval.report.lines import KL, Line
from kvpop.eval.report.notes import BYTES_TOLERANCE

_TASKS_NAMED = 3


def conclusion(lines: Sequence[Line], reference: str, controls: Collection[str]) -> str:
    """Of each task's smallest budget. `controls`, which are told the future or the answer, cannot win."""
    tables = {}
    for task in dict.fromkeys(line.task for line in lines):
        judged = [x for x in lines if x.task == task and reference in x.against and x.policy not in controls]
        if judged:
            smallest = min(x.budget or 0 for x in judged)
            tables[task] = [x for x in judged if x.budget == smallest]
    if not tables:
        return "Nothing is compared here."
    theirs = {(x.task, x.budget): x.nbytes for x in lines if x.policy == reference}
    clauses = [_clause(table, reference, theirs) for table in tables.values()]
    if len(clauses) > _TASKS_NAMED:
        won = sum(bool(_with_verdict(table, reference, "better")) for table in tables.values())
        return f"On {won} of the {len(tables)} tasks, at their smallest budget, some policy is better than {reference}."
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _clause(table: list[Line], reference: str, theirs: dict[tuple[str, int | None], int]) -> str:
    task = table[0].task
    budget = table[0].budget
    where = f"on {task} at budget {budget}"
    better = _with_verdict(table, reference, "better")
    fitting = [x for x in better if x.nbytes <= BYTES_TOLERANCE * theirs.get((task, budget), x.nbytes)]
    if better:
        best = min(fitting or better, key=lambda x: x.score.value if task == KL else -x.score.value)
        gap = words.effect(task, best.against[reference])
        said = f"{where}, {best.policy} is better than {reference} ({gap})"
        return said + ("" if fitting else ", but takes more memory")
    if worse := _with_verdict(table, reference, "worse"):
        who = f"{worse[0].policy} is" if len(worse) == 1 else f"{len(worse)} are"
        return f"{where}, no policy is better than {reference}, and {who} worse"
    cases = words.count(max(x.cases for x in table), "case")
    return f"{where}, {cases} cannot tell any policy from {reference}"


def _with_verdict(table: list[Line], reference: str, verdict: str) -> list[Line]:
    return [line for line in table if line.against[reference].verdict == verdict]
