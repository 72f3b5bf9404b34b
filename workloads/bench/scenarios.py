# SPDX-License-Identifier: LGPL-2.1-or-later
"""What is measured: a guest in a prepared state, and the client that loads it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workloads import clients, debian, synthetic
from workloads.bench.libvirt import LibvirtDebianVM, LibvirtSyntheticVM
from workloads.clients import Client, Load, NetworkClient, SyntheticClient
from workloads.debian import DebianVM, Shell
from workloads.libvirtd import Libvirtd
from workloads.synthetic import SyntheticVM, Workload
from workloads.vm import VM, Config

_EXERCISE_S = 2


@dataclass(frozen=True)
class Guest:
    name: str
    memory_mib: int
    workload: Workload | None = None  # None is the Debian guest
    warm_up: Callable[[Shell], None] = field(default=Shell.warm_up, repr=False)
    backing: str = field(default="anonymous", repr=False)  # which its name tells
    busy: bool = field(default=False, repr=False)  # likewise: it keeps its vCPUs at work unasked

    @functools.cached_property
    def accel(self) -> str:
        problem = synthetic.kvm_problem() if self.workload else debian.kvm_problem()
        return "tcg" if problem else "kvm"

    def identity(self) -> str:
        """Changes whenever a saved state would no longer be this guest's."""
        kernel = synthetic.kernel() if self.workload else debian.files().kernel
        return f"{self} {self.accel} {kernel} {debian.COMMAND_LINE}"

    def vm(self, disk: Path | None = None, virt: Libvirtd | None = None, **fields: Any) -> VM:
        config = Config(
            accel=self.accel, memory_mib=self.memory_mib, backing=self.backing, **fields
        )
        workload = self.workload
        if not virt:
            return SyntheticVM(config, workload) if workload else DebianVM(config, disk)
        vm = LibvirtSyntheticVM(config, workload) if workload else LibvirtDebianVM(config, disk)
        vm.virt = virt
        return vm

    def prepare(self, vm: VM) -> None:
        """Boot it and bring it to the state that is saved: warm, and waiting for requests."""
        vm.boot()
        if isinstance(vm, DebianVM):
            self.warm_up(vm.guest)
            for client in (_APACHE, _PGBENCH, _MIXED):
                load = Load(client, vm, seed=-1)
                load.measure_rate(_EXERCISE_S)
                load.end()
            vm.guest.run("sync")
            if self.busy:
                vm.guest.start_pgbench("--select-only --client=4 --jobs=2")


@dataclass(frozen=True, kw_only=True)
class CycledGuest(Guest):
    """What becomes of a guest that is saved plainly and restored, again and again."""

    origin: Guest
    cycles: Sequence[Client]  # the load of each


@dataclass(frozen=True)
class Scenario:
    name: str
    guest: Guest
    client: Client
    trained_on: "Scenario | None" = None  # whose requests Halite traces, if not its own


def _synthetic(name: str, memory_mib: int = 2048, compressible: int = 50) -> Scenario:
    """The paper's proportions: half of RAM is filled, and an eighth is in use."""
    workload = Workload(
        fill_mib=memory_mib // 2,
        working_mib=memory_mib // 8,
        compressible=compressible,
        rewrite=False,
        idle=True,
    )
    return Scenario(name, Guest(name, memory_mib, workload), SyntheticClient())


def _colder(base: Scenario) -> Scenario:
    """The same working set, with four times as much memory that is filled and not in use."""
    name, workload = f"{base.name}-cold", base.guest.workload
    assert workload and workload.working_mib
    fill_mib = 4 * workload.fill_mib - 3 * workload.working_mib
    guest = Guest(name, 2 * fill_mib, replace(workload, fill_mib=fill_mib))
    return replace(base, name=name, guest=guest)


def _shifted(base: Scenario, client: Client) -> Scenario:
    return replace(base, name=f"{base.name}-shifted", client=client, trained_on=base)


def _cycled(base: Scenario, earlier: Client, count: int) -> Scenario:
    """The load changes from `earlier` to that of `base` at the middle cycle."""
    name, origin = f"{base.name}-cycled", base.guest
    cycles = [earlier if cycle < count // 2 else base.client for cycle in range(1, count + 1)]
    guest = CycledGuest(name, origin.memory_mib, origin.workload, origin=origin, cycles=cycles)
    return replace(base, name=name, guest=guest)


def _backed(base: Scenario, backing: str, memory_mib: int) -> Scenario:
    name = f"{base.name}-{backing}"
    guest = replace(base.guest, name=name, backing=backing, memory_mib=memory_mib)
    return replace(base, name=name, guest=guest)


def _touched(name: str, mib: int) -> Scenario:
    """It writes to this much, and then reads a part of it."""
    workload = Workload(fill_mib=mib, working_mib=64, compressible=100, rewrite=False)
    return Scenario(name, Guest(name, mib + mib // 128 + 32, workload), SyntheticClient())


def _all_scenarios() -> list[Scenario]:
    guest = Guest("debian", 2048)
    apache = Scenario("apache", guest, _APACHE)
    pgbench = Scenario("pgbench", guest, _PGBENCH)
    paper, small, tiny = _synthetic("synthetic"), _synthetic("small", 512), _synthetic("tiny", 32)
    return [
        apache,
        _shifted(apache, NetworkClient(80, clients.other_pages)),
        Scenario("apache-dense", Guest("dense", 2048, warm_up=Shell.cache_files), _APACHE),
        *(_backed(apache, backing, 1536) for backing in ("memfd", "hugetlb")),
        pgbench,
        _cycled(pgbench, _APACHE, 20),
        Scenario("mixed", guest, _MIXED),
        Scenario("busy", Guest("busy", 2048, busy=True), _APACHE),
        paper,
        _shifted(paper, SyntheticClient(first_page=1 << 16)),  # half way through a region
        replace(paper, name="synthetic-rewrite", client=SyntheticClient(rewrite=True)),
        *(_synthetic(f"synthetic-{share}", compressible=share) for share in (10, 30, 70, 90)),
        small,
        _colder(small),
        _synthetic("small-x10", 5120),
        _touched("touched-2g", 2 << 10),
        _touched("touched-16g", 16 << 10),
        tiny,
        _colder(tiny),
        *(_backed(tiny, backing, 32) for backing in ("memfd", "hugetlb")),
        _cycled(tiny, SyntheticClient(rewrite=True), 4),
        _synthetic("tiny-x10", 320),
    ]


_APACHE = NetworkClient(80, clients.pages)
_PGBENCH = NetworkClient(5432, clients.selects)
_MIXED = NetworkClient(80, clients.tasks)
SCENARIOS = {scenario.name: scenario for scenario in _all_scenarios()}
