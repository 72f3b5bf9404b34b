# SPDX-License-Identifier: LGPL-2.1-or-later
"""Domains on shared memory, on hugetlb pages and with virtiofs, as libvirt sets them up."""

import json

import pytest
from host_steps import assert_restored_lazily, checkpoint, run_workload

from workloads.realhost import package
from workloads.vhost_user import CheckedIo

MEMFD = "<source type='memfd'/><access mode='shared'/>"
VIRTIOFS = (
    "<filesystem type='mount' accessmode='passthrough'><driver type='virtiofs'/>"
    "<source dir='/srv/files'/><target dir='files'/></filesystem>"
)
CYCLES = 20


def with_memory(guest, backing, devices=""):
    guest.define().halite("enable")
    xml = guest.virsh("dumpxml").replace(
        "<vcpu ", f"<memoryBacking>{backing}</memoryBacking><vcpu "
    )
    guest.redefine(xml.replace("</devices>", f"{devices}</devices>"))
    return guest


def doctor(guest):
    return json.loads(guest.machine.attempt(f"halite doctor --json {guest.name}").stdout)


@pytest.fixture
def exact_pool(machine):
    """Just the guest's 128 MiB."""
    try:
        machine.run(
            "sysctl vm.nr_hugepages=64\n"
            "grep -qx 64 /proc/sys/vm/nr_hugepages ||"
            " { sync; sysctl vm.drop_caches=3 vm.compact_memory=1 vm.nr_hugepages=64; }\n"
            "grep -x 64 /proc/sys/vm/nr_hugepages"
        )
        yield
    finally:
        machine.run("sysctl vm.nr_hugepages=0")


def test_each_kind_round_trips_under_kvm_with_the_daemon_killed(exact_pool, machine):
    kinds = ("memfd", "tmpfs", "hugetlb", "hugetlb-shared")
    output = run_workload(machine, "round_trip", "--accel", "kvm", *kinds, timeout=1800)
    assert output.splitlines() == [f"{kind} under kvm: no wrong byte" for kind in kinds]


@pytest.mark.parametrize(
    ("backing", "engine"),
    [(MEMFD, "daemon"), ("<hugepages/>", "qemu")],
    ids=["memfd", "hugetlb"],
)
def test_a_checkpoint_and_a_save_are_lazy(exact_pool, new_guest, backing, engine):
    guest = with_memory(new_guest("backed"), backing).start()
    guest.halite("doctor")
    digest = guest.scribble()
    checkpoint(guest, f"{guest.directory}/backed.checkpoint")
    assert guest.scribble() != digest
    guest.run(f"halite restore --force {guest.directory}/backed.checkpoint")
    assert_restored_lazily(guest, digest, engine)

    digest = guest.scribble()
    guest.virsh("managedsave")
    guest.virsh("start")
    assert_restored_lazily(guest, digest, engine)


def test_virtiofs_survives_twenty_cycles_or_doctor_says_why_not(machine, new_guest):
    if machine.release != "debian12":
        package.install_from_debian(machine, "virtiofsd")
    machine.run("rm -rf /srv/files; mkdir /srv/files")
    guest = with_memory(new_guest("files"), MEMFD, VIRTIOFS)
    if machine.release == "debian12":
        assert "libvirt before 10.5 cannot save a virtiofs" in json.dumps(doctor(guest))
        return

    for report in (doctor(guest), doctor(guest.start())):
        assert (report["lazy-save"], report["lazy-restore"]) == (False, True), report
    io = CheckedIo("/mnt/data")
    guest.shell("busybox mount -t virtiofs files /mnt")
    io.start(guest.shell)
    digest = guest.digest()
    for _ in range(CYCLES):
        guest.run(f"virsh managedsave {guest.name}; virsh start {guest.name}")
        io.goes_on(guest.shell, rounds=2)
        assert guest.status()["restore"]["mode"] == "lazy"
    assert io.finish(guest.shell) == machine.run("sha256sum /srv/files/data").split()[0]
    # Nothing rewrites that memory, so a wrong byte from any cycle is still there.
    assert_restored_lazily(guest, digest)
