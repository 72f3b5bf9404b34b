# SPDX-License-Identifier: LGPL-2.1-or-later
"""Judges a target in each case that it covers, from the pairs of samples that share a round."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from workloads.bench import interval
from workloads.bench.contenders import EAGER_PEERS
from workloads.bench.results import Case, Results, number

Outcome = Literal["met", "missed", "undecided"]
# A peer is out of the running if its figure is this many times the best one's.
_HOPELESS, _HOPELESSLY_LATE = 2, 1.25


class Series(NamedTuple):
    """One figure, through the rounds."""

    case: Case
    contender: str
    metric: str


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of our mean to the best peer's. With no peers, it is on our mean."""

    measure: str
    experiments: str  # separated by spaces
    metric: str
    bound: float
    peers: Sequence[str] = ()
    where: Callable[[Case], bool] = lambda case: True
    ours: str = "halite"
    at_least: bool = False
    exact: bool = False  # the figures have no noise, so one pair decides
    peer_metric: str | None = None
    peer_case: Callable[[Case], Case] = lambda case: case

    @property
    def goal(self) -> str:
        return f"{'≥' if self.at_least else '≤'} {self.bound:.3g}"


@dataclass(frozen=True)
class Verdict:
    case: Case
    measured: str  # the means behind the value
    value: float | None  # None if there is no ratio, because the divisor is not above zero
    met: bool  # by the value alone, which may be luck
    interval: tuple[float, float] | None
    pairs: int
    outcome: Outcome  # by the interval
    rests_on: Sequence[Series]  # what another round would have to measure


def _contending(results: Results, peers: Sequence[Series]) -> list[Series]:
    """The peers that could be the best, with the best so far first."""
    # Eager restores differ only in when the guest starts, and that is far less noisy than its work.
    eager = all(p.case.experiment == "restore" and p.contender in EAGER_PEERS for p in peers)
    means = {
        peer: statistics.fmean(reading.value for reading in readings.values())
        for peer in peers
        if results.readings(*peer)
        and (readings := results.readings(*peer._replace(metric="running_s") if eager else peer))
    }
    ranked = sorted(means, key=means.__getitem__)
    factor = _HOPELESSLY_LATE if eager else _HOPELESS
    return ranked[:1] + [peer for peer in ranked[1:] if means[peer] < factor * means[ranked[0]]]


def _outcome(target: Target, pairs: interval.Pairs, met: bool) -> Outcome:
    if target.exact:
        return "met" if met else "missed"
    low, high = interval.of_excess(pairs, target.bound)
    if target.at_least:
        low, high = -high, -low
    return "met" if high <= 0 else "missed" if low > 0 else "undecided"


def _quote(series: Series, other: Series, mean: float, capped: bool) -> str:
    """Names a figure by what sets it apart from the other."""
    name = series.contender
    if series.contender == other.contender and series != other:
        name = series.metric if series.case == other.case else series.case.scenario
    return f"{name} {'>' * capped}{number(mean)}"


def _judge(results: Results, target: Target, ours: Series, peers: list[Series]) -> Verdict | None:
    own = results.readings(*ours)
    their = results.readings(*peers[0]) if peers else {}
    rounds = [repeat for repeat in own if repeat in their or not peers]
    if not rounds:
        return None
    pairs = [(own[repeat].value, their[repeat].value if peers else 1) for repeat in rounds]
    mean, divisor = map(statistics.fmean, zip(*pairs, strict=True))
    our_timeouts = sum(own[repeat].capped for repeat in rounds)
    their_timeouts = sum(their[repeat].capped for repeat in rounds if peers)

    excess = mean - target.bound * divisor
    met = not our_timeouts and (excess >= 0 if target.at_least else excess <= 0)
    outcome = _outcome(target, pairs, met)
    # A timeout makes a figure a lower bound, which cannot show that it is the smaller one.
    if 2 * our_timeouts > len(rounds):
        outcome = "missed"
    elif (our_timeouts and outcome == "met") or (their_timeouts and outcome == "missed"):
        outcome = "undecided"

    measured = _quote(ours, peers[0] if peers else ours, mean, bool(our_timeouts))
    if peers:
        measured += f" / {_quote(peers[0], ours, divisor, bool(their_timeouts))}"
    value = mean / divisor if divisor > 0 else None
    bounds = None if target.exact else interval.of_ratio(pairs)
    return Verdict(ours.case, measured, value, met, bounds, len(pairs), outcome, [ours, *peers])


def judge(results: Results, target: Target) -> Iterator[Verdict]:
    for experiment in target.experiments.split():
        for case in filter(target.where, results.cases(experiment)):
            metric = target.peer_metric or target.metric
            peers = [Series(target.peer_case(case), name, metric) for name in target.peers]
            if (peers := _contending(results, peers)) or not target.peers:
                ours = Series(case, target.ours, target.metric)
                if verdict := _judge(results, target, ours, peers):
                    yield verdict
