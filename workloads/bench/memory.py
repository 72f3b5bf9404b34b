# SPDX-License-Identifier: LGPL-2.1-or-later
"""How much memory a process or the host has, from /proc."""

import re
from dataclasses import dataclass
from pathlib import Path

from workloads import host
from workloads.vm import VM


@dataclass(frozen=True)
class Usage:
    total_mib: float
    guest_mib: float
    guest_huge_mib: float


def _total_mib(path: str, names: str) -> float:
    with open(path) as file:
        return sum(map(int, re.findall(rf"\n(?:{names}):\s+(\d+)", file.read()))) / 1024


def available_mib() -> float:
    return _total_mib("/proc/meminfo", "MemAvailable")


def in_use_mib() -> float:
    return _total_mib("/proc/meminfo", "AnonPages|Cached")


def status_mib(pid: int, name: str) -> float:
    """A size from /proc/PID/status; 0 once the process has gone."""
    try:
        return _total_mib(f"/proc/{pid}/status", name)
    except OSError:
        return 0


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def guest_ram(vm: VM) -> range:
    """The addresses of the guest's main RAM block in QEMU."""
    start = int(vm.qmp.human(f"gpa2hva {host.MIB}").split()[-1], 16) - host.MIB
    return range(start, start + vm.config.memory_mib * host.MIB)


def usage(pid: int, ram: range) -> Usage:
    """Walks the process's page tables, which slows it: not for use while timing."""
    total_kib = guest_kib = huge_kib = 0
    in_guest = False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        name, value, *_ = (*line.split(), "")
        if not name.endswith(":"):
            in_guest = int(name.partition("-")[0], 16) in ram
        elif name == "Rss:":
            total_kib += int(value)
            guest_kib += int(value) * in_guest
        elif name == "AnonHugePages:" and in_guest:
            huge_kib += int(value)
    return Usage(total_kib / 1024, guest_kib / 1024, huge_kib / 1024)
