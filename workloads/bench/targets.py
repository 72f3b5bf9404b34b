# SPDX-License-Identifier: LGPL-2.1-or-later
"""The project's speed targets, each judged from the medians of one run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from workloads.bench.contenders import EAGER_PEERS, MMAP_PEERS, STOCK_PEERS
from workloads.bench.results import Case, Figure, Results

_ZSTD = ("zstd", "zstd-1")


@dataclass(frozen=True)
class Verdict:
    case: Case
    measured: str  # the figures behind the value
    value: float | None  # None if there is no ratio, because the divisor is not above zero
    met: bool


@dataclass(frozen=True)
class Target:
    measure: str
    goal: str
    judge: Callable[[Results], Iterator[Verdict]]


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _quote(figure: Figure) -> str:
    return f"{figure.contender} {'>' * figure.capped}{number(figure.median)}"


def _ratio(case: Case, ours: Figure, theirs: Figure, most: float) -> Verdict:
    """A timeout of the peer's only makes the true ratio smaller; one of ours is a miss."""
    ratio = ours.median / theirs.median if theirs.median > 0 else None
    met = not ours.capped and ours.median <= most * theirs.median
    return Verdict(case, f"{_quote(ours)} / {_quote(theirs)}", ratio, met)


def _cases(
    results: Results, experiments: str, where: Callable[[Case], bool] = lambda case: True
) -> list[Case]:
    return [case for name in experiments.split() for case in results.cases(name) if where(case)]


def _versus(
    measure: str,
    experiments: str,
    metric: str,
    peers: Sequence[str],
    most: float,
    where: Callable[[Case], bool] = lambda case: True,
    ours: str = "halite",
) -> Target:
    def judge(results: Results) -> Iterator[Verdict]:
        for case in _cases(results, experiments, where):
            figure, best = results.figure(case, ours, metric), results.best(case, peers, metric)
            if figure and best:
                yield _ratio(case, figure, best, most)

    return Target(measure, f"≤ {most:.3g}", judge)


def _bound(
    measure: str,
    goal: str,
    experiment: str,
    metric: str,
    holds: Callable[[float], bool],
    ours: str = "halite",
) -> Target:
    def judge(results: Results) -> Iterator[Verdict]:
        for case in results.cases(experiment):
            if figure := results.figure(case, ours, metric):
                yield Verdict(case, _quote(figure), figure.median, holds(figure.median))

    return Target(measure, goal, judge)


def _scaling(measure: str, metric: str) -> Target:
    def judge(results: Results) -> Iterator[Verdict]:
        for case in _cases(results, "start", lambda case: case.scenario.endswith("-x10")):
            base = case._replace(scenario=case.scenario.removesuffix("-x10"))
            large, small = (results.figure(c, "halite", metric) for c in (case, base))
            if large and small:
                large, small = replace(large, contender="10x"), replace(small, contender="1x")
                yield _ratio(case, large, small, 2)

    return Target(measure, "≤ 2", judge)


def _afterwards(measure: str, guest: str, metric: str, least: float) -> Target:
    def judge(results: Results) -> Iterator[Verdict]:
        for case in results.cases("afterwards"):
            ours = results.figure(case, "halite", f"{guest}_{metric}")
            never = results.figure(case, "halite", f"never_saved_{metric}")
            if ours and never:
                ours, never = (
                    replace(ours, contender=guest),
                    replace(never, contender="never saved"),
                )
                met = ours.median >= least * never.median
                yield replace(_ratio(case, ours, never, 1), met=met)

    return Target(measure, f"≥ {least:g}", judge)


def _extra_memory(job: str) -> Target:
    def judge(results: Results) -> Iterator[Verdict]:
        for case in results.cases("memory"):
            extra = results.figure(case, "halite", f"{job}_extra_mib")
            guest = results.figure(case, "halite", "guest_mib")
            if extra and guest:
                allowed = replace(guest, contender="allowed", median=128 + guest.median / 200)
                yield _ratio(case, extra, allowed, 1)

    return Target(f"Extra memory for a {job} (MiB), to 128 MiB + 0.5% of RAM", "≤ 1", judge)


def _shifted(case: Case) -> bool:
    return case.scenario.endswith("-shifted")


def _slow(case: Case) -> bool:
    return case.profile != "native" and not _shifted(case)


def _native(case: Case) -> bool:
    return case.profile == "native" and not _shifted(case)


def _first_reply(
    to: str, peers: Sequence[str], most: float, where: Callable[[Case], bool]
) -> Target:
    measure = f"Overhead to first reply (s), {to}"
    return _versus(measure, "restore", "reply_overhead_s", peers, most, where)


def _work_lost(to: str, peers: Sequence[str], most: float, where: Callable[[Case], bool]) -> Target:
    return _versus(f"Work lost (s), {to}", "restore", "lost_s", peers, most, where)


def _until_running(clock: str, metric: str) -> list[Target]:
    measure = f"Time from {clock} until the guest runs (s)"
    return [
        _versus(f"{measure}, to the best eager peer", "restore start", metric, EAGER_PEERS, 0.1),
        _scaling(f"{measure}, with 10 times the RAM", metric),
    ]


TARGETS = [
    _first_reply("slow disks, to the best stock peer", STOCK_PEERS, 0.15, _slow),
    _first_reply("native, to the best eager peer", EAGER_PEERS, 0.15, _native),
    _first_reply("native, to mmap", MMAP_PEERS, 1, _native),
    _work_lost("slow disks, to the best stock peer", STOCK_PEERS, 0.5, _slow),
    _work_lost("slow disks, to 4 KiB on demand", ["4k-on-demand"], 0.06, _slow),
    _work_lost("native, to the best eager peer", EAGER_PEERS, 1, _native),
    _work_lost("working set shifted, to the best eager peer", EAGER_PEERS, 1, _shifted),
    *_until_running("exec", "running_s"),
    *_until_running("migrate-incoming", "running_from_incoming_s"),
    _versus("Time until all memory is in (s), to zstd", "fill", "all_in_s", _ZSTD, 1),
    _versus(
        "Blocks read, access order to physical",
        *("blocks", "blocks_read", ["order-physical"], 1 / 2.1),
        ours="order-access",
    ),
    _bound(
        "Prefetched pages used (%), access order",
        *("≥ 83", "blocks", "prefetched_used_percent", lambda percent: percent >= 83),
        ours="order-access",
    ),
    _versus("Saving a stopped guest (s), to zstd", "save", "save_s", _ZSTD, 0.5),
    _versus("Saving a stopped guest (s), to the best peer", "save", "save_s", EAGER_PEERS, 1),
    _bound("Pause of a lazy save (ms)", "≤ 20", "lazy-save", "pause_ms", lambda ms: ms <= 20),
    _versus(
        "Work lost in a lazy save (s), to background-snapshot",
        *("lazy-save", "lost_s", ["background-snapshot"], 1),
    ),
    _versus(
        "Slowest first reply of restores at once (s), to the best stock peer",
        *("herd", "slowest_reply_s", STOCK_PEERS, 0.25),
    ),
    _afterwards("Speed after a restore (work/s)", "restored", "rate", 0.97),
    _afterwards("Speed after a save (work/s)", "saved", "rate", 0.97),
    _afterwards("Huge pages after a restore (MiB)", "restored", "huge_mib", 0.97),
    _afterwards("Huge pages after a save (MiB)", "saved", "huge_mib", 0.97),
    _extra_memory("restore"),
    _extra_memory("save"),
]
