# SPDX-License-Identifier: LGPL-2.1-or-later
"""Starts N guests from one cold image: as clones, through zstd, and by a private mmap of RAM.

docs/clones.md has the method.
"""

import argparse
import json
import os
import random
import sys
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median

from workloads import clones, disks, host, synthetic, usage
from workloads.bench import interval, memory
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

Figures = dict[str, float]
Samples = dict[tuple[str, int], list[Figures]]


def _width() -> int:
    """How many guests are started at once, as halite clone chooses."""
    return min(2 * len(os.sched_getaffinity(0)), 8)


def _host_mib() -> float:
    """Without this process, which holds the reserve."""
    tables_kib = Path("/proc/meminfo").read_text().partition("\nPageTables:")[2].split()[0]
    own_mib = memory.status_mib(os.getpid(), "RssAnon")
    return memory.in_use_mib() + int(tables_kib) / 1024 - own_mib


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
    pool = trial.enter_context(ThreadPoolExecutor(_width()))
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
        made = json.loads(virt.run(*argv, timeout_s=_TIMEOUT_S).stdout)["clones"]
        guests = [synthetic.Control(Path(entry["files"][0])) for entry in made]
        last_s = max(askers.map(_ask, guests)) - began
        _work(guests, trial.scenario)
        virt.halite("status", "--wait")
    assert all(entry["shared"] for entry in made), "a clone is private"
    return {"last_reply_s": last_s, "memory_mib": _host_mib() - before_mib}


def _reserve_mib(name: str, count: int, guest_mib: int) -> int:
    """About what a sample takes, since a larger reserve takes long to refill."""
    wanted_mib = (count * 0.55 if name == "zstd" else 1) * guest_mib + count * 32 + 256
    return int(min(wanted_mib, memory.available_mib() * 0.7)) // 64 * 64


def measure(rig: Rig, options: argparse.Namespace) -> Samples:
    scenario, profile = SCENARIOS[options.scenario], disks.PROFILES[options.profile]
    samples: Samples = defaultdict(list)
    for turn in range(options.rounds):
        names = [HALITE.name, "zstd", *MMAPS, *([COMMAND] if turn < options.libvirt_rounds else [])]
        for count in options.counts:
            for name in names[:: -1 if turn % 2 else 1]:
                rig.reserve = Reserve(_reserve_mib(name, count, scenario.guest.memory_mib))
                with Trial(rig, scenario, profile, CONTENDERS.get(name, HALITE), turn) as trial:
                    figures = (with_libvirt if name == COMMAND else without_libvirt)(trial, count)
                samples[name, count].append(figures)
                print(f"==> {name}, {count}: {figures}", file=sys.stderr)
    return samples


def _verdict(what: str, ours: list[float], theirs: list[float], most: float) -> str:
    low, high = interval.of_excess(list(zip(ours, theirs, strict=True)), most)
    outcome = "met" if high <= 0 else "missed" if low > 0 else "undecided"
    return f"| {what} | {mean(ours) / mean(theirs):.2f} | {most} | {outcome} |"


def report(samples: Samples, counts: list[int]) -> str:
    def values(name: str, count: int, key: str = "last_reply_s") -> list[float]:
        return [figures[key] for figures in samples[name, count]]

    def further(name: str, count: int) -> list[float]:
        pairs = zip(values(name, count), values(name, counts[0]), strict=True)
        return [(many - few) / (count - counts[0]) for many, few in pairs]

    def best_mmap(count: int, key: str) -> list[float]:
        return min((values(name, count, key) for name in MMAPS), key=mean)

    lines = ["| N | Way | Last first reply, s | Each further guest, s | Host memory, MiB |"]
    lines.append("|---|---|---|---|---|")
    for name, count in sorted(samples, key=lambda key: key[1]):
        each = f"{median(further(name, count)):.3f}" if count != counts[0] else ""
        reply_s, mib = median(values(name, count)), median(values(name, count, "memory_mib"))
        lines.append(f"| {count} | {name} | {reply_s:.2f} | {each} | {mib:.0f} |")

    lines += ["", "| Target | Ratio | At most | Verdict |", "|---|---|---|---|"]
    for n in counts:
        reply, held = values(HALITE.name, n), values(HALITE.name, n, "memory_mib")
        lines += [
            _verdict(f"N={n}: last reply to zstd's", reply, values("zstd", n), 0.2),
            _verdict(f"N={n}: last reply to mmap's", reply, best_mmap(n, "last_reply_s"), 1),
            _verdict(f"N={n}: memory to zstd's", held, values("zstd", n, "memory_mib"), 0.25),
            _verdict(f"N={n}: memory to mmap's", held, best_mmap(n, "memory_mib"), 1.2),
        ]
    for name in dict.fromkeys(name for name, _ in samples if name in (HALITE.name, COMMAND)):
        for few, many in zip(counts[1:], counts[2:], strict=False):
            what = f"{name}: each further guest, N={many} to N={few}"
            lines.append(_verdict(what, further(name, many), further(name, few), 1))
    for n in counts:
        if (COMMAND, n) in samples:
            share = 1 - median(values(HALITE.name, n)) / median(values(COMMAND, n))
            lines += ["", f"N={n}: libvirt and the command are {share:.0%} of `{COMMAND}`."]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-clone", description=__doc__)
    bare_metal = [name for name, scenario in SCENARIOS.items() if scenario.guest.workload]
    parser.add_argument("--scenario", choices=bare_metal, default="small")
    parser.add_argument("--profile", choices=disks.PROFILES, default="cloud")
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 10, 50], metavar="N")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--libvirt-rounds", type=int, default=1, help=f"how many of them run '{COMMAND}' itself"
    )
    parser.add_argument("--store", type=Path, default=host.CACHE / "bench", help="for the images")
    parser.add_argument("--json", type=Path, help="a file for every sample")
    options = parser.parse_args()
    options.counts = sorted(set(options.counts))
    if min(options.counts[0], options.rounds) < 1:
        parser.error("counts and rounds start at 1")
    host.unwind_on_signals()

    guest = SCENARIOS[options.scenario].guest
    with Rig(options.store, Settings()) as rig:
        samples = measure(rig, options)
    if options.json:
        rows = [{"way": way, "count": n, "samples": each} for (way, n), each in samples.items()]
        options.json.write_text(json.dumps(rows, indent=1))
    print(f"{options.scenario}, {guest.accel}, {options.profile} disk, {options.rounds} rounds\n")
    print(report(samples, options.counts))


if __name__ == "__main__":
    main()
