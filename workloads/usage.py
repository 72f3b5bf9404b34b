# SPDX-License-Identifier: LGPL-2.1-or-later
"""What a process holds, and what the host has spent, from /proc."""

import contextlib
import mmap
import os
import re
from pathlib import Path

from workloads import host
from workloads.qmp import Json
from workloads.vm import VM

_MADV_COLLAPSE = 25


def memory_bytes(pid: int, field: str) -> int:
    """A total of smaps, such as Anonymous, AnonHugePages or Swap."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return 1024 * int(re.findall(rf"^{field}:\s+(\d+) kB", rollup, re.MULTILINE)[0])


def open_files(pid: int) -> list[str]:
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return sorted(targets)


def thread_names(pid: int) -> list[str]:
    names = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append((task / "comm").read_text().strip())
    return sorted(names)


def mappings(pid: int) -> list[range]:
    spans = re.findall(r"^(\w+)-(\w+) ", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def mapped_files(pid: int) -> set[str]:
    return set(re.findall(r" (/.*)", Path(f"/proc/{pid}/maps").read_text()))


def mappings_in(pid: int, start: int, size: int) -> list[dict[str, str]]:
    """The fields of smaps for each mapping that starts in this range."""
    _, *parts = re.split(r"(?m)^([0-9a-f]+)-.*\n", Path(f"/proc/{pid}/smaps").read_text())
    return [
        dict(re.findall(r"(\w+):\s*(.*)", fields))
        for address, fields in zip(parts[::2], parts[1::2], strict=True)
        if 0 <= int(address, 16) - start < size
    ]


def ram_address(vm: VM) -> int:
    """Where QEMU has mapped the guest's first RAM block."""
    return int(vm.qmp.human("gpa2hva 0x100000").split()[-1], 16) - host.MIB


def resident_pages(vm: VM) -> set[int]:
    """The offsets of the pages of that block that are present. Touches none of them."""
    with open(f"/proc/{vm.pid}/pagemap", "rb", buffering=0) as pagemap:
        raw = os.pread(pagemap.fileno(), vm.config.memory_mib * 256 * 8, ram_address(vm) // 512)
    return {4096 * page for page, entry in enumerate(memoryview(raw).cast("Q")) if entry >> 63}


def host_cpu_s() -> float:
    """Processor time since boot, of every process and of the kernel. Stolen time is not in it."""
    with open("/proc/stat") as stat:
        user, nice, system, _idle, _wait, irq, softirq = map(int, stat.readline().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def is_ordinary(vm: VM) -> bool:
    """Whether Halite has nothing left to do for this guest. Raises an error if it has failed."""
    info = vm.query()
    for job in ("save", "restore"):
        if info[job]["status"] == "failed":
            raise RuntimeError(f"the {job} failed: {info[job].get('cause')}")
    return _is_idle(info)


def wait_ordinary(vm: VM, timeout: float = host.TIMEOUT_S) -> None:
    if vm.config.halite is not None:
        host.wait_for(lambda: is_ordinary(vm), "Halite to finish", timeout, interval=0.05)


def _is_idle(info: Json) -> bool:
    busy = "active" in (info["save"]["status"], info["restore"]["status"])
    return not busy and not info["collapsing"]


def settle(vm: VM) -> None:
    """Wait until Halite has nothing more to do in this QEMU."""
    host.wait_for(lambda: _is_idle(vm.query()), "Halite to be idle")


def can_collapse() -> bool:
    """Whether the kernel has MADV_COLLAPSE."""
    with mmap.mmap(-1, 4096) as page:
        try:
            page.madvise(_MADV_COLLAPSE, 0, 0)
        except OSError:
            return False
    return True
