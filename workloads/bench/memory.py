# SPDX-License-Identifier: LGPL-2.1-or-later
"""How much memory a process has, from /proc."""

import re
from dataclasses import dataclass
from pathlib import Path

from workloads import host
from workloads.vm import VM


@dataclass(frozen=True)
class Usage:
    outside_guest_mib: float
    guest_huge_mib: float


def status_mib(pid: int, name: str) -> float:
    """A size from /proc/PID/status; 0 once the process has gone."""
    try:
        found = re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)
    except OSError:
        return 0
    return int(found[1]) / 1024 if found else 0


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def guest_ram(vm: VM) -> range:
    """The addresses of the guest's main RAM block in QEMU."""
    start = int(vm.qmp.human(f"gpa2hva {host.MIB}").split()[-1], 16) - host.MIB
    return range(start, start + vm.config.memory_mib * host.MIB)


def usage(pid: int, ram: range) -> Usage:
    """Walks the process's page tables, which slows it: not for use while timing."""
    outside_kib = huge_kib = 0
    in_guest = False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        name, value, *_ = (*line.split(), "")
        if not name.endswith(":"):
            in_guest = int(name.partition("-")[0], 16) in ram
        elif name == "Rss:" and not in_guest:
            outside_kib += int(value)
        elif name == "AnonHugePages:" and in_guest:
            huge_kib += int(value)
    return Usage(outside_kib / 1024, huge_kib / 1024)
