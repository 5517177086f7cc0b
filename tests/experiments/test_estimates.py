"""The interquartile mean and its interval, against values that are worked out another way."""

import itertools
import random
import statistics

import numpy as np
import pytest

from trainer.experiments.report import plots
from trainer.experiments.report.estimates import estimate


def of(values):
    return [float(part[0]) for part in estimate(np.array(values, float)[:, None])]


def trimmed_mean(values):
    values = list(values)
    for _ in range(len(values) // 4):
        values.remove(min(values))
        values.remove(max(values))
    return statistics.fmean(values)


@pytest.mark.parametrize(
    ("values", "iqm"),
    [
        ([7], 7),
        ([1, 2, 9], 4),
        ([100, 1, 2, 4], 3),
        ([5, -1000, 1, 3, 1000], 3),
        ([5, 8, 4, 38, 8, 6, 9, 7, 7, 3, 1, 6], 6.5),
    ],
)
def test_known_values(values, iqm):
    assert of(values)[0] == pytest.approx(iqm)


@pytest.mark.parametrize("runs", [2, 3, 4, 5, 6])
def test_the_interval_is_that_of_every_possible_resample(runs):
    rng = random.Random(runs)
    values = [rng.expovariate(1) for _ in range(runs)]
    exact = sorted(map(trimmed_mean, itertools.product(values, repeat=runs)))
    _, *ends = of(values)
    for end, share in zip(ends, (0.025, 0.975), strict=True):
        below, above = (exact[int((share + slack) * len(exact))] for slack in (-0.005, 0.005))
        assert below - 1e-12 <= end <= above + 1e-12


def test_the_interval_covers_the_truth_about_95_times_in_100():
    _, low, high = estimate(np.random.default_rng(1).normal(3, 2, (40, 400)))
    assert 0.91 < np.mean((low < 3) & (high > 3)) < 0.98


def test_each_point_of_a_curve_is_estimated_on_its_own():
    values = np.random.default_rng(2).normal(size=(9, 5))
    np.testing.assert_allclose(np.array(estimate(values)).T, [of(point) for point in values.T])


def test_an_axis_holds_its_values_and_has_distinct_marks():
    rng = random.Random(0)
    for _ in range(500):
        low = rng.choice([0, 1, -1]) * 10 ** rng.uniform(-20, 20)
        high = low + rng.choice([0, 1]) * 10 ** rng.uniform(-20, 20)
        scale = plots.scale(low, high)
        assert scale.low <= low and high <= scale.high
        assert 2 <= len(set(scale.texts())) == len(scale.marks) <= 7
