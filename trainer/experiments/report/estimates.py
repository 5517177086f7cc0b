"""The interquartile mean across seeds, with a percentile bootstrap interval.

After Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

import functools
from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000
_TAILS = (2.5, 97.5)


class Estimate(NamedTuple):
    """An IQM and its interval, each [point]. With one run, all three are equal."""

    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(values: np.ndarray) -> Estimate:
    """The IQM of `values`, [run, point]: the mean without the lowest and highest ⌊runs / 4⌋."""
    ordered = np.sort(values, axis=0)
    centre = _middle(ordered).mean(axis=0)
    low, high = np.percentile(_resampled_weights(len(values)) @ ordered, _TAILS, axis=0)
    return Estimate(centre, np.clip(low, ordered[0], centre), np.clip(high, centre, ordered[-1]))


def _middle(ordered: np.ndarray) -> np.ndarray:
    cut = len(ordered) // 4
    return ordered[cut : len(ordered) - cut]


@functools.lru_cache(maxsize=8)
def _resampled_weights(runs: int) -> np.ndarray:
    """The weight of each sorted value in each resample's IQM, as [resample, rank].

    Drawing ranks once serves every point of every curve.
    """
    if runs == 1:
        return np.ones((1, 1))
    ranks = _middle(
        np.sort(np.random.default_rng(0).integers(runs, size=(runs, RESAMPLES)), axis=0)
    )
    weights = np.zeros((RESAMPLES, runs))
    np.add.at(weights, (np.arange(RESAMPLES), ranks), 1 / len(ranks))
    return weights
