# SPDX-License-Identifier: LGPL-2.1-or-later
"""A lazy save of a guest that writes throughout, and a lazy restore in which halited is killed.

It needs only Python's own library, so that it runs inside a test host.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

from workloads import host
from workloads.halited import Halited
from workloads.held_save import HeldSave
from workloads.soak import require
from workloads.synthetic import SyntheticVM, Workload
from workloads.vm import BACKINGS, Config

MEMORY_MIB = 16
WORKLOAD = Workload(fill_mib=8)


def save(config: Config, image: Path) -> str:
    """Every page is rewritten before the save may end. Returns the digest of the instant."""
    with SyntheticVM(config, WORKLOAD) as vm:
        vm.boot().guest.wait_progress(64)
        vm.stop()
        digest = vm.digest()
        with HeldSave(vm, image) as held:
            vm.cont()
            vm.guest.wait_progress(WORKLOAD.fill_mib * 256 // config.cpus)
            info = held.finish()
        require(info["mode"] == "lazy" and info["faults"], f"the save was not lazy: {info}")
        vm.guest.check()
    return digest


def restore(config: Config, image: Path, digest: str | None) -> None:
    """With a digest, QEMU reads the memory that halited left. Without one, the guest does."""
    engine = "qemu" if "hugetlb" in config.backing else "daemon"
    with Halited() as daemon:
        # Only faults read the image, so the restore lasts. Emulation can starve a worker.
        options = {"x-fill": False, "record-ms": 0, "daemon-timeout-ms": 60_000}
        config = dataclasses.replace(config, halite={"daemon": daemon.socket, **options})
        with SyntheticVM(config, WORKLOAD) as vm:
            vm.restore(image, run=False).read_memory(MEMORY_MIB * host.MIB // 2, 2 * host.MIB)
            info = vm.query()["restore"]
            outcome = (info["status"], info["mode"], info["engine"], info["guarded"])
            require(outcome == ("active", "lazy", engine, True), f"the restore is amiss: {info}")
            daemon.kill_workers()
            daemon.kill()
            require(not digest or vm.digest() == digest, "the restored memory has wrong bytes")
            vm.cont()
            vm.guest.check()
            vm.save(Path(os.devnull), via="fd")  # Finishes the restore.
            vm.wait_restore()
            vm.guest.check()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python3 -m workloads.round_trip", description=__doc__)
    parser.add_argument("--accel", choices=("kvm", "tcg"), default="kvm")
    parser.add_argument("backings", choices=BACKINGS, nargs="+", help="the kinds of RAM")
    options = parser.parse_args(argv)
    for backing in options.backings:
        config = Config(accel=options.accel, memory_mib=MEMORY_MIB, backing=backing)
        with tempfile.TemporaryDirectory(prefix="halite-") as directory:
            image = Path(directory) / "image"
            restore(config, image, save(config, image))
            restore(config, image, None)
        print(f"{backing} under {options.accel}: no wrong byte", flush=True)


if __name__ == "__main__":
    host.unwind_on_signals()
    main(sys.argv[1:])
