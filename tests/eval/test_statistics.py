import math

import pytest

from kvpop.eval.statistics import IntervalEstimate, compare, estimate


def cases(*scores):
    return {f"case {index:03}": float(score) for index, score in enumerate(scores)}


def test_the_interval_is_the_percentile_bootstrap():
    # A resample of 5 right in 10 is Binomial(10, 1/2) / 10: P(<= 1) = 1.1% and P(<= 2) = 5.5%.
    assert estimate(cases(*[0, 1] * 5), accuracy=True) == IntervalEstimate(0.5, 0.2, 0.8)


def test_equal_accuracies_do_not_claim_certainty():
    # 1 - 0.025 ** (1 / 50)
    assert estimate(cases(*[0] * 50), accuracy=True) == IntervalEstimate(
        0, 0, pytest.approx(0.07112, abs=1e-5)
    )
    assert estimate(cases(*[1] * 50), accuracy=True) == IntervalEstimate(
        1, pytest.approx(0.92888, abs=1e-5), 1
    )
    tie = compare(cases(*[0] * 50), cases(*[0] * 50), accuracy=True)
    assert (tie.difference.low, tie.difference.high) == pytest.approx((-0.07112, 0.07112), abs=1e-5)
    assert (tie.p, tie.verdict) == (1, "not distinguishable")


def test_one_divergence_has_no_interval():
    assert estimate(cases(0.3), accuracy=False) == IntervalEstimate(0.3, None, None)


def test_the_sign_test_is_exact_and_drops_ties():
    result = compare(cases(*[1] * 9, 0, 1, 0), cases(*[0] * 9, 1, 1, 0), accuracy=True)
    assert (result.cases, result.wins, result.losses, result.verdict) == (12, 9, 1, "better")
    assert result.p == pytest.approx(2 * (1 + 10) / 2**10)
    assert result.difference.value == pytest.approx(8 / 12)
    assert result.ratio is None


def test_rounding_is_a_tie():
    result = compare(cases(*[0.1 + 0.2] * 8), cases(*[0.3] * 8), accuracy=False)
    assert (result.wins, result.losses, result.verdict) == (0, 0, "not distinguishable")


@pytest.mark.parametrize(
    ("accuracy", "lower", "higher"), [(False, "better", "worse"), (True, "worse", "better")]
)
def test_lower_is_better_only_for_a_divergence(accuracy, lower, higher):
    small, large = cases(0.1, 0.2, 0.3, 0.1, 0.2, 0.3), cases(0.2, 0.4, 0.6, 0.2, 0.4, 0.6)
    assert compare(small, large, accuracy=accuracy).verdict == lower
    assert compare(large, small, accuracy=accuracy).verdict == higher


def test_pairing_finds_a_gap_that_the_cases_spread_would_hide():
    theirs = [0.01, 0.1, 1, 2, 4, 8, 16]
    result = compare(cases(*(0.9 * score for score in theirs)), cases(*theirs), accuracy=False)
    assert (result.ratio.value, result.ratio.low, result.ratio.high) == pytest.approx((0.9, 0.9, 0.9))
    assert result.verdict == "better"


def test_a_verdict_needs_both_tests():
    few = compare(cases(1, 2, 3, 4, 5), cases(2, 4, 6, 8, 10), accuracy=False)
    assert few.difference.high < 0
    assert (few.p, few.verdict) == (pytest.approx(2 / 2**5), "not distinguishable")
    outlier = compare(cases(*[0.99] * 11, 5), cases(*[1] * 12), accuracy=False)
    assert outlier.p < 0.01
    assert outlier.verdict == "not distinguishable"


def test_the_tests_must_agree_on_the_direction():
    result = compare(cases(*[0.999] * 40, *[9] * 10), cases(*[1] * 50), accuracy=False)
    assert result.difference.low > 0
    assert result.p < 0.001
    assert result.verdict == "not distinguishable"


def test_only_shared_cases_are_compared():
    result = compare({"a": 1, "b": 3, "c": 99}, {"b": 4, "a": 4, "d": 0}, accuracy=False)
    assert (result.cases, result.difference.value, result.ratio.value) == (2, -2, 0.5)
    assert compare({"a": 1}, {"b": 1}, accuracy=False) is None


def test_no_ratio_to_zero_and_no_verdict_on_nan():
    assert compare(cases(1, 2), cases(0, 0), accuracy=False).ratio is None
    assert (
        compare(cases(*[1] * 9, math.nan), cases(*[2] * 10), accuracy=False).verdict == "not distinguishable"
    )
