# SPDX-License-Identifier: LGPL-2.1-or-later
"""Measures the catalogue on the Apache guest, through libvirt. docs/benchmarking.md has more."""

import argparse
import contextlib
import ctypes
import json
import os
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from workloads import clients, debian, disks, host, libvirtd, usage
from workloads.bench import interval
from workloads.convert_bench import row, table
from workloads.domains import DebianDomain

PORT = 8080
CONNECTIONS = 2
# Those on the way to the last have a short trace, to save time.
SHORT_TRACE_MS = 300
MACHINE = (
    "<vcpu>2</vcpu><commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>"
    "<arg value='-netdev'/>"
    f"<arg value='user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{PORT}-:80'/>"
    "<arg value='-device'/><arg value='virtio-net-pci,netdev=net,romfile=,bus=pcie.0,addr=0x10'/>"
    "</commandline>"
)
_CLONE_NEWNET = 0x40000000
Pairs = list[tuple[float, float]]  # ours, and what it is held against


class Cost(NamedTuple):
    mib: float
    cpu_s: float


def join_network(virt: libvirtd.Libvirtd) -> None:
    """The guest's port is on the loopback of libvirtd's namespace."""
    debian.files()  # Building the guest takes the network that this leaves.
    with open(f"/proc/{virt.pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot join libvirtd's network")


@contextlib.contextmanager
def serving(seed: int) -> Iterator[None]:
    ending = threading.Event()

    def follow(connection: int) -> None:
        for _ in clients.pages(PORT, random.Random(f"{seed}/{connection}")):
            if ending.is_set():
                return

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        results = pool.map(follow, range(CONNECTIONS))
        try:
            yield
        finally:
            ending.set()
        list(results)  # Raises the error of a wrong page.


def entries(domain: DebianDomain) -> Any:
    return json.loads(domain.halite("list", "--json"))["domains"][0]["checkpoints"]


def checkpoint(domain: DebianDomain, *options: str) -> Cost:
    os.sync()
    before_s = usage.host_cpu_s()
    domain.halite("checkpoint", "--wait", *options)
    cpu_s = usage.host_cpu_s() - before_s
    return Cost(entries(domain)[-1]["size_bytes"] / host.MIB, cpu_s)


def start_anew(domain: DebianDomain, seed: int) -> Cost:
    if names := [f"{domain.name}@{entry['name']}" for entry in entries(domain)]:
        domain.libvirtd.halite("delete", *names)
    with serving(seed):
        domain.halite("trace", "--wait")
    domain.guest.run("sync")
    # Reading all of the disk would make the others look cheap. The next one does it, untimed.
    return checkpoint(domain, "--no-digest")


def measure_costs(domain: DebianDomain, options: argparse.Namespace) -> dict[str, Pairs]:
    found: dict[str, Pairs] = {"paused": [], "idle": [], "space": [], "cpu": []}
    for seed in range(options.rounds):
        first = start_anew(domain, seed)
        found["idle"].append((checkpoint(domain).mib, first.mib))
        with serving(seed):
            time.sleep(options.minute_s)
        later = checkpoint(domain)
        found["space"].append((later.mib, first.mib))
        found["cpu"].append((later.cpu_s, first.cpu_s))
        domain.virsh("suspend")
        checkpoint(domain)
        found["paused"].append((checkpoint(domain).mib, first.mib))
        domain.virsh("resume")
    return found


def deepen(domain: DebianDomain, depth: int) -> str:
    """Leaves the checkpoint `deep`, and the same instant as the self-contained `flat`."""
    virt = domain.libvirtd
    with serving(-1):
        for _ in range(depth - 1 - len(entries(domain))):
            domain.halite("checkpoint", f"--trace-ms={SHORT_TRACE_MS}")
        domain.halite("checkpoint", "--name=deep")
    domain.virsh("destroy")
    deep = entries(domain)[-1]["file"]
    report = json.loads(virt.halite("inspect", "--json", deep))
    note = f"Checkpoint {len(entries(domain))} borrows from {len(report['ancestors'])} others."
    virt.halite("convert", deep, "flat.sav")
    virt.halite("adopt", "--name=flat", "flat.sav")
    return note


def qemu_began_s(domain: DebianDomain) -> float:
    """On CLOCK_BOOTTIME."""
    pid = domain.libvirtd.inside(f"/run/libvirt/qemu/{domain.name}.pid").read_text()
    fields = domain.libvirtd.inside(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2]
    return int(fields.split()[19]) / os.sysconf("SC_CLK_TCK")


def first_reply_s(domain: DebianDomain, name: str, seed: int) -> float:
    """From the start of QEMU's process. The request is sent when libvirt resumes the guest."""
    virt = domain.libvirtd
    script = "echo ready; event --event lifecycle --loop --timeout 60"
    with virt.spawn("stdbuf", "-oL", "virsh", script) as events, contextlib.ExitStack() as stack:
        stack.callback(os.kill, libvirtd.child_of(events), signal.SIGKILL)
        assert events.stdout and events.stdout.readline()
        with virt.spawn("halite", "restore", f"{domain.name}@{name}") as restore:
            if any("Resumed" in line for line in events.stdout):
                next(clients.pages(PORT, random.Random(seed)))
            replied_s = time.clock_gettime(time.CLOCK_BOOTTIME)
            said = restore.communicate()[0]
    if restore.returncode or domain.status()["restore"]["mode"] != "lazy":
        raise libvirtd.CommandFailed(f"the restore failed, or was not lazy: {said}")
    return replied_s - qemu_began_s(domain)


def measure_replies(
    domain: DebianDomain, disk: disks.SlowDisk, options: argparse.Namespace
) -> Pairs:
    virt, pairs = domain.libvirtd, []
    disk.directory.chmod(0o755)
    virt.run("mv", virt.env["HALITE_CATALOGUE"], disk.directory)
    virt.env["HALITE_CATALOGUE"] = str(disk.directory / "catalogue")
    for seed in range(options.restores):
        found = {}
        for name in ("deep", "flat")[:: -1 if seed % 2 else 1]:
            disks.evict(*disk.directory.glob("catalogue/*/memory/*"))
            disk.limit(disks.PROFILES[options.profile])
            found[name] = first_reply_s(domain, name, 1000 + seed)
            disk.limit(disks.NATIVE)
            domain.virsh("destroy")
        pairs.append((found["deep"], found["flat"]))
    return pairs


def judge(what: str, pairs: Pairs, target: float) -> None:
    ours, theirs = map(statistics.mean, zip(*pairs, strict=True))
    low, high = interval.of_excess(pairs, target)
    span = interval.of_ratio(pairs)
    verdict = "met" if high < 0 else "missed" if low > 0 else "undecided"
    bounds = f"{span[0]:.3f} to {span[1]:.3f}" if span else "unbounded"
    row(what, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.3f}", bounds, target, verdict)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench-history", description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="of a first checkpoint and later ones (default 3)")
    add("--minute-s", type=int, default=60, help="of load before the later one (default 60)")
    add("--depth", type=int, default=50, help="which checkpoint is restored (default 50)")
    add("--restores", type=int, default=5, help="of it, and of its flat copy (default 5)")
    add("--profile", choices=disks.PROFILES, default="cloud", help="their disk (default cloud)")
    add("--smoke", action="store_true", help="only check that this runs, on a small, cold guest")
    options = parser.parse_args()
    if options.smoke:
        options.rounds = options.minute_s = options.restores = options.depth = 1
    if min(options.rounds, options.restores) < 1:
        parser.error("--rounds and --restores are at least 1")
    return options


def main() -> None:
    options = parse()
    if lack := libvirtd.missing() or disks.missing():
        sys.exit(f"bench-history: this needs {lack}")
    host.unwind_on_signals()
    accel = debian.best_accel()
    print(f"Debian guest under {accel}; {len(os.sched_getaffinity(0))} processors", flush=True)
    with (
        disks.slow_disk(disks.NATIVE, 8 << 10) as disk,
        libvirtd.Libvirtd(host.BUILD / "bin", prefix=disk.prefix) as virt,
    ):
        join_network(virt)
        domain = DebianDomain(virt)
        domain.define(accel, memory_mib=512 if options.smoke else 2048, extra=MACHINE)
        domain.enable().start()
        if not options.smoke:
            domain.guest.warm_up()
        costs = measure_costs(domain, options)
        table("Measure", "Mean", "Against", "Ratio", "95% interval", "Target", "Verdict")
        judge("MiB: paused, and unchanged", costs["paused"], 0.02)
        judge("MiB: idle, seconds later", costs["idle"], 0.02)
        judge(f"MiB: after {options.minute_s} s of load", costs["space"], 0.15)
        judge("Processor seconds of that one", costs["cpu"], 0.5)
        note = deepen(domain, options.depth)
        judge(
            f"Seconds to first reply, {options.profile}",
            measure_replies(domain, disk, options),
            1.2,
        )
        print(f"\n{note}")


if __name__ == "__main__":
    main()
