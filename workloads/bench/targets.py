# SPDX-License-Identifier: LGPL-2.1-or-later
"""The project's speed targets, by suite, most important first."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workloads.bench.contenders import EAGER_PEERS, MMAP_PEERS, PLAIN, STOCK_PEERS
from workloads.bench.results import Case
from workloads.bench.scenarios import SCENARIOS
from workloads.bench.verdicts import Target

_ZSTD = ("zstd", "zstd-1")
_Where = Callable[[Case], bool]


def _named(*suffixes: str) -> _Where:
    return lambda case: case.scenario.endswith(suffixes)


_cycled, _shared = _named("-cycled"), _named("-memfd", "-hugetlb")


def _slow(case: Case) -> bool:
    return case.profile != "native" and not _cycled(case) and not _shared(case)


def _native(case: Case) -> bool:
    return case.profile == "native" and not _cycled(case)


def _debian(case: Case) -> bool:
    return case.scenario in SCENARIOS and not SCENARIOS[case.scenario].guest.workload


def _slow_debian(case: Case) -> bool:
    return _slow(case) and _debian(case)


def _first_reply(
    to: str, most: float, peers: Sequence[str], where: _Where, ours: str = "halite"
) -> Target:
    measure = f"Overhead to first reply (s), {to}"
    return Target(measure, "restore lost-time", "reply_overhead_s", most, peers, where, ours)


def _work_lost(to: str, most: float, peers: Sequence[str], where: _Where) -> Target:
    return Target(f"Work lost (s), {to}", "restore", "lost_s", most, peers, where)


def _lost(what: str, metric: str) -> list[Target]:
    def target(to: str, most: float, peer: str, where: _Where, ours: str = "halite") -> Target:
        return Target(f"{what} (s), {to}", "lost-time", metric, most, [peer], where, ours)

    return [
        target("traced, to zstd", 0.4, "zstd", _slow),
        target("first plain save, to zstd", 0.6, "zstd", _slow, PLAIN.name),
        target("to mapped-ram", 1, "mapped-ram", _native),
        replace(target("with four times the cold memory", 1.25, "halite", _slow), suffix="-cold"),
    ]


def _image(kind: str, ours: str) -> Target:
    measure = f"Image (MiB), {kind}, to zstd -3"
    return Target(measure, "image", "image_mib", 1, ["zstd"], ours=ours, exact=True)


def _pause(to: str, most: float, experiment: str, where: _Where, *peers: str) -> Target:
    return Target(f"Pause of a lazy save (ms), {to}", experiment, "pause_ms", most, peers, where)


def _kept(measure: str, experiment: str, metric: str, yardstick: str) -> Target:
    """A ratio of two guests of one sample."""
    target = Target(measure, experiment, metric, 0.97, ["halite"], at_least=True)
    return replace(target, peer_metric=yardstick)


def _speed(to: str, yardstick: str) -> Target:
    measure = f"Speed once collapsing is false (work/s), to {to}"
    return _kept(measure, "speed", "restored_rate", f"{yardstick}_rate")


def _settled(guest: str, most: float, where: _Where) -> Target:
    measure = f"Time until collapsing is false (s), {guest}, to zstd"
    return Target(measure, "fill", "settled_s", most, ["zstd"], where)


def _extra_memory(job: str) -> Target:
    measure = f"Extra memory for a {job} (MiB), to 128 MiB + 0.5% of RAM"
    return Target(measure, "memory", f"{job}_extra_mib", 1, ["halite"], peer_metric="allowed_mib")


def _until_running(clock: str, metric: str) -> list[Target]:
    measure = f"Time from {clock} until the guest runs (s)"
    return [
        Target(f"{measure}, to the best eager peer", "restore start", metric, 0.1, EAGER_PEERS),
        Target(f"{measure}, with 10 times the RAM", "start", metric, 2, ["halite"], suffix="-x10"),
    ]


_FIRST_REPLIES = [
    _first_reply("traced, slow disks, to zstd", 0.1, _ZSTD, _slow),
    _first_reply("first plain save, slow disks, to zstd", 0.2, _ZSTD, _slow, PLAIN.name),
]
_IMAGES = [_image("traced", "halite"), _image("first plain save", PLAIN.name)]

TARGETS = [
    *_lost("Lost time", "lost_time_s"),
    *_FIRST_REPLIES,
    Target(
        "Host memory after a minute of work (MiB), unpack=on-demand, to stock",
        *("footprint", "memory_mib", 0.65, ["zstd"]),
        ours="halite-on-demand",
    ),
    Target("Processor time to restore, serve and save (s), to zstd", "wake", "cpu_s", 0.35, _ZSTD),
    _speed("a guest never saved", "never_saved"),
    _speed("a stock restore", "stock"),
    # The bounds are what a restore took when it unpacked all memory as it read it.
    _settled("Debian", 0.94, _debian),
    _settled("bare metal", 1.41, lambda case: not _debian(case)),
    *_IMAGES,
]

PAPER_TARGETS = [
    Target("Processor time until all memory is in (s), to zstd", "fill", "cpu_s", 0.6, _ZSTD),
    _work_lost("Debian, slow disks, to the best eager peer", 0.5, EAGER_PEERS, _slow_debian),
    _work_lost("Debian, slow disks, to mmap", 1, MMAP_PEERS, _slow_debian),
    _work_lost("native, to the best eager peer", 1, EAGER_PEERS, _native),
    *_FIRST_REPLIES,
    _first_reply("traced, slow disks, to mmap", 1, MMAP_PEERS, _slow),
    _first_reply("after plain cycles, to a fresh trace", 1.2, ["halite"], _cycled, PLAIN.name),
    *_IMAGES,
    Target("Saving a stopped guest (s), to zstd", "save", "save_s", 0.5, _ZSTD),
    _pause("2 GiB touched", 10, "pause", _named("touched-2g")),
    _pause("16 GiB touched", 30, "pause", _named("touched-16g")),
]

FURTHER_TARGETS = [
    Target(
        "Huge pages once all is in (MiB), to zstd", "fill", "huge_mib", 0.97, _ZSTD, at_least=True
    ),
    Target("Time until all memory is in (s), to zstd", "fill", "all_in_s", 1, _ZSTD),
    _first_reply("native, to the best eager peer", 0.15, EAGER_PEERS, _native),
    _first_reply("native, to mmap", 1, MMAP_PEERS, _native),
    _work_lost("slow disks, to 4 KiB on demand", 0.06, ["4k-on-demand"], _slow),
    _work_lost("working set shifted, to the best eager peer", 1, EAGER_PEERS, _named("-shifted")),
    *_until_running("exec", "running_s"),
    *_until_running("migrate-incoming", "running_from_incoming_s"),
    Target(
        "Blocks read, access order to physical",
        *("blocks", "blocks_read", 1 / 2.1, ["order-physical"]),
        ours="order-access",
    ),
    Target(
        "Prefetched pages used (%), access order",
        *("blocks", "prefetched_used_percent", 83),
        ours="order-access",
        at_least=True,
    ),
    Target("Saving a stopped guest (s), to the best peer", "save", "save_s", 1, EAGER_PEERS),
    _pause("to mem-merge=off", 1.5, "pause", _native, "no-mem-merge"),
    _pause("under load", 10, "lazy-save", lambda case: not _shared(case)),
    _pause("shared or hugetlb RAM, to a stopped save", 0.1, "lazy-save", _shared, "halite-stopped"),
    _first_reply("shared or hugetlb RAM, to zstd", 0.25, _ZSTD, _shared),
    Target(
        "Work lost in a lazy save (s), to background-snapshot",
        *("lazy-save", "lost_s", 1, ["background-snapshot"]),
    ),
    Target(
        "Slowest first reply of restores at once (s), to the best stock peer",
        *("herd", "slowest_reply_s", 0.25, STOCK_PEERS),
    ),
    *(
        _kept(f"{what} of a {guest} guest", "afterwards", f"{guest}_{name}", f"never_saved_{name}")
        for what, name in (("Speed (work/s)", "rate"), ("Huge pages (MiB)", "huge_mib"))
        for guest in ("restored", "saved")
    ),
    _extra_memory("restore"),
    _extra_memory("save"),
]

SECTIONS: dict[str, dict[str, Sequence[Target]]] = {
    "targets": {
        "Targets": TARGETS,
        "Cross-check of lost time, by the workload's transactions": _lost("Work lost", "lost_s"),
    },
    "paper": {"Targets": PAPER_TARGETS, "Further targets": FURTHER_TARGETS},
}
