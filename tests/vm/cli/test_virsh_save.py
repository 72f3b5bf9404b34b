# SPDX-License-Identifier: LGPL-2.1-or-later
"""virsh's own commands, with Halite images, against an unpatched libvirtd."""

import json
import re
import signal
import time
from pathlib import Path

import pytest

from workloads import disks, host
from workloads.domains import SyntheticDomain, disk_xml, with_properties
from workloads.libvirtd import QEMU_USER, child_of
from workloads.synthetic import Workload

# Slow enough to be caught in the middle of a save.
SLOW_SAVE = "codec=zstd,level=19"


def restore_with(virt, path, properties):
    edited = path.with_suffix(".xml")
    edited.write_text(with_properties(virt.virsh("save-image-dumpxml", path), properties))
    virt.virsh("restore", path, "--xml", edited)


def round_trip_every_command(domain, check):
    """check() must prove the guest whole, and change it, so that no stale image can pass."""
    virt, path = domain.libvirtd, domain.directory / "saved"

    def check_restored():
        assert domain.state() == "running"
        restore = domain.status()["restore"]
        assert (restore["mode"], restore["engine"]) == ("lazy", "daemon"), restore
        check()

    domain.virsh("save", path)
    assert domain.state() == "shut off"
    virt.halite("verify", path)
    xml = virt.virsh("save-image-dumpxml", path)
    edited = domain.directory / "edited.xml"
    edited.write_text(xml.replace("</name>", "</name><title>edited</title>", 1))
    virt.virsh("save-image-define", path, edited)
    virt.virsh("restore", path)
    assert domain.virsh("desc", "--title") == "edited"
    check_restored()

    domain.virsh("managedsave")
    virt.halite("verify", f"/var/lib/libvirt/qemu/save/{domain.name}.save")
    domain.virsh("start")
    check_restored()

    # The snapshot's memory goes with the disk that it froze, so copy that and let the guest go.
    domain.virsh("suspend")
    frozen = domain.disk()
    domain.virsh("snapshot-create-as", "--memspec", f"{path}.snapshot", "--no-metadata")
    assert domain.disk() != frozen
    virt.halite("verify", f"{path}.snapshot")
    domain.virsh("resume")
    check(change=False)
    domain.virsh("destroy")
    virt.virsh("restore", f"{path}.snapshot", "--running")
    assert domain.disk() == frozen
    check_restored()


def test_every_command_round_trips_the_bare_metal_guest(new_domain, accel):
    domain = new_domain()
    domain.define(accel, devices=disk_xml(domain.new_disk("disk.qcow2"))).enable().start()
    accesses = domain.guest.touch(1000)

    def check(change=True):
        nonlocal accesses
        assert domain.guest.check() == accesses
        if change:
            accesses = domain.guest.touch(1000)

    round_trip_every_command(domain, check)


def test_every_command_round_trips_debian(debian_domain):
    guest = debian_domain.guest
    renew = "head -c 1M /dev/urandom | tee /run/data >/var/data; sync /var/data; md5sum </run/data"
    digest = guest.run(renew)

    def check(change=True):
        nonlocal digest
        read = "md5sum </run/data; dd if=/var/data iflag=direct bs=1M status=none | md5sum"
        assert guest.run(read) == digest * 2
        assert guest.sql("select count(*) from pgbench_branches") == "20"
        if change:
            digest = guest.run(renew)

    round_trip_every_command(debian_domain, check)


def test_restore_returns_before_memory_is_read_with_qemu_confined(virt, domain):
    path = domain.directory / "saved"
    domain.virsh("save", path)
    restore_with(virt, path, "x-fill=off")
    assert domain.state() == "running"
    domain.guest.ping()
    restore = domain.status()["restore"]
    assert restore["status"] == "active" and restore["leased"]
    assert restore["read-bytes"] < restore["total-bytes"] / 4
    assert "restore: active, lazy" in virt.halite("status")

    pid = virt.inside(f"/run/libvirt/qemu/{domain.name}.pid").read_text()
    process = virt.inside(f"/proc/{pid}")
    assert process.owner() == QEMU_USER
    assert "Seccomp:\t2" in (process / "status").read_text()
    domain.guest.check()


def test_paused_domain_comes_back_paused(virt, domain):
    path = domain.directory / "saved"
    domain.virsh("suspend")
    domain.virsh("save", path)
    virt.virsh("restore", path)
    assert domain.state() == "paused"
    domain.virsh("managedsave")
    domain.virsh("start")
    assert domain.state() == "paused"
    domain.virsh("resume")
    domain.guest.check()


def slow_domain(new_domain, accel):
    workload = Workload(fill_mib=256, compressible=10, idle=True)
    return new_domain().define(accel, workload, memory_mib=320).enable(SLOW_SAVE).start()


def wait_for_progress(domain):
    def partly_done():
        job = domain.virsh("domjobinfo", "--rawstats")
        sizes = dict(re.findall(r"memory_(\w+): (\d+)", job))
        return 0 < int(sizes.get("remaining", 0)) < int(sizes.get("total", 0))

    host.wait_for(partly_done, "the save to make progress")


def test_save_shows_progress_and_can_be_aborted(virt, new_domain, best_accel):
    domain = slow_domain(new_domain, best_accel)
    path = domain.directory / "saved"
    save = virt.spawn("virsh", "save", "--verbose", domain.name, path)
    wait_for_progress(domain)
    assert "save: active" in domain.halite("status")
    assert re.search(r"Save: \[ *\d+(\.\d+)? %\]", save.stdout.readline() + save.stdout.readline())
    domain.virsh("domjobabort")
    assert "cancel" in save.communicate()[0] and save.returncode != 0
    assert domain.state() == "running" and not path.exists()
    domain.guest.check()


def test_interrupted_halite_save_keeps_the_domain_and_the_old_file(virt, new_domain, best_accel):
    domain = slow_domain(new_domain, best_accel)
    path = domain.directory / "saved"
    path.write_text("old")
    save = virt.spawn("halite", "save", "--force", "--trace-ms=0", domain.name, path)
    wait_for_progress(domain)
    host.run("kill", f"-{signal.SIGINT:d}", str(child_of(save)))
    save.communicate()
    assert save.returncode == 1
    assert domain.state() == "running"
    assert list(domain.directory.glob("saved*")) == [path] and path.read_text() == "old"
    domain.guest.check()


@pytest.mark.parametrize(
    ("profile", "cycles"),
    [
        pytest.param(disks.HDD, 3, id="hdd-3"),
        pytest.param(disks.HDD, 20, id="hdd-20", marks=pytest.mark.slow),
        pytest.param(disks.NATIVE, 20, id="native-20", marks=pytest.mark.slow),
    ],
)
def test_saving_over_the_file_being_restored(
    make_libvirtd, save_format, best_accel, profile, cycles
):
    if problem := disks.missing():
        pytest.skip(f"needs {problem}")
    lease_timeout_s = int(Path("/proc/sys/fs/lease-break-time").read_text())
    conf = {"save_image_format": save_format}
    with (
        disks.slow_disk(profile) as disk,
        make_libvirtd(qemu_conf=conf, prefix=disk.prefix) as virt,
    ):
        workload = Workload(fill_mib=96, idle=True)
        domain = SyntheticDomain(virt).define(best_accel, workload).enable().start()
        path = disk.directory / "saved"
        accesses = domain.guest.touch(5000)
        domain.virsh("save", path)
        for _ in range(cycles):
            disks.evict(path)
            began = time.monotonic()
            virt.virsh(f"restore {path}; save {domain.name} {path}")
            assert time.monotonic() - began < lease_timeout_s
            assert domain.state() == "shut off"
        virt.virsh("restore", path)
        assert domain.status()["restore"]["mode"] == "lazy"
        assert domain.guest.check() == accesses


def test_saving_over_a_file_of_which_nothing_has_been_read(virt, domain):
    path = domain.directory / "saved"
    accesses = domain.guest.touch(1000)
    domain.virsh("save", path)
    restore_with(virt, path, "x-fill=off")
    domain.virsh("save", path)
    virt.virsh("restore", path)
    assert domain.guest.check() == accesses


def test_bypass_cache(virt, domain):
    path = domain.directory / "saved"
    domain.virsh("save", path, "--bypass-cache")
    virt.halite("verify", path)
    virt.virsh("restore", path, "--bypass-cache")
    assert domain.status()["restore"]["status"] in ("active", "completed")
    domain.guest.check()


@pytest.mark.parametrize(
    "compressor",
    ["gzip", *(pytest.param(name, marks=pytest.mark.slow) for name in ("lzop", "bzip2", "xz"))],
)
def test_compressed_save_image_format(virt, save_format, domain, compressor):
    path = domain.directory / "saved"
    virt.start_libvirtd({"save_image_format": compressor})
    try:
        doctor = virt.run("halite", "doctor", domain.name, check=False)
        domain.virsh("save", path)
    finally:
        virt.start_libvirtd({"save_image_format": save_format})
    assert doctor.returncode == 1 and 'set save_image_format = "raw"' in doctor.stdout
    assert "Checkpoints will be lazy. Restores will not be lazy." in doctor.stdout
    virt.halite("verify", path)
    virt.virsh("restore", path)
    assert domain.status()["restore"]["mode"] == "eager"
    domain.guest.check()


def test_files_from_before_enable_and_disable_still_restore(
    virt, save_format, new_domain, best_accel
):
    if save_format == "sparse":
        pytest.skip("needs a distribution's QEMU that has mapped-ram")
    domain = new_domain().define(best_accel).start()
    stock, ours = domain.directory / "stock", domain.directory / "ours"
    accesses = domain.guest.touch(1000)
    domain.virsh("save", stock)
    domain.enable()
    virt.virsh("restore", stock)
    assert domain.guest.check() == accesses

    # The way to move a running guest to Halite without a reboot.
    domain.virsh("save", stock)
    (domain.directory / "xml").write_text(domain.definition())
    virt.virsh("restore", stock, "--xml", domain.directory / "xml")
    domain.virsh("save", ours)
    virt.halite("verify", ours)
    domain.halite("disable")
    virt.halite("restore", ours)
    assert domain.guest.check() == accesses


def test_damaged_file_is_refused_with_its_cause(virt, domain):
    path = domain.directory / "saved"
    domain.virsh("save", path)
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    done = virt.run("virsh", "restore", path, check=False)
    assert done.returncode != 0 and "halite" in done.stderr.lower()
    assert domain.state() == "shut off"
    path.write_bytes(whole)
    virt.virsh("restore", path)
    domain.guest.check()


def trace_length(virt, path):
    return json.loads(virt.halite("inspect", "--json", path))["trace"]["touches"]


def test_halite_save_and_trace_give_access_order(virt, domain, refused):
    path = domain.directory / "saved"
    domain.virsh("save", path)
    assert trace_length(virt, path) == 0
    restore_with(virt, path, "record-ms=0")
    domain.guest.run()
    refused("save", domain.name, path, says="--force")
    domain.halite("save", path, "--force", "--trace-ms", 300)
    assert domain.state() == "shut off" and trace_length(virt, path) > 0
    assert path.stat().st_mode & 0o777 == 0o600
    virt.halite("restore", "--paused", path)
    refused("trace", domain.name, says="virsh resume")
    refused("restore", "--force", path, says="not a checkpoint")
    domain.virsh("resume")
    domain.guest.check()

    domain.virsh("destroy")
    domain.start().guest.run()
    assert "touched" in domain.halite("trace", "--trace-ms", 300)
    domain.virsh("save", path)
    assert trace_length(virt, path) > 0


def check_self_training(domain, work):
    virt = domain.libvirtd
    first, trained, physical = (domain.directory / name for name in ("first", "next", "physical"))
    domain.virsh("save", first)
    assert trace_length(virt, first) == 0
    restore_with(virt, first, "record-ms=60000")
    work()
    domain.virsh("save", trained)
    assert trace_length(virt, trained) > 0
    assert "access" in virt.halite("inspect", trained)
    virt.halite("convert", "--order", "physical", trained, physical)
    disks_then = {disk: disk.read_bytes() for disk in domain.directory.glob("*.qcow2")}

    def blocks_needed(path):
        for disk, contents in disks_then.items():
            disk.write_bytes(contents)
        xml = virt.virsh("save-image-dumpxml", path).replace(",record-ms=60000", "")
        held = path.with_suffix(".xml")
        held.write_text(with_properties(xml, "x-fill=off,x-readahead=off,record-ms=0"))
        virt.virsh("restore", path, "--xml", held)
        work()
        count = domain.status()["restore"]["demand-blocks"]
        domain.virsh("destroy")
        return count

    counts = blocks_needed(trained), blocks_needed(physical)
    print("blocks needed in access order and in physical order:", counts)
    assert 0 < counts[0] <= 0.6 * counts[1]


def test_plain_saves_train_themselves(new_domain, best_accel):
    workload = Workload(fill_mib=64, working_mib=8, idle=True)
    domain = new_domain().define(best_accel, workload).enable().start()
    check_self_training(domain, lambda: domain.guest.touch(2048))


@pytest.mark.slow
def test_plain_saves_of_debian_train_themselves(debian_domain):
    def work():
        debian_domain.guest.sql("select count(*) from pgbench_accounts where aid < 20000")

    work()
    check_self_training(debian_domain, work)
