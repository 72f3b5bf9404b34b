# SPDX-License-Identifier: LGPL-2.1-or-later
"""Kills QEMU, again and again, while KVM's workers wait for pages of a lazy restore.

That can hang a kernel; restore-daemon/halited/uffd-holder.h says how. It needs only Python's own
library, so that it runs inside a test host.
"""

import argparse
import contextlib
import signal
import tempfile
from pathlib import Path

from workloads import host
from workloads.halited import Halited
from workloads.soak import require, send
from workloads.synthetic import SyntheticVM, Workload
from workloads.vm import Config

MEMORY_MIB = 32
WORKLOAD = Workload(fill_mib=16, idle=True)


def kvm_workers() -> int:
    """How many of the kernel's threads are taking a fault for a guest. Only root can tell."""
    count = 0
    for pid in host.pids():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().startswith("kworker"):
                count += "async_pf_execute" in Path(f"/proc/{pid}/stack").read_text()
    return count


def kvm_users() -> int:
    """Each VM holds a reference to the vendor's module until the kernel has freed all of it."""
    return sum(int(path.read_text()) for path in Path("/sys/module").glob("kvm_*/refcnt"))


def kill_in_mid_fault(daemon: Halited, image: Path) -> None:
    options = {"x-fill": False, "record-ms": 0, "daemon-timeout-ms": 3_600_000}
    config = Config(accel="kvm", memory_mib=MEMORY_MIB, halite={"daemon": daemon.socket, **options})
    users = kvm_users()
    with SyntheticVM(config, WORKLOAD) as vm:
        worker = vm.restore(image).query()["restore"]["worker-pid"]
        vm.guest.ping()
        host.wait_for(lambda: daemon.workers() == [worker], "the userfaultfd holder to start")
        send(worker, signal.SIGSTOP)
        with contextlib.suppress(TimeoutError):
            vm.guest.command("check", timeout=1)
        host.wait_for(kvm_workers, "KVM to wait for a page")
        require(kvm_users() > users, "KVM is not a module, so its VMs cannot be counted")
    host.wait_for(lambda: kvm_users() <= users, "the kernel to free the VM")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m workloads.killed", description=__doc__)
    parser.add_argument("rounds", type=int)
    rounds = parser.parse_args().rounds
    host.unwind_on_signals()
    with Halited() as daemon, tempfile.TemporaryDirectory(prefix="halite-") as directory:
        image = Path(directory) / "image"
        with SyntheticVM(Config(accel="kvm", memory_mib=MEMORY_MIB), WORKLOAD) as source:
            source.boot().save(image)
        for _ in range(rounds):
            kill_in_mid_fault(daemon, image)
    print(f"{rounds} guests were killed in mid-fault, and freed")


if __name__ == "__main__":
    main()
