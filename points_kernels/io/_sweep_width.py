"""Finds reasons to doubt a sweep's width. They only ever refuse a file, and never choose a width for it.

A value is more like the same column of the next point than like another column, so the values repeat with
the true width as their period.
"""

import numpy as np

WIDTHS = range(3, 17)
SAMPLE_VALUES = 16_000
CLEAR = 5  # standard errors
RARE = 0.01  # the chance that a column like y looks like an intensity
FEWEST_ROWS = 32  # to compare two columns' distributions
UNLIKE = 0.35  # the gap between two distribution functions
SAME_BEARING = 0.8  # the correlation in x and y of beams that fire together


def rival_widths(points: np.ndarray) -> list[int]:
    """The other widths that suit the values of `points[N, width]` at least as well."""
    width = points.shape[1]
    candidates = [other for other in WIDTHS if other != width and points.size % other == 0]
    sample = points.ravel()[:SAMPLE_VALUES]
    if wider := [other for other in candidates if other % width == 0 and splits_points(sample, width, other)]:
        return wider[:1]

    ranks = np.searchsorted(np.sort(sample), sample)
    leads = {other: lead(ranks, other, width) for other in candidates}
    if better := [other for other in leads if other % width and leads[other] > CLEAR]:
        return better
    if has_intensity(points):
        return []
    return [other for other in leads if leads[other] > -CLEAR]


def lead(ranks: np.ndarray, period: int, expected: int) -> float:
    """By how many standard errors values `period` apart are more alike than those `expected` apart."""
    count = len(ranks) - max(period, expected)
    if count < 2:
        return 0.0
    gains = np.abs(ranks[expected:][:count] - ranks[:count]) - np.abs(ranks[period:][:count] - ranks[:count])
    return float(gains.mean() * np.sqrt(count) / max(gains.std(), 1))


def splits_points(values: np.ndarray, width: int, multiple: int) -> bool:
    """Whether, in rows of `multiple` values, what would be a second point is unlike the first on each axis.

    The period cannot tell here: a sensor that fires its beams in turn also repeats every few points.
    """
    rows = values[: len(values) // multiple * multiple].reshape(-1, multiple)
    if len(rows) < FEWEST_ROWS:
        return False
    if all(np.corrcoef(rows[:, axis], rows[:, width + axis])[0, 1] > SAME_BEARING for axis in range(2)):
        return False
    return all(distribution_gap(rows[:, axis], rows[:, width + axis]) > UNLIKE for axis in range(3))


def distribution_gap(first: np.ndarray, second: np.ndarray) -> float:
    """The Kolmogorov-Smirnov statistic of two samples of one size."""
    both = np.concatenate([first, second])
    below = [np.searchsorted(np.sort(sample), both, side="right") for sample in (first, second)]
    return float(np.abs(below[0] - below[1]).max() / len(first))


def has_intensity(points: np.ndarray) -> bool:
    """Whether the fourth column is a reflectance from 0 to 1, a count, or never negative, where y is not.

    If the width were wrong, those two columns would be mixtures of the same values.
    """
    pair = np.stack([points[:, 1], points[:, 3]])
    pair = pair[:, np.isfinite(pair).all(0)]
    kinds = [pair >= 0, (pair >= 0) & (pair <= 1), (pair >= 0) & (pair == pair.round())]
    return any(fourth.all() and (2 * y.sum() <= len(y) or y.mean() ** len(y) < RARE) for y, fourth in kinds)
