# SPDX-License-Identifier: LGPL-2.1-or-later
"""What an operator sees and can do, under libvirt, when a save's storage fails or is shared."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from workloads import host
from workloads.domains import SyntheticDomain
from workloads.synthetic import Workload


@pytest.fixture
def virt(disk, make_libvirtd):
    """Made after the disk, so that its namespace has that."""
    with make_libvirtd(qemu_conf={"dynamic_ownership": 0}) as daemon:
        try:
            yield daemon
        finally:
            disk.heal()


@pytest.fixture
def waiting(virt, disk, best_accel):
    """A domain whose guest waits for its image, with QEMU's monitor; and a copy of that image."""
    domain = SyntheticDomain(virt).define(best_accel, Workload(fill_mib=32, idle=True))
    domain.enable("x-fill=off,retry-ms=50,record-ms=0").start()
    copy = domain.directory / "copy"
    domain.virsh("save", copy)
    shutil.copy(copy, disk.backing / "saved")
    virt.virsh("restore", disk.path / "saved")
    disk.inject("read", "fail")
    dump = {"val": 0, "size": 64 * host.MIB, "filename": "/dev/null"}
    with ThreadPoolExecutor() as pool:
        pool.submit(virt.qmp, domain.name, "pmemsave", dump)
        host.wait_for(lambda: disk.hits > 15, "reads to fail for a second or two")
        yield domain, copy
        disk.heal()


def wait_for_status(virt, *options):
    def failed():
        done = virt.run("halite", "status", *options, check=False)
        return done.returncode == 1 and "waiting" in done.stdout and done.stdout

    return host.wait_for(failed, "halite status to tell")


def test_status_gives_the_cause_and_recover_ends_the_wait(virt, waiting):
    domain, copy = waiting
    said = wait_for_status(virt)
    assert "Input/output error" in said and "halite recover" in said
    (entry,) = json.loads(wait_for_status(virt, "--json", domain.name))["domains"]
    assert (entry["restore"]["status"], entry["name"]) == ("failed", domain.name)

    assert "has all its memory" in domain.halite("recover", copy)
    domain.guest.check()
    assert "restore: completed" in virt.halite("status")
    # A script finds the same members either way.
    later = domain.status()
    assert (entry.keys(), entry["save"]) == (later.keys(), later["save"])
    assert entry["restore"].keys() - {"cause", "waiting"} == later["restore"].keys() - {"reason"}


def test_waiting_domain_can_be_destroyed(virt, waiting):
    domain, _ = waiting
    wait_for_status(virt)
    domain.virsh("destroy")
    assert domain.state() == "shut off"


def test_doctor_agrees_with_a_restore_from_shared_storage(virt, disk):
    def examine():
        result = json.loads(virt.run("halite", "doctor", "--json", check=False).stdout)
        (check,) = [check for check in result["checks"] if check["check"] == "writers"]
        return result["lazy-restore"], check["detail"]

    virt.run("mount", "--bind", disk.path, "/var/lib/libvirt/qemu/save")
    lazy, detail = examine()
    assert lazy and "is on FUSE: no other host" in detail
    virt.stop("halited")
    lazy, detail = examine()
    assert not lazy and "without halited" in detail
