"""Rows in, one line for each task, budget and policy out."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from kvpop.errors import KvpopError
from kvpop.eval.report.conclusion import conclusion
from kvpop.eval.report.lines import KL, Line, Summary
from kvpop.eval.report.notes import notes
from kvpop.eval.report.words import protection
from kvpop.eval.rows import DENSE, RANDOM_BASELINE, Row
from kvpop.eval.statistics import compare, estimate


def summarise(rows: Sequence[Row], against: Sequence[str] = (RANDOM_BASELINE,)) -> Summary:
    """Compare each policy with those named in `against`. The order of `rows` changes nothing."""
    if not rows:
        raise KvpopError("There are no results to report. Evaluate at least one policy on one case.")
    references = list(dict.fromkeys(against))
    groups: dict[tuple[str, int | None, str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.task, row.budget, row.policy].append(row)
    scores = {key: _case_means(group) for key, group in groups.items()}
    lines = []
    for (task, budget, policy), group in groups.items():
        rivals = {
            name: scores.get((task, budget, name)) or scores.get((task, None, name), {})
            for name in references
            if name != policy and budget is not None
        }
        lines.append(_line(group, scores[task, budget, policy], rivals))
    policies = _ranked(lines, [DENSE, *references])
    lines.sort(key=lambda x: (x.task != KL, x.task, -(x.budget or math.inf), policies.index(x.policy)))
    ordered = [(line, groups[line.task, line.budget, line.policy]) for line in lines]
    controls = {row.policy for row in rows if row.identity.startswith(("Oracle", "Planted"))}
    opening = conclusion(lines, next(iter(references), RANDOM_BASELINE), controls)
    return Summary(lines, policies, references, notes(ordered, references), opening)


def _line(rows: list[Row], scores: dict[str, float], rivals: dict[str, dict[str, float]]) -> Line:
    first = rows[0]
    seeds = sorted({row.seed for row in rows})
    accuracy = first.task != KL
    tokens = fmean(row.tokens for row in rows)
    comparisons = {name: compare(scores, theirs, accuracy=accuracy) for name, theirs in rivals.items()}
    return Line(
        task=first.task,
        budget=first.budget,
        policy=first.policy,
        cases=len(scores),
        seeds=len(seeds),
        samples=len(rows),
        score=estimate(scores, accuracy=accuracy),
        seed_means={
            seed: fmean(_case_means(row for row in rows if row.seed == seed).values()) for seed in seeds
        },
        top1=_mean(row.top1 for row in rows),
        generated=_mean(row.generated for row in rows),
        truncated=_mean(row.truncated for row in rows),
        evicted=fmean(row.evicted for row in rows),
        tokens=tokens,
        compression=None if first.budget is None else max(0.0, 1 - first.budget / tokens),
        peak_slots=max(row.peak_slots for row in rows),
        nbytes=max(row.nbytes for row in rows),
        protection=protection(rows),
        allocation=" ".join(first.allocation.split()[:2]),
        against={name: result for name, result in comparisons.items() if result is not None},
    )


def _case_means(rows: Iterable[Row]) -> dict[str, float]:
    cases = defaultdict(list)
    for row in rows:
        cases[row.case].append(row.score)
    # fmean sums exactly, so the order of the rows cannot reach even the last digit.
    return {case: fmean(scores) for case, scores in cases.items()}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _ranked(lines: list[Line], first: list[str]) -> list[str]:
    """After `first`, by the mean share of rivals that a policy loses to: on `kl`, the finer measure, if it ran."""
    losses: dict[str, dict[bool, list[float]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        sign = -1 if line.task == KL else 1
        rivals = [x.score.value for x in lines if (x.task, x.budget) == (line.task, line.budget)]
        share = fmean(sign * rival > sign * line.score.value for rival in rivals)
        losses[line.policy][line.task == KL].append(share)

    def place(policy: str) -> tuple[int, float, str]:
        group = first.index(policy) if policy in first else len(first)
        return group, fmean(losses[policy][True] or losses[policy][False]), policy

    return sorted(losses, key=place)
