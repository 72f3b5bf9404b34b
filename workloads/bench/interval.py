# SPDX-License-Identifier: LGPL-2.1-or-later
"""Confidence intervals for the ratio of two means, from paired samples.

The method is Fieller's: the interval holds each ratio r for which Student's t test cannot tell the
mean of `ours - r * theirs` from zero. Unlike a mean of ratios or of logarithms, it allows for
samples that are near zero or below it, as work lost can be.
"""

import functools
import math
from collections.abc import Sequence

import numpy
from scipy import stats  # type: ignore[import-untyped]

CONFIDENCE = 0.95
LEAST_PAIRS = 3  # Two can agree closely by chance.
Pairs = Sequence[tuple[float, float]]  # ours, theirs


@functools.cache
def _quantile(count: int) -> float:
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1))


def of_excess(pairs: Pairs, ratio: float) -> tuple[float, float]:
    """The interval for the mean of `ours - ratio * theirs`."""
    if len(pairs) < LEAST_PAIRS:
        return -math.inf, math.inf
    excess = numpy.array(pairs) @ [1, -ratio]
    margin = _quantile(len(pairs)) * excess.std(ddof=1) / math.sqrt(len(pairs))
    return float(excess.mean() - margin), float(excess.mean() + margin)


def of_ratio(pairs: Pairs) -> tuple[float, float] | None:
    """None if the pairs are too few, or if the mean of theirs could be zero."""
    if len(pairs) < LEAST_PAIRS:
        return None
    means = numpy.mean(pairs, axis=0)
    errors = numpy.cov(pairs, rowvar=False) / len(pairs)
    (c, b), (_, a) = numpy.outer(means, means) - _quantile(len(pairs)) ** 2 * errors
    if a <= 0 or means[1] <= 0:
        return None
    # The roots of a r² - 2 b r + c. Rounding can take their discriminant just below zero.
    margin = math.sqrt(max(b * b - a * c, 0))
    return float((b - margin) / a), float((b + margin) / a)
