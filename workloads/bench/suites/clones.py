# SPDX-License-Identifier: LGPL-2.1-or-later
"""Starts N guests from one cold image: as clones, through zstd, and by a private mmap of RAM.

The other parts, which time the command, are in clone_command.py.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median

from workloads import clones, debian, disks, host, libvirtd, network, synthetic, usage
from workloads.bench import clone_command, memory, pairs, suites
from workloads.bench.contenders import CONTENDERS, HALITE
from workloads.bench.reserve import Reserve
from workloads.bench.rig import Rig, Settings, Trial
from workloads.bench.scenarios import SCENARIOS, Scenario
from workloads.clients import SyntheticClient
from workloads.domains import SyntheticDomain
from workloads.libvirtd import Libvirtd
from workloads.vm import VM

COMMAND = "halite clone"
MMAPS = ("mmap", "mmap-128k")
_TIMEOUT_S = 1800
_PARTS = ("engine", "command", "live", "cloud")
# With the bounds on their ratios to zstd and to mmap.
_TARGETS = [
    ("last_reply_s", "Last first reply (s)", 0.2, 1),
    ("memory_mib", "Host memory (MiB)", 0.25, 1.2),
]

Figures = dict[str, float]
Samples = dict[tuple[str, int], list[Figures]]


def _host_mib() -> float:
    """Without this process, which holds the reserve."""
    own_mib = memory.status_mib(os.getpid(), "RssAnon")
    return memory.host_mib("AnonPages|Cached|PageTables") - own_mib


def _ask(guest: synthetic.Control) -> float:
    """The first request of scripts/bench: a few pages, at a random place in the working set."""
    guest.command(f"seek {random.randrange(1 << 30)}", _TIMEOUT_S)
    guest.command(f"touch {SyntheticClient.FIRST_REQUEST_PAGES}", _TIMEOUT_S)
    return time.monotonic()


def _work(guests: list[synthetic.Control], scenario: Scenario) -> None:
    """Each reads all of its working set."""
    workload = scenario.guest.workload
    assert workload, "the bare-metal guest"
    for guest in guests:
        guest.command(f"touch {(workload.working_mib or workload.fill_mib) * 256}", _TIMEOUT_S)


def without_libvirt(trial: Trial, count: int) -> Figures:
    pool = trial.enter_context(ThreadPoolExecutor(clone_command.width()))
    askers = trial.enter_context(ThreadPoolExecutor(count))
    image = trial.cold_image()
    vms = [trial.vm(image) for _ in range(count)]
    guests = [synthetic.Control(vm.directory / "serial") for vm in vms]

    def start(vm: VM) -> None:
        if trial.contender is HALITE:
            with clones.ticket(vm.directory / "ticket", image) as path:
                trial.resume(vm, path, _TIMEOUT_S)
        else:
            trial.resume(vm, image, _TIMEOUT_S)

    def ask(job: Future[None], guest: synthetic.Control) -> float:
        job.result()
        return _ask(guest)

    before_mib = _host_mib()
    with trial.limited():
        began = time.monotonic()
        started = [pool.submit(start, vm) for vm in vms]
        last_s = max(askers.map(ask, started, guests)) - began
        _work(guests, trial.scenario)
        for vm in vms:
            usage.wait_ordinary(vm, _TIMEOUT_S)
    if trial.contender is HALITE:
        assert all(clones.template_inode(vm.pid) for vm in vms), "a clone is private"
    return {"last_reply_s": last_s, "memory_mib": _host_mib() - before_mib}


def with_libvirt(trial: Trial, count: int) -> Figures:
    guest, path = trial.scenario.guest, trial.output()
    virt = trial.enter_context(Libvirtd(host.BUILD / "bin", prefix=trial.prefix))
    domain = SyntheticDomain(virt)
    domain.define(guest.accel, guest.workload, memory_mib=guest.memory_mib, extra="<vcpu>2</vcpu>")
    domain.enable().start().guest.run()
    domain.halite("checkpoint", path, "--force")
    domain.guest.idle()
    domain.halite("checkpoint", path, "--force", "--trace-ms=0")
    domain.virsh("destroy")
    disks.evict(path)

    before_mib = _host_mib()
    with trial.limited(), ThreadPoolExecutor(count) as askers:
        began = time.monotonic()
        argv = ("halite", "clone", "--json", "--ephemeral", f"--count={count}", path)
        made = json.loads(
            virt.run(*argv, "--allow-duplicate-identity", timeout_s=_TIMEOUT_S).stdout
        )["clones"]
        guests = [synthetic.Control(Path(entry["files"][0])) for entry in made]
        last_s = max(askers.map(_ask, guests)) - began
        _work(guests, trial.scenario)
        virt.halite("status", "--wait")
    assert all(entry["shared"] for entry in made), "a clone is private"
    return {"last_reply_s": last_s, "memory_mib": _host_mib() - before_mib}


def _reserve_mib(name: str, count: int, guest_mib: int) -> int:
    """About what a sample takes, since a larger reserve takes long to refill."""
    wanted_mib = (count * 0.55 if name == "zstd" else 1) * guest_mib + count * 32 + 256
    return int(min(wanted_mib, memory.host_mib("MemAvailable") * 0.7)) // 64 * 64


def measure(rig: Rig, options: argparse.Namespace) -> Samples:
    scenario, profile = SCENARIOS[options.scenario], disks.PROFILES[options.profile]

    def sample(way: tuple[str, int], seed: int) -> Figures:
        name, count = way
        rig.reserve = Reserve(_reserve_mib(name, count, scenario.guest.memory_mib))
        with Trial(rig, scenario, profile, CONTENDERS.get(name, HALITE), seed) as trial:
            figures = (with_libvirt if name == COMMAND else without_libvirt)(trial, count)
        print(f"==> {name}, {count}: {figures}", file=sys.stderr)
        return figures

    ways = [(name, count) for count in options.counts for name in (HALITE.name, "zstd", *MMAPS)]
    commands = [(COMMAND, count) for count in options.counts if options.libvirt_rounds]
    samples = pairs.take(ways, options.rounds, sample)
    return samples | pairs.take(commands, options.libvirt_rounds, sample)


def report(samples: Samples, counts: list[int]) -> None:
    def values(name: str, count: int, key: str = "last_reply_s") -> list[float]:
        return [figures[key] for figures in samples[name, count]]

    def further(name: str, count: int) -> list[float]:
        both = zip(values(name, count), values(name, counts[0]), strict=True)
        return [(many - few) / (count - counts[0]) for many, few in both]

    rows = [
        [n, name, median(values(name, n)), median(further(name, n)) if n > counts[0] else None]
        + [median(values(name, n, "memory_mib"))]
        for name, n in sorted(samples, key=lambda way: way[1])
    ]
    header = ["N", "Way", "Last first reply (s)", "Each further guest (s)", "Host memory (MiB)"]
    print(pairs.table(header, rows))

    verdicts = []
    for n, (key, what, to_zstd, to_mmap) in itertools.product(counts, _TARGETS):
        ours, best = values(HALITE.name, n, key), min((values(m, n, key) for m in MMAPS), key=mean)
        verdicts += [
            pairs.judge(f"{what} of {n}, to zstd", ours, values("zstd", n, key), to_zstd),
            pairs.judge(f"{what} of {n}, to the better mmap", ours, best, to_mmap),
        ]
    for name, (few, many) in itertools.product((HALITE.name, COMMAND), itertools.pairwise(counts)):
        if few > counts[0] and (name, few) in samples:
            what = f"Each further guest (s), {name}, at {many} to at {few}"
            verdicts.append(pairs.judge(what, further(name, many), further(name, few), 1))
    print(pairs.verdict_table(verdicts))


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    bare_metal = [name for name, scenario in SCENARIOS.items() if scenario.guest.workload]
    add("--scenario", choices=bare_metal, default="small")
    add("--parts", choices=_PARTS, nargs="+", default=_PARTS, help="(default: all)")
    add("--live-scenario", choices=bare_metal, default="synthetic", help="the guest of 'live'")
    add("--persistent", action="store_true", help="'command' also defines the domains")
    add("--no-stp", action="store_true", help="'cloud' turns STP off on libvirt's network")
    add("--profile", choices=disks.PROFILES, default="cloud")
    add("--counts", type=suites.positive, nargs="+", default=[1, 10, 50], metavar="N")
    suites.add_count(parser, "--rounds", 3, "of all but --libvirt-rounds")
    add("--libvirt-rounds", type=int, default=1, metavar="N", help=f"of '{COMMAND}' in 'engine'")
    add("--json", type=Path, metavar="FILE", help="for every sample of 'engine'")
    suites.add_store(parser)


def compare_engines(options: argparse.Namespace) -> None:
    accel = SCENARIOS[options.scenario].guest.accel
    suites.announce(f"{options.scenario}, from the {options.profile} disk,", accel)
    with Rig(options.store, Settings()) as rig:
        samples = measure(rig, options)
    if options.json:
        rows = [{"way": way, "count": n, "samples": each} for (way, n), each in samples.items()]
        options.json.write_text(json.dumps(rows, indent=1))
    report(samples, options.counts)


def time_command(options: argparse.Namespace) -> None:
    guest, verdicts = SCENARIOS[options.scenario].guest, []
    suites.announce(f"Cloud images under {debian.best_accel()}, and bare metal", guest.accel)
    with Libvirtd(host.BUILD / "bin") as virt:
        commands = clone_command.Commands(virt, options.rounds)
        if "command" in options.parts:
            verdicts += commands.against_libvirt(guest, options.counts, options.persistent)
        if "live" in options.parts:
            verdicts += commands.live(SCENARIOS[options.live_scenario].guest)
        if "cloud" in options.parts:
            verdicts += commands.cloud(stp=not options.no_stp)
    print(pairs.verdict_table(verdicts))


def run(options: argparse.Namespace) -> None:
    options.counts = sorted(set(options.counts))
    has_command = set(options.parts) != {"engine"}
    if has_command:
        suites.require(libvirtd.missing())
    if "cloud" in options.parts:
        suites.require(network.missing() if shutil.which("virt-clone") else "virt-clone")
    if "engine" in options.parts:
        compare_engines(options)
    if has_command:
        time_command(options)
