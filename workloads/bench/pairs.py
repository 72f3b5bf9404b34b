# SPDX-License-Identifier: LGPL-2.1-or-later
"""Paired samples, for every suite: taking them, judging their ratio, and printing tables.

The interval is Fieller's: it holds each ratio r for which Student's t test cannot tell the mean of
`ours - r * theirs` from zero. Unlike a mean of ratios or of logarithms, it allows for samples that
are near zero or below it, as work lost can be.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy
from scipy import stats  # type: ignore[import-untyped]

CONFIDENCE = 0.95
LEAST_PAIRS = 3  # Two can agree closely by chance.
Outcome = Literal["met", "missed", "undecided"]
K = TypeVar("K")
T = TypeVar("T")


def in_turn(contenders: Iterable[K], round_number: int) -> list[K]:
    """Every other round runs backwards, so that no contender always follows another."""
    return list(contenders)[:: 1 if round_number % 2 else -1]


def take(contenders: Iterable[K], rounds: int, measure: Callable[[K, int], T]) -> dict[K, list[T]]:
    """The samples of each contender. `measure` is also given the round, which counts from 1."""
    samples: dict[K, list[T]] = {contender: [] for contender in contenders}
    for round_number in range(1, rounds + 1):
        for contender in in_turn(samples, round_number):
            samples[contender].append(measure(contender, round_number))
    return samples


@functools.cache
def _quantile(count: int) -> float:
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1))


def ratio_interval(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float] | None:
    """None if the pairs are too few, or if the mean of theirs could be zero."""
    if len(ours) < LEAST_PAIRS:
        return None
    means, errors = numpy.mean([ours, theirs], axis=1), numpy.cov(ours, theirs) / len(ours)
    (c, b), (_, a) = numpy.outer(means, means) - _quantile(len(ours)) ** 2 * errors
    if a <= 0 or means[1] <= 0:
        return None
    # The roots of a r² - 2 b r + c. Rounding can take their discriminant just below zero.
    margin = math.sqrt(max(b * b - a * c, 0))
    return float((b - margin) / a), float((b + margin) / a)


@dataclass(frozen=True)
class Verdict:
    measure: str
    measured: str  # the means behind the value
    value: float | None  # None if there is no ratio, because the divisor is not above zero
    interval: tuple[float, float] | None
    pairs: int
    target: str
    outcome: Outcome  # by the interval
    met: bool  # by the value alone, which may be luck
    exact: bool  # the figures have no noise, so one pair decides
    label: str = ""  # of the guest and the disk


def judge(
    measure: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    bound: float,
    *,
    at_least: bool = False,
    exact: bool = False,
) -> Verdict:
    """Holds the ratio of the means against `bound`."""
    excess = (numpy.array(ours) - bound * numpy.array(theirs)) * (-1 if at_least else 1)
    margin = 0 if exact else math.inf
    if len(ours) >= LEAST_PAIRS and not exact:
        margin = _quantile(len(ours)) * excess.std(ddof=1) / math.sqrt(len(ours))
    low, high = excess.mean() - margin, excess.mean() + margin
    mean, divisor = float(numpy.mean(ours)), float(numpy.mean(theirs))
    return Verdict(
        measure,
        measured=f"{number(mean)} / {number(divisor)}",
        value=mean / divisor if divisor > 0 else None,
        interval=None if exact else ratio_interval(ours, theirs),
        pairs=len(ours),
        target=f"{'≥' if at_least else '≤'} {bound:.3g}",
        outcome="met" if high <= 0 else "missed" if low > 0 else "undecided",
        met=bool(excess.mean() <= 0),
        exact=exact,
    )


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _text(value: object) -> str:
    """Keeps text from being read as Markdown, or by a terminal."""
    text = number(value) if isinstance(value, float) else "" if value is None else str(value)
    return re.sub(r"([\\|<`*\[])", r"\\\1", "".join(c if c.isprintable() else " " for c in text))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(_text, line))} |\n" for line in lines)


def verdict_table(verdicts: Iterable[Verdict | str]) -> str:
    """A string stands for a measure of which there are no samples."""

    def row(v: Verdict | str) -> list[object]:
        if isinstance(v, str):
            return [v, *[""] * 6, "not measured"]
        lacking = "exact" if v.exact else "unbounded" * (v.pairs >= LEAST_PAIRS)
        bounds = " to ".join(map(number, v.interval or ())) or lacking
        outcome = "MISSED" if v.outcome == "missed" else v.outcome
        return [v.measure, v.label, v.measured, v.value, bounds, v.pairs, v.target, outcome]

    header = ["Measure", "Case", "Means", "Value", f"{CONFIDENCE:.0%} interval", "Pairs"]
    return table([*header, "Target", "Verdict"], map(row, verdicts))
