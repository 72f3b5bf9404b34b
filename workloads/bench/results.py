# SPDX-License-Identifier: LGPL-2.1-or-later
"""Samples, the JSON file that holds them, and their medians."""

import bisect
import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
Curve = list[tuple[float, float]]  # seconds, and all the work done by then


class Case(NamedTuple):
    experiment: str
    scenario: str
    profile: str


@dataclass
class Sample:
    experiment: str
    scenario: str
    profile: str
    contender: str
    repeat: int
    metrics: dict[str, float] = field(default_factory=dict)
    capped: list[str] = field(default_factory=list)  # metrics that a timeout made lower bounds
    curve: Curve = field(default_factory=list)
    halite: list[dict[str, Any]] = field(default_factory=list)  # query-halite, for each guest
    error: str | None = None

    @property
    def case(self) -> Case:
        return Case(self.experiment, self.scenario, self.profile)

    def cap(self, seconds: float, *names: str) -> None:
        """Those of these times that were not reached took more than `seconds`."""
        for name in names:
            if name not in self.metrics:
                self.metrics[name] = seconds
                self.capped.append(name)


@dataclass(frozen=True)
class Figure:
    contender: str
    median: float
    low: float
    high: float
    count: int
    capped: bool  # the median is only a lower bound


def final_rate(curve: Curve) -> float:
    (then, before), (now, after) = curve[len(curve) // 2 - 1], curve[-1]
    return (after - before) / (now - then)


def time_to_do(curve: Curve, work: float) -> float:
    """When a curve reaches `work`, going on at its final rate if it ends before that."""
    at = bisect.bisect_left(curve, work, key=lambda point: point[1])
    if at == len(curve):
        return curve[-1][0] + (work - curve[-1][1]) / final_rate(curve)
    if at == 0:
        return curve[0][0]
    (then, before), (now, after) = curve[at - 1], curve[at]
    return then + (now - then) * (work - before) / (after - before)


@dataclass
class Results:
    run: dict[str, Any]  # the command, the host and the settings
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        data = json.loads(path.read_text())
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError("it is not a results.json of this version of scripts/bench")
        return cls(data["run"], [Sample(**sample) for sample in data["samples"]])

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".part")
        partial.write_text(json.dumps({"format": FORMAT, **asdict(self)}) + "\n")
        partial.replace(path)

    def cases(self, experiment: str) -> list[Case]:
        """Those in which something other than the yardstick was measured."""
        found = (s.case for s in self.samples if s.contender != "resident")
        return [case for case in dict.fromkeys(found) if case.experiment == experiment]

    def contenders(self, case: Case) -> list[str]:
        return list(dict.fromkeys(s.contender for s in self.samples if s.case == case))

    def select(self, case: Case, contender: str) -> list[Sample]:
        return [
            s for s in self.samples if (s.case, s.contender, s.error) == (case, contender, None)
        ]

    def residents(self, scenario: str) -> list[Sample]:
        return self.select(Case("restore", scenario, "native"), "resident")

    def value(self, sample: Sample, metric: str) -> float | None:
        """A metric as measured, or one of the two that are relative to the resident guest."""
        residents = self.residents(sample.scenario)
        if metric in sample.metrics or sample.experiment != "restore" or not residents:
            return sample.metrics.get(metric)
        if metric == "reply_overhead_s":
            own = statistics.median(s.metrics["first_reply_s"] for s in residents)
            return sample.metrics["first_reply_s"] - own
        if metric == "lost_s":
            seconds, work = sample.curve[-1]
            return seconds - statistics.median(time_to_do(s.curve, work) for s in residents)
        return None

    def figure(self, case: Case, contender: str, metric: str) -> Figure | None:
        cause = "first_reply_s" if metric == "reply_overhead_s" else metric
        samples = self.select(case, contender)
        values = [v for s in samples if (v := self.value(s, metric)) is not None]
        if not values:
            return None
        capped = 2 * sum(cause in sample.capped for sample in samples) >= len(samples)
        median = statistics.median(values)
        return Figure(contender, median, min(values), max(values), len(values), capped)

    def best(self, case: Case, contenders: Iterable[str], metric: str) -> Figure | None:
        figures = [f for name in contenders if (f := self.figure(case, name, metric))]
        return min(figures, key=lambda figure: figure.median) if figures else None
