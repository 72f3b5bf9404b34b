# SPDX-License-Identifier: LGPL-2.1-or-later
"""The small guest that faults are tried on, and the checks that it came to no harm."""

import contextlib
import ctypes
import os
import select
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from workloads import host
from workloads.vm import MigrationError

# It waits for a command, then works on the first half of each vCPU's pages.
GUEST = {"memory_mib": 32, "fill_mib": 16, "working_mib": 8, "idle": True}
WORKING_PAGES = 1024

# Properties under which a restore reads only what the guest touches, and so stays under way.
HELD_OPEN = {"x_fill": False, "x_readahead": False}
# Times that no test sits out.
FOREVER_MS = 600_000


@dataclass(frozen=True)
class Block:
    number: int
    offsets: range


@dataclass(frozen=True)
class Specimen:
    """An image of GUEST, which tests must not change."""

    accel: str
    path: Path
    # Blocks that only guest.check() needs, and that share no read with what starts the guest.
    cold_blocks: list[Block]


class Target:
    """A process to send signals to. A pidfd makes sure that they reach no other."""

    def __init__(self, pid):
        self.pid = pid
        self._pidfd = os.pidfd_open(pid)

    def _send(self, number):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    @property
    def gone(self):
        return bool(select.select([self._pidfd], [], [], 0)[0])

    def wait_gone(self):
        host.wait_for(lambda: self.gone, f"process {self.pid} to go")

    def kill(self):
        self._send(signal.SIGKILL)

    def terminate(self):
        self._send(signal.SIGTERM)

    def freeze(self):
        self._send(signal.SIGSTOP)
        host.wait_for(lambda: status_of(self.pid)["State"][0] == "T", "it to stop", interval=0.001)

    def thaw(self):
        self._send(signal.SIGCONT)

    def close(self):
        self.kill()
        os.close(self._pidfd)


@contextlib.contextmanager
def threads_stopped(pid, name):
    """Stops the threads of a process that have that name, and no others."""
    seize, interrupt, detach, any_thread = 0x4206, 0x4207, 17, 0x40000000
    ptrace = ctypes.CDLL(None).ptrace
    tasks = Path(f"/proc/{pid}/task")

    def named():
        return [int(t.name) for t in tasks.iterdir() if (t / "comm").read_text().strip() == name]

    threads = host.wait_for(named, f"a thread named {name}")
    for thread in threads:
        if ptrace(seize, thread, None, None) or ptrace(interrupt, thread, None, None):
            pytest.skip("needs ptrace")
        os.waitpid(thread, any_thread)
    try:
        yield
    finally:
        for thread in threads:
            if ptrace(detach, thread, None, None):
                os.waitpid(thread, any_thread)  # It has been killed.


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def restore_info(vm):
    return vm.query()["restore"]


def wait_takeover(vm):
    """Returns QEMU's reason."""
    host.wait_for(lambda: restore_info(vm)["engine"] == "qemu", "QEMU to take over")
    return restore_info(vm)["reason"]


def assert_runs_on(vm):
    assert vm.status() == "running"
    vm.guest.touch(WORKING_PAGES)
    vm.guest.check()


def assert_dies_of(vm, cause, action):
    """The action makes QEMU exit with 1 and name the cause, before the guest sees a wrong byte."""
    with pytest.raises((ConnectionError, MigrationError)):
        action()
    assert vm.wait_exit() == 1
    assert cause in vm.stderr
    assert "BAD" not in vm.guest.console()
