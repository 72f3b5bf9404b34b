# SPDX-License-Identifier: LGPL-2.1-or-later
"""The pause of a lazy save, for a guest that has touched much memory.

As a program, it prints that with mem-merge on and off. It needs only Python's own library, so that
it runs inside a test host.
"""

import argparse
import dataclasses
import platform

from workloads import host
from workloads.halited import Halited
from workloads.synthetic import SyntheticVM, Workload
from workloads.vm import Config


def guest_with(touched_mib: int) -> tuple[int, Workload]:
    """The RAM and workload of a guest that writes to this much, and then reads a part of it."""
    workload = Workload(fill_mib=touched_mib, working_mib=64, compressible=100, rewrite=False)
    return touched_mib + touched_mib // 128 + 32, workload


def first_pause_s(vm: SyntheticVM, timeout: float = host.TIMEOUT_S) -> float:
    """Boot the guest and begin its first save. That is left under way, as the pause is over."""
    vm.boot(timeout).guest.run()
    vm.guest.wait_progress(timeout=timeout)
    vm.begin_save(vm.directory / "image", trace_ms=None)
    if (save := vm.query()["save"])["mode"] != "lazy":
        raise RuntimeError(f"the save is not lazy: {save.get('reason')}")
    return vm.last_pause_s()


def measure_s(config: Config, workload: Workload) -> float:
    """QEMU is killed in mid-save, which without halited can hang the kernel."""
    with Halited() as daemon:
        config = dataclasses.replace(config, halite={"daemon": daemon.socket})
        with SyntheticVM(config, workload) as vm:
            pause_s = first_pause_s(vm, host.TIMEOUT_S + workload.fill_mib)
            vm.qmp("halite-probe")  # Its answer shows that halited has taken the earlier call.
            host.wait_for(lambda: not daemon.workers(), "the userfaultfd holder to start")
            return pause_s


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m workloads.pause", description=__doc__)
    parser.add_argument("--accel", choices=("kvm", "tcg"), default="kvm")
    parser.add_argument("touched_mib", type=int, nargs="+", metavar="MIB", help="memory to touch")
    options = parser.parse_args()
    host.unwind_on_signals()
    for touched_mib in options.touched_mib:
        memory_mib, workload = guest_with(touched_mib)
        for merge in ("on", "off"):
            args = ["-machine", f"mem-merge={merge}"]
            config = Config(accel=options.accel, memory_mib=memory_mib, args=args)
            pause_ms = 1000 * measure_s(config, workload)
            where = f"Linux {platform.release()}, {options.accel}, {touched_mib} MiB touched"
            print(f"{where}, mem-merge={merge}: paused for {pause_ms:.1f} ms", flush=True)


if __name__ == "__main__":
    main()
