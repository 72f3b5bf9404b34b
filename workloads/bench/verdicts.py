# SPDX-License-Identifier: LGPL-2.1-or-later
"""Judges a target in each case that it covers, from the pairs of samples that share a round."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from workloads.bench import pairs
from workloads.bench.contenders import EAGER_PEERS
from workloads.bench.pairs import Verdict
from workloads.bench.results import Case, Results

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
    exact: bool = False
    peer_metric: str | None = None
    suffix: str = ""  # only scenarios with this, each against its namesake without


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


def _quote(series: Series, other: Series, values: list[float], timeouts: int) -> str:
    """Names a mean by what sets it apart from the other."""
    name = series.contender
    if series.contender == other.contender and series != other:
        name = series.metric if series.case == other.case else series.case.scenario
    return f"{name} {'>' * bool(timeouts)}{pairs.number(statistics.fmean(values))}"


def _judge(results: Results, target: Target, ours: Series, peer: Series | None) -> Verdict | None:
    own, their = results.readings(*ours), results.readings(*peer) if peer else {}
    if not (rounds := [repeat for repeat in own if repeat in their or not peer]):
        return None
    values = [own[repeat].value for repeat in rounds]
    divisors = [their[repeat].value if peer else 1 for repeat in rounds]
    verdict = pairs.judge(
        target.measure, values, divisors, target.bound, at_least=target.at_least, exact=target.exact
    )

    # A timeout makes a figure a lower bound, which cannot show that it is the smaller one.
    our_timeouts = sum(own[repeat].capped for repeat in rounds)
    their_timeouts = sum(their[repeat].capped for repeat in rounds if peer)
    outcome = verdict.outcome
    if 2 * our_timeouts > len(rounds):
        outcome = "missed"
    elif (our_timeouts and outcome == "met") or (their_timeouts and outcome == "missed"):
        outcome = "undecided"

    measured = _quote(ours, peer or ours, values, our_timeouts)
    if peer:
        measured += f" / {_quote(peer, ours, divisors, their_timeouts)}"
    met, label = verdict.met and not our_timeouts, results.label(ours.case)
    return replace(verdict, measured=measured, outcome=outcome, met=met, label=label)


def judge(results: Results, target: Target) -> Iterator[tuple[Verdict, list[Series]]]:
    """Each verdict comes with what another round would have to measure, ours first."""
    for experiment in target.experiments.split():
        for case in results.cases(experiment):
            if not target.where(case) or not case.scenario.endswith(target.suffix):
                continue
            ours, metric = Series(case, target.ours, target.metric), target.peer_metric
            other = case._replace(scenario=case.scenario.removesuffix(target.suffix))
            peers = [Series(other, name, metric or target.metric) for name in target.peers]
            peers = _contending(results, peers)
            if target.peers and not peers:
                continue
            if verdict := _judge(results, target, ours, peers[0] if peers else None):
                yield verdict, [ours, *peers]
