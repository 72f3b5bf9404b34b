# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite checkpoint and halite restore."""

import hashlib
import os
import re
import signal
from pathlib import Path

import pytest
from virsh_steps import checkpoint, examine, footprint, forget_digests, read_disk, write_disk

from workloads import host, preload
from workloads.domains import disk_xml, with_properties
from workloads.libvirtd import child_of


def test_restore_returns_to_the_instant_any_number_of_times(virt, with_disk, refused):
    domain = with_disk(name="db <'1'> \"é\"", file="my <disk>, 'é'&.qcow2")
    path, frozen = domain.directory / "a b&<'é.sav", domain.disk()
    write_disk(domain, 1)
    accesses = domain.guest.touch(1000)
    result = checkpoint(domain, path)
    assert result["save"]["mode"] == "lazy" and result["pause-us"] > 0
    assert result["disks"] == [
        {"target": "vda", "frozen": str(frozen), "overlay": str(domain.disk())}
    ]
    assert domain.state() == "running" and path.stat().st_mode & 0o777 == 0o600
    virt.halite("verify", path)
    digest = hashlib.sha256(frozen.read_bytes()).digest()
    refused("checkpoint", domain.name, path, says="--force")
    refused("checkpoint", domain.name, frozen, "--force", says="another name")
    refused("restore", path, says="--force")

    def diverge():
        write_disk(domain, 2)
        domain.guest.touch(1000)
        assert read_disk(domain) == 2

    diverge()
    domain.virsh("destroy")
    virt.virsh("restore", path)
    assert (read_disk(domain), domain.guest.check()) == (1, accesses)
    assert "at the next boot" in domain.halite("doctor")
    for _ in range(2):
        diverge()
        left = domain.disk()
        assert str(left) in virt.halite("restore", "--force", path)
        assert domain.status()["restore"]["mode"] == "lazy"
        assert (read_disk(domain), domain.guest.check()) == (1, accesses)
        assert domain.disk(inactive=True) == domain.disk() and left.exists()
    assert hashlib.sha256(frozen.read_bytes()).digest() == digest


def test_restored_checkpoint_can_be_checkpointed_and_saved(virt, with_disk):
    domain = with_disk()
    first, second, saved = (domain.directory / name for name in ("first", "second", "saved"))
    write_disk(domain, 1)
    checkpoint(domain, first)
    held = domain.directory / "held.xml"
    held.write_text(with_properties(virt.virsh("save-image-dumpxml", first), "x-fill=off"))
    virt.virsh("save-image-define", first, held)
    virt.halite("restore", "--force", first)
    assert domain.status()["restore"]["status"] == "active"
    write_disk(domain, 2)
    accesses = domain.guest.touch(100)
    checkpoint(domain, second)

    # This file is no checkpoint: restoring it must not wind the disk back.
    write_disk(domain, 3)
    domain.virsh("save", saved)
    virt.halite("restore", saved)
    assert read_disk(domain) == 3

    virt.halite("restore", "--force", first)
    assert read_disk(domain) == 1
    virt.halite("restore", "--force", second)
    assert (read_disk(domain), domain.guest.check()) == (2, accesses)
    domain.virsh("destroy")
    domain.start()
    assert read_disk(domain) == 2


def test_raw_and_read_only_disks_of_a_paused_transient_domain(virt, with_disk):
    def others(domain):
        drive = "<disk type='file' device='cdrom'><target dev='sda' bus='sata'/></disk>"
        return drive + disk_xml(domain.new_disk("ro.img", "raw"), "vdb", "raw", "<readonly/>")

    domain = with_disk("raw", devices=others)
    path, read_only = domain.directory / "checkpoint", domain.disk("vdb")
    write_disk(domain, 1)
    domain.virsh("undefine")
    domain.virsh("suspend")
    result = checkpoint(domain, path, "--trace-ms=60000")
    assert [disk["target"] for disk in result["disks"]] == ["vda"]
    assert domain.state() == "paused"
    write_disk(domain, 2)
    domain.virsh("destroy")
    virt.halite("restore", path)
    assert (domain.state(), read_disk(domain), domain.disk("vdb")) == ("paused", 1, read_only)
    assert domain.name not in virt.virsh("list", "--persistent", "--name")
    domain.virsh("resume")
    domain.guest.check()


def test_disk_that_is_a_volume_of_a_pool(virt, new_domain, best_accel):
    domain = new_domain()
    domain.new_disk("volume.qcow2")
    if virt.run(
        "virsh", "pool-create-as", "pool", "dir", "--target", domain.directory, check=False
    ).returncode:
        pytest.skip("needs libvirt's storage driver")
    disk = (
        "<disk type='volume'><driver name='qemu' type='qcow2'/>"
        "<source pool='pool' volume='volume.qcow2'/><target dev='vda' bus='virtio'/></disk>"
    )
    domain.define(best_accel, devices=disk).enable().start()
    write_disk(domain, 1)
    checkpoint(domain, domain.directory / "checkpoint")
    assert domain.disk(inactive=True) == domain.disk()
    write_disk(domain, 2)
    virt.halite("restore", "--force", domain.directory / "checkpoint")
    assert read_disk(domain) == 1
    virt.virsh("pool-destroy", "pool")


def test_file_backed_memory_is_checkpointed_with_the_guest_paused(virt, with_disk):
    backing = "<memoryBacking><source type='file'/></memoryBacking>"
    domain = with_disk()
    domain.virsh("destroy")
    virt.define(domain.definition().replace("<vcpu", backing + "<vcpu"))
    domain.start()
    doctor = virt.run("halite", "doctor", domain.name, check=False)
    assert doctor.returncode == 1 and "<memoryBacking>" in doctor.stdout
    path = domain.directory / "checkpoint"
    assert "stays paused" in virt.run("halite", "checkpoint", domain.name, path).stderr
    assert domain.state() == "running"
    write_disk(domain, 2)
    virt.halite("restore", "--force", path)
    assert read_disk(domain) == 0
    domain.guest.check()


@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [
        ("</disk>", "<shareable/></disk>", "<readonly/>"),
        ("<disk ", "<disk snapshot='no' ", "snapshot="),
    ],
    ids=["shareable", "no-snapshot"],
)
def test_doctor_and_enable_foretell_a_disk_that_is_refused(
    virt, new_domain, refused, old, new, remedy
):
    domain = new_domain()
    domain.define(
        "tcg", devices=disk_xml(domain.new_disk("disk", "raw"), form="raw").replace(old, new)
    )
    assert "checkpoints will fail" in virt.run("halite", "enable", domain.name).stderr
    reports = [examine(domain), examine(domain.start())]
    for report in reports:
        assert remedy in report["problems"] and report["lazy-restore"]
        assert not report["can-checkpoint"] and not report["lazy-save"]
    before = footprint(domain)
    refused("checkpoint", domain.name, domain.directory / "checkpoint", says=remedy)
    assert footprint(domain) == before


def test_libvirt_labels_no_disk_in_the_pause(virt, save_format, with_disk):
    """Under AppArmor, each change of a label compiles the domain's profile again."""
    domain = with_disk(devices=lambda domain: disk_xml(domain.new_disk("second"), "vdb"))
    virt.env["LIBVIRT_LOG_FILTERS"] = "1:qemu.qemu_domain 1:qemu.qemu_process"
    virt.env["LIBVIRT_LOG_OUTPUTS"] = "1:stderr"
    try:
        virt.start_libvirtd({"save_image_format": save_format})
        assert checkpoint(domain, domain.directory / "checkpoint")["pause-us"] > 0
        log = virt.log("libvirtd")
    finally:
        del virt.env["LIBVIRT_LOG_FILTERS"], virt.env["LIBVIRT_LOG_OUTPUTS"]
        virt.start_libvirtd({"save_image_format": save_format})
    steps = re.findall(r"StorageSource(AccessModify):|Transitioned guest \S+ \w+ (\w+) state", log)
    assert ["".join(step) for step in steps] == ["AccessModify"] * 2 + ["paused", "running"]
    assert domain.state() == "running"


def test_checkpoints_at_the_same_time_are_exact_or_refused(virt, with_disk):
    domain = with_disk()
    write_disk(domain, 1)
    paths = [domain.directory / name for name in "abc"]
    commands = [virt.spawn("halite", "checkpoint", "--trace-ms=0", domain.name, p) for p in paths]
    for command, path in zip(commands, paths, strict=True):
        said = command.communicate()[0]
        assert path.exists() == (command.returncode == 0) == ("under way" not in said), said
    paths = [path for path in paths if path.exists()]
    assert paths
    assert (domain.state(), read_disk(domain)) == ("running", 1)
    write_disk(domain, 2)
    for path in paths:
        virt.halite("restore", "--force", path)
        assert read_disk(domain) == 1
    domain.guest.check()


def test_restores_at_the_same_time_leave_the_definition_on_the_guests_disk(virt, with_disk):
    domain = with_disk()
    path = domain.directory / "checkpoint"
    checkpoint(domain, path)
    before = domain.disk()
    for command in [virt.spawn("halite", "restore", "--force", path) for _ in range(3)]:
        said = command.communicate()[0]
        assert command.returncode == 0 or "under way" in said, said
    assert domain.disk() != before
    assert domain.disk() == domain.disk(inactive=True)
    assert not list(virt.inside("/run").glob("halite-*.lock"))


def test_failures_leave_the_domain_as_it_was(virt, with_disk, refused):
    domain = with_disk()
    small, closed = domain.directory / "small", domain.directory / "closed"
    small.mkdir()
    closed.mkdir(0o700)
    virt.run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", small)
    path = domain.directory / "checkpoint"
    write_disk(domain, 1)
    before = footprint(domain)
    failures = [
        ([domain.directory / "absent/file"], "make that directory"),
        ([domain.directory], "not a regular file"),
        ([path, "--overlay-dir", domain.directory / "absent"], "--overlay-dir"),
        # QEMU cannot open these overlays, which comes to light only in the snapshot.
        ([path, "--overlay-dir", closed], "cannot snapshot the disks"),
        # This one fails after the disks have been frozen.
        ([small / "file", "--trace-ms=0"], "No space left"),
    ]
    for arguments, words in failures:
        refused("checkpoint", domain.name, *arguments, says=words)
        assert footprint(domain) == before
        assert not list(closed.iterdir()) and not list(virt.inside(small).iterdir())
    virt.run("umount", small)
    assert read_disk(domain) == 1
    checkpoint(domain, path)
    domain.guest.check()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_interrupt_puts_the_disks_back(virt, with_disk, refused, number):
    domain = with_disk()
    path, earlier = domain.directory / "checkpoint", domain.directory / "earlier"
    checkpoint(domain, earlier)
    before, disk = footprint(domain), domain.disk()
    command = virt.spawn("halite", "checkpoint", "--trace-ms=600000", domain.name, path)
    host.wait_for(lambda: domain.disk() != disk and domain.state() == "running", "the instant")
    write_disk(domain, 7)
    refused("checkpoint", domain.name, f"{path}2", says="under way")
    refused("restore", "--force", earlier, says="under way")
    os.kill(child_of(command), number)
    assert "interrupted" in command.communicate()[0]
    assert footprint(domain) == before and read_disk(domain) == 7
    assert domain.status()["save"]["status"] == "failed"
    domain.guest.check()


@pytest.mark.parametrize("is_root", [True, False], ids=["root", "without-a-catalogue"])
def test_the_next_command_resumes_a_guest_that_a_killed_checkpoint_left_paused(
    virt, with_disk, request, is_root
):
    if not is_root:
        # As for a member of the group libvirt.
        virt.run("chown", virt.qemu_user, "/run/libvirt/libvirt-sock")
        request.addfinalizer(lambda: virt.run("chown", "root", "/run/libvirt/libvirt-sock"))
    domain = with_disk()
    path, original = domain.directory / "checkpoint", domain.disk()
    command = ["halite", "checkpoint", "--trace-ms=0", domain.name, path]
    library = preload.prefix(Path(__file__).with_name("kill-at-step.c"))[1].partition("=")[2]
    killer = [f"LD_PRELOAD={virt.share(Path(library))}", "STEP=virDomainSnapshotCreateXML"]

    def run(*argv, check=True):
        user = None if is_root else virt.qemu_user
        return virt.run("env", f"XDG_RUNTIME_DIR={domain.directory}", *argv, user=user, check=check)

    write_disk(domain, 1)
    assert "killed after" in run(*killer, *command, check=False).stderr
    assert domain.state() == "paused" and not path.exists()
    if is_root:
        domain.halite("prune")
        assert (domain.state(), domain.disk()) == ("running", original)
        assert not list(domain.directory.glob("*.halite-*"))
    run(*command)
    assert domain.state() == "running"
    write_disk(domain, 2)
    run("halite", "restore", "--force", path)
    assert read_disk(domain) == 1
    domain.guest.check()
    assert domain.name not in virt.halite("list")


def test_restore_keeps_the_running_guest_if_the_checkpoint_is_unusable(virt, with_disk, refused):
    domain = with_disk()
    path, cut, frozen = domain.directory / "checkpoint", domain.directory / "cut", domain.disk()
    checkpoint(domain, path)
    cut.write_bytes(path.read_bytes()[:-100])
    before = footprint(domain)
    refused("restore", "--force", cut, says=str(cut))
    refused("restore", "--force", frozen, says="not a libvirt save file")
    forget_digests(path)
    frozen.touch()
    refused("restore", "--force", path, says="--trust-disks")
    frozen.rename(domain.directory / "away")
    refused("restore", "--force", "--trust-disks", path, says="put it back")
    (domain.directory / "away").rename(frozen)
    assert footprint(domain) == before
    virt.halite("restore", "--force", "--trust-disks", path)
    domain.guest.check()


def test_commit_beneath_the_frozen_disk_ends_the_checkpoint(with_disk, refused):
    domain = with_disk()
    path, base = domain.directory / "checkpoint", domain.disk()
    checkpoint(domain, path)
    checkpoint(domain, path, "--force")
    write_disk(domain, 2)
    domain.virsh("blockcommit", "vda", "--base", base, "--active", "--pivot", "--wait")
    refused("restore", "--force", path, says=f"{base} has been written")
    assert (domain.disk(inactive=True), read_disk(domain)) == (base, 2)


def check_file_system(domain):
    """Run e2fsck on the disk as the host sees it, once the guest has made it consistent."""
    domain.guest.run("fsfreeze --freeze /")
    flat = domain.directory / "flat.img"
    domain.libvirtd.run("qemu-img", "convert", "-U", "-O", "raw", domain.disk(), flat)
    domain.guest.run("fsfreeze --unfreeze /")
    host.run("e2fsck", "-f", "-n", flat)
    flat.unlink()


@pytest.mark.slow
def test_postgresql_under_write_load(virt, debian_domain):
    domain, guest = debian_domain, debian_domain.guest
    path = domain.directory / "checkpoint"
    guest.start_pgbench("--client=2")
    guest.sql("create table marks as select 'before' as mark")
    committed = int(guest.sql("select count(*) from pgbench_history"))
    result = checkpoint(domain, path, "--trace-ms=1000")
    print("the whole pause, in microseconds:", result["pause-us"])
    assert result["save"]["mode"] == "lazy" and result["save"]["traced-bytes"] > 0

    def diverge():
        guest.sql("insert into marks values ('after')")
        guest.run("echo after >/var/mark; psql -c checkpoint; sync")

    diverge()
    assert int(guest.sql("select count(*) from pgbench_history")) > committed
    for _ in range(2):
        virt.halite("restore", "--force", path)
        guest.stop_pgbench()
        # With cold caches, what is checked has to come from the disk.
        guest.run("psql -c checkpoint; sync; echo 3 >/proc/sys/vm/drop_caches; ! ls /var/mark")
        assert guest.sql("select mark from marks") == "before"
        assert int(guest.sql("select count(*) from pgbench_history")) >= committed
        sums = guest.sql(
            "select (select sum(delta) from pgbench_history),"
            " (select sum(bbalance) from pgbench_branches),"
            " (select sum(tbalance) from pgbench_tellers),"
            " (select sum(abalance) from pgbench_accounts"
            "  where aid = any(array(select aid from pgbench_history)))"
        )
        assert len(set(sums.split("|"))) == 1, sums
        guest.check_database()
        check_file_system(domain)
        diverge()
