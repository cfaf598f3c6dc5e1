"""Rows in, one line for each task, budget and policy out."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from kvpop.errors import KvpopError
from kvpop.eval.report.conclusion import conclusion
from kvpop.eval.report.lines import KL, Line, Summary
from kvpop.eval.report.notes import notes
from kvpop.eval.report.words import protection
from kvpop.eval.rows import DENSE, LOOKUP, RANDOM_BASELINE, Row
from kvpop.eval.statistics import LEAST_HELP, IntervalEstimate, compare, estimate, share_kept

# A user's class of one of these names has a digest after it.
_CONTROL = re.compile(r"(?:Oracle|Planted)(?:[(,]|$)")


def summarise(rows: Sequence[Row], against: Sequence[str] = (RANDOM_BASELINE,)) -> Summary:
    """Compare each policy with those named in `against`. The order of `rows` changes nothing."""
    if not rows:
        raise KvpopError("There are no results to report. Evaluate at least one policy on one case.")
    references = list(dict.fromkeys(against))
    groups: dict[tuple[str, int | None, str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.task, row.budget, row.policy].append(row)
    scores = {key: _case_scores(group) for key, group in groups.items()}
    lines = []
    for (task, budget, policy), group in groups.items():
        others = {
            name: scores.get((task, budget, name)) or scores.get((task, None, name), {})
            for name in references
            if name != policy and budget is not None
        }
        lines.append(_line(group, scores[task, budget, policy], others))
    policies = _ranked(lines, [DENSE, *references])

    def table_order(line: Line) -> tuple[bool, str, float, int]:
        budget = line.budget or math.inf
        return line.task != KL, line.task, -budget, policies.index(line.policy)

    lines.sort(key=table_order)
    ordered = [(line, groups[line.task, line.budget, line.policy]) for line in lines]
    controls = {row.policy for row in rows if _CONTROL.match(row.identity)}
    opening = conclusion(lines, next(iter(references), RANDOM_BASELINE), controls)
    return Summary(lines, policies, references, notes(ordered, references), opening)


def _line(rows: list[Row], scores: dict[str, float], others: dict[str, dict[str, float]]) -> Line:
    first = rows[0]
    seeds = sorted({row.seed for row in rows})
    accuracy = first.task != KL
    tokens = fmean(row.tokens for row in rows)
    comparisons = {name: compare(scores, theirs, accuracy=accuracy) for name, theirs in others.items()}
    return Line(
        task=first.task,
        budget=first.budget,
        policy=first.policy,
        cases=len(scores),
        seeds=len(seeds),
        samples=len(rows),
        score=_share_kept(rows) if first.task == LOOKUP else estimate(scores, accuracy=accuracy),
        seed_means={
            seed: fmean(_case_scores([row for row in rows if row.seed == seed]).values()) for seed in seeds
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


def _case_scores(rows: list[Row]) -> dict[str, float]:
    """For `lookup`, each is its case's gain over the mean help of all, so that their mean is the share kept."""
    if rows[0].task != LOOKUP:
        return _case_means(rows, "score")
    mean_help = max(fmean(_case_means(rows, "help").values()), LEAST_HELP)
    return {case: gain / mean_help for case, gain in _case_means(rows, "gain").items()}


def _share_kept(rows: list[Row]) -> IntervalEstimate:
    return share_kept(_case_means(rows, "gain"), _case_means(rows, "help"))


def _case_means(rows: Iterable[Row], figure: str) -> dict[str, float]:
    cases = defaultdict(list)
    for row in rows:
        cases[row.case].append(getattr(row, figure))
    # fmean sums exactly, so the order of the rows cannot reach even the last digit.
    return {case: fmean(scores) for case, scores in cases.items()}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _ranked(lines: list[Line], first: list[str]) -> list[str]:
    """Order the policies: `first`, then by the mean share of the others that each loses to.

    Only `kl` counts where it ran, since it is the finer measure.
    """
    kl_losses: dict[str, list[float]] = defaultdict(list)
    accuracy_losses: dict[str, list[float]] = defaultdict(list)
    for line in lines:
        scores = [
            other.score.value for other in lines if (other.task, other.budget) == (line.task, line.budget)
        ]
        if line.task == KL:
            kl_losses[line.policy].append(fmean(score < line.score.value for score in scores))
        else:
            accuracy_losses[line.policy].append(fmean(score > line.score.value for score in scores))

    def place(policy: str) -> tuple[int, float, str]:
        group = first.index(policy) if policy in first else len(first)
        return group, fmean(kl_losses[policy] or accuracy_losses[policy]), policy

    return sorted({line.policy for line in lines}, key=place)
