# SPDX-License-Identifier: LGPL-2.1-or-later
"""Which samples a run takes, and in what order."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from workloads.bench import restores, saves
from workloads.bench.contenders import CODECS, CONTENDERS, EAGER_PEERS, LAYOUTS, MMAP_PEERS, Halite
from workloads.bench.results import Sample
from workloads.bench.rig import Settings, Trial
from workloads.bench.scenarios import SCENARIOS
from workloads.disks import PROFILES


@dataclass(frozen=True)
class Experiment:
    measure: Callable[[Trial, Sample], None]
    contenders: Sequence[str]  # that it makes sense for
    ranked_by: Sequence[str] = ()  # metrics by which a peer can be out of the running


_HALITES = [name for name, contender in CONTENDERS.items() if isinstance(contender, Halite)]
_ORDERS = [f"order-{order}" for order in LAYOUTS]
_CODECS = [f"codec-{codec}" for codec in CODECS]
_RESTORERS = [*_HALITES, *EAGER_PEERS, *MMAP_PEERS]
_SAVERS = ["halite", *EAGER_PEERS]
EXPERIMENTS = {
    "restore": Experiment(restores.restore, [*_RESTORERS, "boot"], ["reply_overhead_s", "lost_s"]),
    "start": Experiment(restores.start, _RESTORERS, ["running_s"]),
    "fill": Experiment(restores.fill, ["halite", "no-daemon", *_CODECS, *EAGER_PEERS]),
    "herd": Experiment(restores.herd, _RESTORERS, ["slowest_reply_s"]),
    "blocks": Experiment(restores.blocks, ["halite", *_ORDERS, *_CODECS]),
    "save": Experiment(saves.save, _SAVERS, ["save_s"]),
    "lazy-save": Experiment(saves.lazy_save, ["halite", "background-snapshot"]),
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


@dataclass(frozen=True)
class Job:
    experiment: str
    scenario: str
    profile: str
    contender: str
    repeat: int


@dataclass(frozen=True)
class Plan:
    settings: Settings
    groups: Sequence[Group]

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

    def jobs(self) -> Iterator[Job]:
        """Groups of one experiment and scenario are interleaved, as their contenders are."""
        for key in dict.fromkeys((group.experiment, group.scenario) for group in self.groups):
            groups = [g for g in self.groups if (g.experiment, g.scenario) == key]
            for repeat in range(1, max(group.repeats for group in groups) + 1):
                if key[0] == "restore":
                    yield Job(*key, "native", "resident", repeat)
                for group in groups:
                    if repeat <= group.repeats:
                        for pair in itertools.product(group.profiles, group.contenders):
                            yield Job(*key, *pair, repeat)


_NATIVE, _CLOUD, _SLOW, _ALL = ["native"], ["cloud"], ["cloud", "hdd"], list(PROFILES)
_EAGER = ["halite", "zstd", "lzop", "raw", "mapped-ram"]
_EVERY = [*_EAGER, "mmap"]
# On a limited disk, the uncompressed eager peers take the image's size over the rate.
_COMPRESSED = ["halite", "zstd", "lzop"]
_RIVALS = [*_COMPRESSED, "mmap"]
_LAZY_SAVERS = ["halite", "background-snapshot"]

FULL = Plan(
    Settings(),
    [
        Group("restore", "apache", _ALL, _EVERY, 3),
        Group("restore", "apache", _SLOW, ["mmap-128k", "4k-on-demand"]),
        Group("restore", "apache", _NATIVE, ["boot"]),
        Group("restore", "pgbench", _NATIVE, _EVERY, 3),
        Group("restore", "pgbench", _SLOW, _RIVALS, 3),
        Group("restore", "pgbench", _SLOW, ["4k-on-demand"]),
        Group("restore", "mixed", _CLOUD, [*_RIVALS, "4k-on-demand"], 2),
        Group("start", "apache", _NATIVE, _EVERY, 3),
        Group("fill", "apache", _ALL, ["halite", "zstd"], 3),
        Group("save", "apache", ["native", "cloud"], _SAVERS, 3),
        Group("lazy-save", "pgbench", _NATIVE, _LAZY_SAVERS, 3),
        Group("memory", "pgbench", _NATIVE, ["halite"]),
        Group("herd", "apache", _CLOUD, _RIVALS),
        Group("restore", "synthetic", _NATIVE, _EVERY, 2),
        Group("restore", "synthetic", _SLOW, _RIVALS, 2),
        Group("restore", "synthetic", _SLOW, ["4k-on-demand"]),
        Group("restore", "synthetic", _CLOUD, [*_ORDERS, *_CODECS, "no-throttle"], 2),
        Group("restore", "synthetic-shifted", _CLOUD, _COMPRESSED, 2),
        Group("blocks", "synthetic", _NATIVE, [*_ORDERS, "halite"]),
        Group("lazy-save", "synthetic", _NATIVE, _LAZY_SAVERS, 2),
        Group("afterwards", "synthetic", _NATIVE, ["halite"]),
        Group("restore", "synthetic-10", _CLOUD, ["halite", "zstd"]),
        Group("restore", "synthetic-90", _CLOUD, ["halite", "zstd"]),
        Group("start", "small", _NATIVE, ["halite"], 5),
        Group("start", "small-x10", _NATIVE, ["halite"], 5),
    ],
)

QUICK = Plan(
    Settings(window_s=15),
    [
        Group("restore", "apache", _NATIVE, _EVERY),
        Group("restore", "apache", _SLOW, [*_RIVALS, "4k-on-demand"]),
        Group("fill", "apache", _ALL, ["halite", "zstd"]),
        Group("save", "apache", _NATIVE, _SAVERS),
        Group("lazy-save", "pgbench", _NATIVE, _LAZY_SAVERS),
        Group("memory", "pgbench", _NATIVE, ["halite"]),
        Group("herd", "apache", _CLOUD, _RIVALS),
        Group("restore", "synthetic", _CLOUD, [*_RIVALS, "4k-on-demand"]),
        Group("restore", "synthetic-shifted", _CLOUD, _COMPRESSED),
        Group("blocks", "synthetic", _NATIVE, ["order-physical", "order-access"]),
        Group("afterwards", "synthetic", _NATIVE, ["halite"]),
        Group("start", "small", _NATIVE, ["halite"], 3),
        Group("start", "small-x10", _NATIVE, ["halite"], 3),
    ],
)

# Runs every experiment in seconds. Its figures mean nothing.
SMOKE = Plan(
    Settings(shortest_s=0.15, rate_s=0.1, guests=2, trace_ms=100),
    [
        Group("restore", "tiny", _NATIVE, _EVERY),
        Group("restore", "tiny", _CLOUD, ["halite", "zstd"]),
        Group("fill", "tiny", _NATIVE, ["halite", "zstd"]),
        Group("save", "tiny", _NATIVE, ["halite", "zstd"]),
        Group("herd", "tiny", _NATIVE, ["halite", "zstd"]),
        Group("blocks", "tiny", _NATIVE, ["order-physical", "order-access"]),
        Group("lazy-save", "tiny", _NATIVE, ["halite"]),
        Group("start", "tiny", _NATIVE, ["halite"]),
        Group("start", "tiny-x10", _NATIVE, ["halite"]),
    ],
)

EVERYTHING = Plan(
    Settings(),
    [
        Group(name, scenario, _ALL, experiment.contenders)
        for scenario in SCENARIOS
        for name, experiment in EXPERIMENTS.items()
    ],
)
