# SPDX-License-Identifier: LGPL-2.1-or-later
"""Which samples a run takes whatever their figures, and in what order."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from workloads.bench import lost_time, restores, saves, targets
from workloads.bench.contenders import CONTENDERS, EAGER_PEERS, MMAP_PEERS, STOCK_PEERS, Halite
from workloads.bench.pairs import LEAST_PAIRS, in_turn
from workloads.bench.results import WITH_RESIDENT, Sample
from workloads.bench.rig import Settings, Trial
from workloads.bench.scenarios import SCENARIOS
from workloads.bench.verdicts import Target
from workloads.disks import PROFILES

MOST_REPEATS = 30


@dataclass(frozen=True)
class Experiment:
    measure: Callable[[Trial, Sample], None]
    contenders: Sequence[str]  # that it makes sense for


_HALITES = [name for name, contender in CONTENDERS.items() if isinstance(contender, Halite)]
_ORDERS = [name for name in CONTENDERS if name.startswith("order-")]
_CODECS = [name for name in CONTENDERS if name.startswith("codec-")]
_BOTH = ["halite", "halite-plain"]
_RESTORERS = [*_HALITES, *EAGER_PEERS, *MMAP_PEERS]
_SAVERS = ["halite", *EAGER_PEERS]
EXPERIMENTS = {
    "restore": Experiment(restores.restore, [*_RESTORERS, "boot"]),
    "lost-time": Experiment(lost_time.lost_time, [*_HALITES, *EAGER_PEERS]),
    "footprint": Experiment(lost_time.footprint, [*_HALITES, *EAGER_PEERS]),
    "wake": Experiment(lost_time.wake, [*_BOTH, *EAGER_PEERS]),
    "speed": Experiment(saves.speed, _BOTH),
    "start": Experiment(restores.start, _RESTORERS),
    "fill": Experiment(restores.fill, [*_BOTH, "no-daemon", *_CODECS, *EAGER_PEERS]),
    "image": Experiment(restores.image_size, [*_BOTH, *_CODECS, *EAGER_PEERS]),
    "herd": Experiment(restores.herd, _RESTORERS),
    "blocks": Experiment(restores.blocks, ["halite", *_ORDERS, *_CODECS]),
    "save": Experiment(saves.save, _SAVERS),
    "lazy-save": Experiment(saves.lazy_save, ["halite", "background-snapshot", "halite-stopped"]),
    "pause": Experiment(saves.first_pause, ["halite", "no-mem-merge"]),
    "afterwards": Experiment(saves.afterwards, ["halite"]),
    "memory": Experiment(saves.extra_memory, ["halite"]),
}


@dataclass(frozen=True)
class Group:
    """Every combination of these, taken in turn and then all over again."""

    experiment: str
    scenario: str
    profiles: Sequence[str]
    contenders: Sequence[str]
    repeats: int = 1
    brief: bool = False  # restores end at their first reply


class Job(NamedTuple):
    experiment: str
    scenario: str
    profile: str
    contender: str
    repeat: int
    brief: bool = False


def with_yardstick(jobs: Sequence[Job]) -> list[Job]:
    """A round of these, which the resident guest opens if they are held against it."""
    first, turns = jobs[0], in_turn(jobs, jobs[0].repeat)
    if first.experiment in WITH_RESIDENT:
        brief = all(job.brief for job in jobs)
        turns.insert(0, first._replace(profile="native", contender="resident", brief=brief))
    return turns


@dataclass(frozen=True)
class Plan:
    groups: Sequence[Group]
    suite: str = "paper"
    settings: Settings = field(default_factory=Settings)
    # What is undecided of these is repeated, one list after the other, within the two limits.
    targets: Sequence[Sequence[Target]] = (targets.PAPER_TARGETS, targets.FURTHER_TARGETS)
    most_repeats: int = MOST_REPEATS
    repeat_until_s: float = math.inf

    def narrowed(
        self,
        experiments: Collection[str],
        scenarios: Collection[str],
        profiles: Collection[str],
        contenders: Collection[str],
        repeats: int | None,
    ) -> "Plan":
        groups = (
            replace(
                group,
                profiles=[name for name in group.profiles if name in profiles],
                contenders=[name for name in group.contenders if name in contenders],
                repeats=repeats or group.repeats,
            )
            for group in self.groups
            if group.experiment in experiments and group.scenario in scenarios
        )
        return replace(self, groups=[g for g in groups if g.profiles and g.contenders])

    def smoke(self) -> "Plan":
        """The same experiments, once and briefly, on a tiny guest. Its figures mean nothing."""

        def tiny(scenario: str) -> str:
            name = f"tiny-{scenario.partition('-')[2]}"
            return name if name in SCENARIOS else "tiny"

        groups = [replace(group, scenario=tiny(group.scenario), repeats=1) for group in self.groups]
        settings = replace(self.settings, mmap_window_s=20, guests=2, reserve_mib=128, trace_ms=100)
        settings = replace(settings, shortest_s=0.05, rate_s=0.1, lost_time_s=0.5, footprint_s=0.5)
        return replace(self, groups=groups, settings=settings, most_repeats=0)

    def hugetlb_mib(self) -> int:
        """For one guest at a time."""
        guests = [SCENARIOS[group.scenario].guest for group in self.groups]
        return max(guest.memory_mib * ("hugetlb" in guest.backing) for guest in guests)

    def jobs(self) -> Iterator[Job]:
        """Groups of one experiment and scenario are interleaved, as their contenders are."""
        for key in dict.fromkeys((group.experiment, group.scenario) for group in self.groups):
            groups = [g for g in self.groups if (g.experiment, g.scenario) == key]
            for repeat in range(1, max(group.repeats for group in groups) + 1):
                turns = {
                    pair: Job(*key, *pair, repeat, group.brief)
                    for group in groups
                    if repeat <= group.repeats
                    for pair in itertools.product(group.profiles, group.contenders)
                }
                yield from with_yardstick(sorted(turns.values(), key=lambda job: job.profile))

    def batches(self) -> Iterator[list[Job]]:
        """Jobs that run at once. Only the bare-metal guest's footprints do: it goes through all of
        its working set many times in the minute, however small its share of the processors."""
        for (experiment, name), jobs in itertools.groupby(self.jobs(), lambda job: job[:2]):
            if experiment == "footprint" and SCENARIOS[name].guest.workload:
                while batch := list(itertools.islice(jobs, 2 * LEAST_PAIRS)):
                    yield batch
            else:
                yield from ([job] for job in jobs)


_NATIVE, _CLOUD, _SLOW, _ALL = ["native"], ["cloud"], ["cloud", "hdd"], list(PROFILES)
_MMAPS = ["mmap", "mmap-512k"]
_LAZY_SAVERS = ["halite", "background-snapshot"]


def _on_both_guests(experiment: str, debian: str, disks: Sequence[str], *names: str) -> list[Group]:
    return [Group(experiment, guest, disks, names, LEAST_PAIRS) for guest in (debian, "synthetic")]


TARGETS = Plan(
    [
        *(Group("image", name, _NATIVE, [*_BOTH, "zstd"]) for name in ("apache", "synthetic")),
        # These also give the bare-metal guest's first replies.
        *_on_both_guests("lost-time", "busy", _SLOW, *_BOTH, "zstd"),
        *_on_both_guests("lost-time", "busy", _NATIVE, "halite", "mapped-ram"),
        Group("lost-time", "small", _CLOUD, ["halite"], LEAST_PAIRS),
        Group("lost-time", "small-cold", _CLOUD, ["halite"], LEAST_PAIRS),
        Group("restore", "apache", _SLOW, [*_BOTH, "zstd"], LEAST_PAIRS, brief=True),
        *_on_both_guests("wake", "apache", _NATIVE, "halite", "zstd"),
        *_on_both_guests("fill", "apache", _NATIVE, "halite", "zstd"),
        *_on_both_guests("speed", "apache", _NATIVE, "halite"),
        *_on_both_guests("footprint", "busy", _NATIVE, "halite-on-demand", "zstd"),
    ],
    "targets",
    Settings(libvirt=True),
    [targets.TARGETS],
    repeat_until_s=20 * 60,
)
QUICK = replace(TARGETS, groups=[replace(g, repeats=1) for g in TARGETS.groups], most_repeats=0)


def _restores(scenario: str) -> list[Group]:
    """Each guest meets these peers once. Only those that come near the best are repeated."""
    return [
        Group("restore", scenario, _NATIVE, ["halite", "raw", "mapped-ram", *_MMAPS]),
        Group("restore", scenario, _SLOW, [*_BOTH, "zstd", "lzop", "mmap-64k", *_MMAPS]),
    ]


_FILLED = ("apache", "apache-dense", "synthetic")
_MAIN = [
    *(Group("fill", name, _NATIVE, [*_BOTH, "zstd", "mapped-ram"]) for name in _FILLED),
    *(Group("image", name, _NATIVE, [*_BOTH, "zstd"]) for name in _FILLED),
    *(g for name in (*_FILLED, "pgbench", "apache-shifted", "mixed") for g in _restores(name)),
    Group("restore", "pgbench-cycled", _SLOW, _BOTH, brief=True),
    *(Group("save", name, _NATIVE, _SAVERS) for name in ("apache", "apache-dense")),
    Group("save", "apache", _CLOUD, ["halite", "zstd", "zstd-1"]),
    *(Group("pause", f"touched-{gib}g", _NATIVE, ["halite", "no-mem-merge"]) for gib in (2, 16)),
    Group("lazy-save", "pgbench", _NATIVE, _LAZY_SAVERS),
    Group("memory", "pgbench", _NATIVE, ["halite"]),
    Group("afterwards", "synthetic", _NATIVE, ["halite"]),
]
_LAYOUTS = [
    *(Group("restore", name, _SLOW, ["4k-on-demand"]) for name in ("apache", "pgbench", "mixed")),
    Group("restore", "apache", _ALL, STOCK_PEERS),
    Group("fill", "apache", _SLOW, ["halite", "zstd"]),
    Group("herd", "apache", _CLOUD, ["halite", "zstd", "lzop", "mmap-64k", *_MMAPS]),
    Group("restore", "synthetic", _CLOUD, ["4k-on-demand", *_ORDERS, *_CODECS, "no-throttle"], 2),
    *(Group("restore", f"synthetic-{v}", _CLOUD, ["halite", "zstd"]) for v in ("shifted", 10, 90)),
    Group("blocks", "synthetic", _NATIVE, [*_ORDERS, "halite"]),
    Group("lazy-save", "synthetic", _NATIVE, _LAZY_SAVERS),
    *(Group("start", name, _NATIVE, ["halite"], 5) for name in ("small", "small-x10")),
]
MAIN, PAPER = Plan(_MAIN), Plan(_MAIN + _LAYOUTS)

_BACKED = ("apache-memfd", "apache-hugetlb")
SHARED = Plan(
    [Group("restore", name, _CLOUD, [*_BOTH, "zstd"], brief=True) for name in _BACKED]
    + [Group("lazy-save", name, _NATIVE, ["halite", "halite-stopped"]) for name in _BACKED]
)


def _contenders_for(scenario: str, experiment: Experiment) -> list[str]:
    """mmap brings RAM of its own."""
    anonymous = SCENARIOS[scenario].guest.backing == "anonymous"
    return [name for name in experiment.contenders if anonymous or name not in MMAP_PEERS]


EVERYTHING = Plan(
    [
        Group(name, scenario, _ALL, _contenders_for(scenario, experiment))
        for scenario in SCENARIOS
        for name, experiment in EXPERIMENTS.items()
        if (name == "pause") == scenario.startswith("touched-")
    ],
    most_repeats=0,
)
