# SPDX-License-Identifier: LGPL-2.1-or-later
"""Chooses further rounds, once a plan's own are over, for the targets that are still undecided."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from workloads.bench.pairs import LEAST_PAIRS
from workloads.bench.plan import Job, Plan, with_yardstick
from workloads.bench.results import Results
from workloads.bench.verdicts import Series, Target, judge

_MOST_FAILURES = 2
_Topic = tuple[str, str]  # an experiment and a scenario, whose samples make rounds together


def _topic(series: Series) -> _Topic:
    return series.case.experiment, series.case.scenario


def _wanted(
    results: Results, targets: Sequence[Target], most_repeats: int
) -> dict[_Topic, list[Series]]:
    """What the undecided targets rest on, in their order."""
    failures = Counter((s.case, s.contender) for s in results.samples if s.error)
    wanted: dict[_Topic, list[Series]] = {}
    for verdict, rests_on in (found for target in targets for found in judge(results, target)):
        hopeful = all(
            results.rounds(*_topic(series)) < most_repeats
            and failures[series.case, series.contender] < _MOST_FAILURES
            for series in rests_on
        )
        if verdict.outcome == "undecided" and hopeful:
            for series in rests_on:
                wanted.setdefault(_topic(series), []).append(series)
    return wanted


def _round(wanted: Sequence[Series], repeat: int) -> list[Job]:
    """A restore is watched beyond its first reply only if its work is in question."""
    whole = {s[:2] for s in wanted if s.metric == "lost_s" or s.case.experiment != "restore"}
    turns = sorted(dict.fromkeys(series[:2] for series in wanted), key=lambda turn: turn[0])
    return with_yardstick([Job(*turn[0], turn[1], repeat, turn not in whole) for turn in turns])


def further_jobs(results: Results, plan: Plan) -> Iterator[Job]:
    """The caller adds each job's sample to `results` before it asks for the next.

    The main targets come first. Topics get the pairs that a verdict needs in order of importance,
    and from then on equal time, so that one which cannot be decided does not starve the rest.
    """
    spent_s: dict[_Topic, float] = {}

    def urgency(topic: _Topic) -> tuple[int, float]:
        return min(results.rounds(*topic), LEAST_PAIRS), spent_s.get(topic, 0)

    for targets in plan.targets:
        while wanted := _wanted(results, targets, plan.most_repeats):
            topic = min(wanted, key=urgency)
            began, repeat = time.monotonic(), results.rounds(*topic) + 1
            yield from _round(wanted[topic], repeat)
            if repeat > LEAST_PAIRS:
                spent_s[topic] = spent_s.get(topic, 0) + time.monotonic() - began
