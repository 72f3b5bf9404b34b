# SPDX-License-Identifier: LGPL-2.1-or-later
"""How soon a parked guest answers, and what a fleet of them costs."""

import argparse
import contextlib
import math
import os
import random
import re
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from workloads import debian, disks, host, libvirtd, network, parking
from workloads.bench import memory, pairs, suites
from workloads.domains import DebianDomain
from workloads.libvirtd import Libvirtd

PARKED, STARTED, STOCK = "parked", "virsh start", "stock virsh start"
_SAVES = "/var/lib/libvirt/qemu/save"
_CLONES_AT_ONCE = 10
_IDLE_S = 20


class Bed(contextlib.ExitStack):
    """A libvirtd whose managed saves are on a disk that can be made slow."""

    def start(self, stp: bool) -> "Bed":
        self.disk = self.enter_context(disks.slow_disk(disks.NATIVE, 16 << 10))
        self.disk.directory.chmod(0o755)
        self.virt = self.enter_context(Libvirtd(host.BUILD / "bin", prefix=self.disk.prefix))
        self.saves = self.disk.directory / "save"
        self.saves.mkdir()
        self.virt.run("mount", "--bind", self.saves, _SAVES)
        network.start(self.virt, stp)
        return self


def _time_reply(bed: Bed, address: str, number: int, first: Callable[[], object]) -> float:
    disks.evict(*bed.saves.glob("*.save"))
    parking.forget_neighbours(bed.virt)
    os.sync()
    bed.disk.limit(disks.CLOUD)
    began = time.monotonic()
    first()
    parking.fetch_page(bed.virt, address, number)
    elapsed_s = time.monotonic() - began
    bed.disk.limit(disks.NATIVE)
    return elapsed_s


def latency(bed: Bed, options: argparse.Namespace) -> None:
    virt, domain = bed.virt, DebianDomain(bed.virt)
    address = parking.start_debian(domain, 512 if options.smoke else 2048)
    if not options.smoke:
        domain.guest.warm_up()
    if options.no_agent:
        domain.guest.run("pkill qemu-ga")
    domain.guest.run("sync")
    start = partial(domain.virsh, "start")

    def sample(way: str, number: int) -> float:
        """Both ways start from a parking, and what they learn goes into the next image."""
        parking.park(domain)
        page = random.Random(f"{way}/{number}").randrange(debian.PAGES)
        if way == STARTED:
            virt.kill("halite-serve", "halite-park")
        reply_s = _time_reply(bed, address, page, start if way == STARTED else lambda: None)
        domain.halite("status", "--wait")
        print(f"==> {way}: {reply_s:.3f} s", file=sys.stderr)
        return reply_s

    def stock_sample(_: str, number: int) -> float:
        domain.virsh("managedsave")
        return _time_reply(bed, address, number, start)

    pairs.take([PARKED], 2, sample)
    samples = pairs.take([PARKED, STARTED], options.rounds, sample)
    print(parking.service_log(virt), file=sys.stderr)
    domain.virsh("managedsave")
    save, stock = bed.saves / f"{domain.name}.save", bed.disk.directory / "stock"
    image_mib = save.stat().st_size / host.MIB
    virt.halite("convert", "--to=qemu", save, stock)
    shutil.move(stock, save)
    _without_halite(domain)
    start()
    samples |= pairs.take([STOCK], min(options.rounds, pairs.LEAST_PAIRS), stock_sample)
    domain.remove()

    ours = samples[PARKED]
    print(f"The image has {image_mib:.0f} MiB.\n")
    print(pairs.table(["Way", "Reply (s)"], [[way, median(each)] for way, each in samples.items()]))
    verdicts = [
        pairs.judge(f"Reply (s), to {STARTED}", ours, samples[STARTED], 1.2),
        pairs.judge(f"Reply (s), to {STOCK}", ours[-len(samples[STOCK]) :], samples[STOCK], 0.15),
    ]
    print(pairs.verdict_table(verdicts))


def _without_halite(domain: DebianDomain) -> None:
    """The same QEMU without its object saves and restores as stock QEMU does."""
    xml = re.sub(
        r"(?s)<qemu:commandline>.*</qemu:commandline>", "", domain.virsh("managedsave-dumpxml")
    )
    (path := domain.directory / "stock.xml").write_text(xml)
    domain.virsh("managedsave-define", path)


def _service_files(virt: Libvirtd) -> list[Path]:
    pids = virt.processes("halite-serve") | virt.processes("halite-park")
    return [virt.inside(f"/proc/{pid}") for pid in pids]


def _service_cpu_s(virt: Libvirtd) -> float:
    threads = (path for each in _service_files(virt) for path in each.glob("task/*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def _service_mib(virt: Libvirtd, field: str) -> float:
    texts = ((each / "smaps_rollup").read_text() for each in _service_files(virt))
    return sum(int(re.findall(rf"(?m)^{field}:\s+(\d+)", text)[0]) for text in texts) / 1024


def fleet(bed: Bed, options: argparse.Namespace) -> None:
    virt, count, host_mib = bed.virt, options.guests, memory.host_mib("MemTotal")
    guest_mib = 512 if options.smoke else max(math.ceil(4 * host_mib / count / 128) * 128, 512)
    template = DebianDomain(virt)
    parking.start_debian(template, guest_mib)
    template.halite("checkpoint", "--name=warm", "--trace-ms=0")
    template.virsh("destroy")
    guests = [DebianDomain(virt, f"fleet-{number}") for number in range(count)]
    replies = []
    with ThreadPoolExecutor(_CLONES_AT_ONCE) as pool:
        for first in range(0, count, _CLONES_AT_ONCE):
            batch = guests[first : first + _CLONES_AT_ONCE]
            virt.halite("clone", f"{template.name}@warm", *(guest.name for guest in batch))
            list(pool.map(parking.park, batch))
            print(f"==> {first + len(batch)} are parked", file=sys.stderr)
        saved_mib = sum(path.stat().st_size for path in bed.saves.glob("*.save")) / host.MIB

        parkings = []
        for number, guest in enumerate(guests):
            address = parking.address_of(guest)
            assert address, f"{guest.name} has no lease"
            began = time.monotonic()
            parking.fetch_page(virt, address, number)
            replies.append(time.monotonic() - began)
            parkings.append(pool.submit(parking.park, guest))
            print(f"==> {guest.name}: {replies[-1]:.3f} s", file=sys.stderr)
        for each in parkings:
            each.result()
    time.sleep(5)  # The last one renews its lease.
    before_s = _service_cpu_s(virt)
    time.sleep(_IDLE_S)
    percent = 100 * (_service_cpu_s(virt) - before_s) / _IDLE_S

    rows = [
        ["Guests that answered", len(replies)],
        ["Their memory, to the host's", count * guest_mib / host_mib],
        ["Managed save of each (MiB)", saved_mib / count],
        ["Reply, median (s)", median(replies)],
        ["Reply, slowest (s)", max(replies)],
        ["The service's proportional set size (MiB)", _service_mib(virt, "Pss")],
    ]
    print(pairs.table(["Figure", "Value"], rows))
    verdicts = [
        pairs.judge("Idle service, % of a processor", [percent], [1], 1, exact=True),
        pairs.judge(
            "Idle service, resident (MiB)", [_service_mib(virt, "Rss")], [1], 50, exact=True
        ),
    ]
    print(pairs.verdict_table(verdicts))


_PARTS = {"latency": latency, "fleet": fleet}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", choices=_PARTS, nargs="+", default=list(_PARTS))
    suites.add_count(parser, "--rounds", 8, "of each way to wake a guest")
    suites.add_count(parser, "--guests", 50, "in the fleet")
    add("--stp", action="store_true", help="leave STP on, as libvirt's default network has it")
    add("--no-agent", action="store_true", help="stop the guest agent, so that no clock is set")
    add("--smoke", action="store_true", help="small guests, only to see that it works")


def run(options: argparse.Namespace) -> None:
    suites.require(libvirtd.missing() or disks.missing() or network.missing())
    suites.announce("Debian", debian.best_accel())
    debian.files()
    with Bed() as bed:
        bed.start(options.stp)
        for part in options.parts:
            _PARTS[part](bed, options)
