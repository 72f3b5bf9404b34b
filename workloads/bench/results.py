# SPDX-License-Identifier: LGPL-2.1-or-later
"""Samples, the JSON file that holds them, and the figures that they give."""

import bisect
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
WITH_RESIDENT = ("restore", "lost-time")  # the experiments whose rounds have that yardstick
DERIVED = ("reply_overhead_s", "lost_s", "lost_time_s")  # the metrics that are relative to it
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
    repeat: int  # samples of one experiment and scenario that share this are a round
    brief: bool = field(default=False, kw_only=True)  # a restore that ended at its first reply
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


class Reading(NamedTuple):
    value: float
    capped: bool  # it is only a lower bound


@dataclass(frozen=True)
class Figure:
    contender: str
    median: float
    low: float
    high: float
    capped: bool  # the median is only a lower bound


def write_whole(path: Path, text: str) -> None:
    partial = path.with_suffix(".part")
    partial.write_text(text)
    partial.replace(path)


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
        write_whole(path, json.dumps({"format": FORMAT, **vars(self)}, default=vars) + "\n")

    def label(self, case: Case) -> str:
        return f"{case.scenario} ({self.run['accelerators'][case.scenario]}), {case.profile}"

    def cases(self, experiment: str) -> list[Case]:
        """Those in which something other than the yardstick was measured."""
        found = (s.case for s in self.samples if s.contender != "resident")
        return [case for case in dict.fromkeys(found) if case.experiment == experiment]

    def contenders(self, case: Case) -> list[str]:
        return list(dict.fromkeys(s.contender for s in self.samples if s.case == case))

    def rounds(self, experiment: str, scenario: str) -> int:
        mine = (s for s in self.samples if s.experiment == experiment and s.scenario == scenario)
        return max((sample.repeat for sample in mine), default=0)

    def select(self, case: Case, contender: str) -> list[Sample]:
        mine = (s for s in self.samples if s.contender == contender and s.scenario == case.scenario)
        return [sample for sample in mine if sample.case == case and not sample.error]

    def residents(self, scenario: str, experiment: str = "restore") -> list[Sample]:
        return self.select(Case(experiment, scenario, "native"), "resident")

    def value(self, sample: Sample, metric: str) -> float | None:
        """A metric as measured, or one of those that are relative to its round's resident."""
        if metric in sample.metrics or sample.experiment not in WITH_RESIDENT:
            return sample.metrics.get(metric)
        for resident in self.residents(sample.scenario, sample.experiment):
            if resident.repeat != sample.repeat:
                continue
            if metric == "lost_time_s" and "user_s" in sample.metrics:
                return resident.metrics["user_s"] - sample.metrics["user_s"]
            if metric == "reply_overhead_s" and "first_reply_s" in sample.metrics:
                return sample.metrics["first_reply_s"] - resident.metrics["first_reply_s"]
            if metric == "lost_s" and sample.curve and resident.curve:
                seconds, work = sample.curve[-1]
                return seconds - time_to_do(resident.curve, work)
        return None

    def readings(self, case: Case, contender: str, metric: str) -> dict[int, Reading]:
        """By round."""
        cause = "first_reply_s" if metric == "reply_overhead_s" else metric
        return {
            sample.repeat: Reading(value, cause in sample.capped)
            for sample in self.select(case, contender)
            if (value := self.value(sample, metric)) is not None
        }

    def figure(self, case: Case, contender: str, metric: str) -> Figure | None:
        if not (readings := self.readings(case, contender, metric).values()):
            return None
        values = [reading.value for reading in readings]
        capped = 2 * sum(reading.capped for reading in readings) >= len(readings)
        median = statistics.median(values)
        return Figure(contender, median, min(values), max(values), capped)
