"""Intervals and paired tests. Every function takes one number a case, so that the case is the cluster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy
from numpy.typing import NDArray
from scipy import stats

LEVEL = 0.05
RESAMPLES = 10_000
# In nats a token. Of documents that help less, a share says little.
CLEAR_HELP = 0.2
# It keeps a share finite.
LEAST_HELP = 0.05
# Means of the same scores can differ by rounding; the sign test must see those as ties.
_TIE = 1e-12

Verdict = Literal["better", "worse", "not distinguishable"]
Scores = Mapping[str, float]
_Array = NDArray[numpy.float64]


@dataclass(frozen=True)
class IntervalEstimate:
    """A value with its 95% interval, whose ends are None when the cases cannot give one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Comparison:
    """A policy against another, on the cases that both ran."""

    cases: int
    difference: IntervalEstimate
    """This policy's score minus the other's."""
    ratio: IntervalEstimate | None
    """This policy's mean divergence over the other's; None for accuracy."""
    wins: int
    losses: int
    p: float
    """The exact two-sided sign test of wins against losses, without the ties."""
    verdict: Verdict


def estimate(scores: Scores, *, accuracy: bool) -> IntervalEstimate:
    """Estimate the mean over cases. An accuracy lies between 0 and 1; any other score is a divergence."""
    return _mean(numpy.sort(list(scores.values())), (0.0, 1.0) if accuracy else None)


def share_kept(gains: Scores, helps: Scores) -> IntervalEstimate:
    """Estimate the cases' mean gain as a share of their mean help, which counts as at least `LEAST_HELP`."""

    def share(gained: _Array, helped: _Array, axis: int) -> _Array:
        return gained.mean(axis) / numpy.maximum(helped.mean(axis), LEAST_HELP)

    pairs = numpy.array([(gains[case], helps[case]) for case in sorted(gains)]).T
    return IntervalEstimate(float(share(pairs[0], pairs[1], 0)), *_bootstrap(share, *pairs))


def compare(scores: Scores, others: Scores, *, accuracy: bool) -> Comparison | None:
    """Compare on the cases that both ran, if any. Higher is better for an accuracy, and lower for a divergence."""
    cases = sorted(scores.keys() & others.keys())
    if not cases:
        return None
    ours = numpy.array([scores[case] for case in cases], dtype=float)
    theirs = numpy.array([others[case] for case in cases], dtype=float)
    gaps = numpy.where(abs(ours - theirs) < _TIE, 0.0, ours - theirs)
    difference = _mean(gaps, (-1.0, 1.0) if accuracy else None)
    above = int((gaps > 0).sum())
    below = int((gaps < 0).sum())
    p = float(stats.binomtest(above, above + below).pvalue) if above + below else 1.0
    verdict: Verdict = "not distinguishable"
    if p < LEVEL and difference.low is not None and difference.high is not None:
        # Both tests must point the same way: many small wins and a few large losses settle nothing.
        if difference.low > 0 and above > below:
            verdict = "better" if accuracy else "worse"
        elif difference.high < 0 and below > above:
            verdict = "worse" if accuracy else "better"
    wins, losses = (above, below) if accuracy else (below, above)
    ratio = None if accuracy else _ratio(ours, theirs)
    return Comparison(len(cases), difference, ratio, wins, losses, p, verdict)


def _mean(values: _Array, bounds: tuple[float, float] | None) -> IntervalEstimate:
    mean = float(values.mean())
    if bounds is not None and numpy.ptp(values) < _TIE:
        # Resampling equal values claims certainty. Instead, bound the share of cases that could differ
        # (Clopper-Pearson for none out of n), and let all of those take the most extreme score.
        unseen = 1 - (LEVEL / 2) ** (1 / len(values))
        lowest, highest = bounds
        return IntervalEstimate(mean, mean + unseen * (lowest - mean), mean + unseen * (highest - mean))
    return IntervalEstimate(mean, *_bootstrap(numpy.mean, values))


def _ratio(ours: _Array, theirs: _Array) -> IntervalEstimate | None:
    if not theirs.mean() > 0:
        return None
    ratio = float(ours.mean() / theirs.mean())
    if not theirs.all():
        # A resample could divide by zero.
        return IntervalEstimate(ratio)
    return IntervalEstimate(ratio, *_bootstrap(_ratio_of_means, ours, theirs))


def _ratio_of_means(ours: _Array, theirs: _Array, axis: int) -> _Array:
    return ours.mean(axis) / theirs.mean(axis)


def _bootstrap(statistic: Callable[..., Any], *samples: _Array) -> tuple[float, ...]:
    """Return the two ends of the interval, or nothing if the samples cannot give one."""
    if len(samples[0]) < 2 or not numpy.isfinite(samples).all():
        return ()
    result = stats.bootstrap(
        samples,
        statistic,
        paired=True,
        n_resamples=RESAMPLES,
        batch=1000,
        confidence_level=1 - LEVEL,
        method="percentile",
        rng=numpy.random.default_rng(0),
    )
    return tuple(map(float, result.confidence_interval))
