# SPDX-License-Identifier: LGPL-2.1-or-later
"""How the catalogue's commands grow with ten times the checkpoints, or the empty space."""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable

from workloads import host, libvirtd, synthetic
from workloads.bench import pairs, suites
from workloads.domains import SyntheticDomain, disk_xml

DEVICE = "/machine/peripheral/virtio-disk0/virtio-backend"
Times = dict[str, float]


class Subject:
    """The bare-metal guest, running, with a qcow2 disk."""

    def __init__(self, virt: libvirtd.Libvirtd, disk_gib: int, preallocation: str = "off") -> None:
        self.virt, self.domain = virt, SyntheticDomain(virt)
        disk = self.domain.directory / "disk.qcow2"
        options = f"-opreallocation={preallocation}"
        virt.run("qemu-img", "create", "-fqcow2", options, disk, f"{disk_gib}G")
        workload = synthetic.Workload(idle=True, fill_mib=16, stride=1)
        accel = "tcg" if synthetic.kvm_problem() else "kvm"
        self.domain.define(accel, workload, memory_mib=64, devices=disk_xml(disk)).enable().start()
        self.names: list[str] = []

    def time(self, *arguments: str) -> float:
        os.sync()
        began = time.monotonic()
        self.virt.halite(*arguments)
        return time.monotonic() - began

    def work(self, mib: int) -> None:
        number = len(self.names)
        for command in (f"write -P {number % 255 + 1} {number * mib}M {mib}M", "flush"):
            self.domain.virsh("qemu-monitor-command", "--hmp", f'qemu-io -d {DEVICE} "{command}"')
        self.domain.guest.touch(20)

    def checkpoint(self, mib: int) -> float:
        self.work(mib)
        name = f"c{len(self.names)}"
        self.names.append(f"{self.domain.name}@{name}")
        return self.time("checkpoint", self.domain.name, "--trace-ms=0", "--name", name)


def with_checkpoints(virt: libvirtd.Libvirtd, count: int, one_by_one: bool) -> Times:
    subject = Subject(virt, 1)
    for _ in range(count):
        subject.checkpoint(1)
    name = subject.domain.name
    times = {"list": statistics.median(subject.time("list", name) for _ in range(5))}
    if one_by_one:
        times["delete of each, oldest first"] = sum(
            subject.time("delete", n) for n in subject.names
        )
    else:
        times["delete of all"] = subject.time("delete", *subject.names)
    subject.domain.remove()
    return times


def with_disk(virt: libvirtd.Libvirtd, gib: int) -> Times:
    subject = Subject(virt, gib)
    times = {"A second checkpoint": [subject.checkpoint(16) for _ in range(6)][1]}
    first, second, third, fourth, fifth, sixth = subject.names
    subject.work(16)
    times["Live delete, in the middle"] = subject.time("delete", second)
    times["Live delete, the newest"] = subject.time("delete", sixth)
    subject.domain.virsh("destroy")
    times["delete when shut off"] = subject.time("delete", third, fifth)
    subject.domain.start()
    times["Live delete, the last two"] = subject.time("delete", first, fourth)
    subject.domain.remove()
    subject = Subject(virt, gib, "metadata")
    times["A second checkpoint, preallocated"] = [subject.checkpoint(16) for _ in range(2)][1]
    subject.domain.remove()
    return times


def compare(
    what: str, measure: Callable[[int], Times], least: int, rounds: int, most: float
) -> None:
    if not least:
        return
    small, large = pairs.take((least, 10 * least), rounds, lambda size, _: measure(size)).values()
    verdicts = [
        pairs.judge(f"{name} (s)", [t[name] for t in large], [t[name] for t in small], most)
        for name in small[0]
    ]
    print(f"With {10 * least} {what}, to {least}:\n\n{pairs.verdict_table(verdicts)}", flush=True)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites.add_count(parser, "--rounds", 3, "of each pair")
    add("--checkpoints", type=int, default=20, help="the smaller number (default: 20; 0 skips it)")
    add("--disk-gib", type=int, default=100, help="the smaller disk (default: 100; 0 skips it)")
    add("--one-by-one", action="store_true", help="delete with one command for each checkpoint")


def run(options: argparse.Namespace) -> None:
    suites.require(libvirtd.missing())
    with libvirtd.Libvirtd(host.BUILD / "bin") as virt:
        measure = functools.partial(with_checkpoints, virt, one_by_one=options.one_by_one)
        compare("checkpoints", measure, options.checkpoints, options.rounds, 12)
        compare("GiB", functools.partial(with_disk, virt), options.disk_gib, options.rounds, 2)
