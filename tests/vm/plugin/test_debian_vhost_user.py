# SPDX-License-Identifier: LGPL-2.1-or-later
"""A Debian guest does checked I/O through a vhost-user back end, and is restored many times."""

import contextlib
import hashlib
import shutil

import pytest
from accelerators import debian_accel

from workloads import host, vhost_user, without
from workloads.debian import DebianVM
from workloads.vhost_user import CheckedIo, StorageDaemon, Virtiofsd
from workloads.vm import Config

pytestmark = pytest.mark.slow

MEMORY_MIB, CYCLES = 512, 20


def survives(new_back_end, prepare, target, stored, backing, halited, directory):
    """Each cycle has a new QEMU and a new back end. Every third kills halited's worker."""
    image, io, base = directory / "image", CheckedIo(target), None
    for cycle in range(CYCLES + 1):
        with new_back_end(cycle) as back_end, contextlib.ExitStack() as stack:
            # Without the fill, the back end has all the longer to come upon what is not in yet.
            options = {"daemon": halited.socket, "record-ms": 200, "x-fill": cycle % 2 == 0}
            machine = {"memory_mib": MEMORY_MIB, "backing": backing, "args": back_end.device_args()}
            config = Config(accel=debian_accel(), halite=options, **machine)
            vm = stack.enter_context(DebianVM(config, base))
            stack.callback(lambda vm=vm, it=back_end: print(vm.stderr, it.stderr, vm.console()))
            if cycle:
                assert vm.restore(image).query()["restore"]["mode"] == "lazy"
            else:
                vm.boot().guest.run(prepare)
                io.start(vm.guest.run)
            if cycle % 3 == 0:
                halited.kill_workers()
            io.goes_on(vm.guest.run)
            if cycle % 5 == 0:
                assert vm.save(image)["mode"] == "stopped"
                io.goes_on(vm.guest.run)
            if cycle == CYCLES:
                assert io.finish(vm.guest.run) == hashlib.sha256(stored.read_bytes()).hexdigest()
                vm.fetch_page(7)
                return
            vm.stop()
            vm.migrate(image)
            base = vm.freeze_disk(directory / f"disk{cycle}.qcow2")


@pytest.mark.parametrize("backing", ["memfd", "hugetlb-shared"])
def test_twenty_cycles_on_vhost_user_blk(halite_qemu, halited, pool, backing, tmp_path):
    if not shutil.which(vhost_user.PROGRAM):
        pytest.skip(f"needs {vhost_user.PROGRAM}")
    if "hugetlb" in backing:
        pool(MEMORY_MIB)
    disk = tmp_path / "disk"
    disk.write_bytes(bytes(4 * host.MIB))

    def new_back_end(cycle):
        """Some cannot report faults, and are held back instead."""
        return StorageDaemon(disk, without.prefix("userfaultfd") if cycle % 4 == 3 else ())

    survives(new_back_end, "test -b /dev/vdb", "/dev/vdb", disk, backing, halited, tmp_path)


def test_twenty_cycles_on_virtiofs(root, halite_qemu, halited, tmp_path):
    if not Virtiofsd.can_migrate():
        pytest.skip("needs a virtiofsd that can migrate, such as Debian 13's")
    (files := tmp_path / "files").mkdir()
    mount = "modprobe virtiofs && mount -t virtiofs files /mnt"
    survives(
        lambda _: Virtiofsd(files), mount, "/mnt/data", files / "data", "memfd", halited, tmp_path
    )
