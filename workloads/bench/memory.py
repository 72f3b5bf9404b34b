# SPDX-License-Identifier: LGPL-2.1-or-later
"""How much memory a process or the host has, from /proc."""

import re
from pathlib import Path

from workloads import host, usage
from workloads.vm import VM


def _total_mib(path: str, names: str) -> float:
    return sum(map(int, re.findall(rf"(?m)^(?:{names}):\s+(\d+)", Path(path).read_text()))) / 1024


def host_mib(names: str = "AnonPages|Cached") -> float:
    """A sum of sizes from /proc/meminfo."""
    return _total_mib("/proc/meminfo", names)


def status_mib(pid: int, names: str) -> float:
    """A sum of sizes from /proc/PID/status; 0 once the process has gone."""
    try:
        return _total_mib(f"/proc/{pid}/status", names)
    except OSError:
        return 0


def held_mib(pid: int) -> float:
    """What the host cannot take back from a process without swapping."""
    return _total_mib(f"/proc/{pid}/status", "RssAnon|RssShmem|VmPTE")


def guest_mib(vm: VM, field: str) -> float:
    """A size from smaps, for the guest's RAM. It walks page tables: not for use while timing."""
    parts = usage.mappings_in(vm.pid, usage.ram_address(vm), vm.config.memory_mib * host.MIB)
    return sum(int(part[field].split()[0]) for part in parts) / 1024
