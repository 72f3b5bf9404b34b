# SPDX-License-Identifier: LGPL-2.1-or-later
"""Damage that changes no file's size or time is found, recorded, and never built on or served."""

import json
import os
from pathlib import Path

import pytest
from transfer_steps import catalogue_of, flat
from virsh_steps import checkpoint, examine, read_disk, write_disk

from workloads import host, preload, synthetic
from workloads.domains import Domain, disk_xml

MIB = host.MIB
# A checkpoint reads 12 of this disk's 32 shares, and a restore one. The first starts at share 0.
LARGE_MIB = 320
IN_LAST_SHARE = 31 * 4 * MIB


def decay(path, offset):
    times = path.stat()
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def take(domain, name, prefix=()):
    """Returns the warnings."""
    argv = ("halite", "checkpoint", domain.name, "--trace-ms=0", "--name", name)
    return domain.libvirtd.run(*prefix, *argv).stderr


def about(domain, name):
    return json.loads(domain.libvirtd.halite("inspect", "--json", "--blocks", at(domain, name)))


def at(domain, name):
    return f"{domain.name}@{name}"


def memory_file(domain, name):
    entries = json.loads(domain.halite("list", "--json"))["domains"][0]["checkpoints"]
    return next(Path(entry["file"]) for entry in entries if entry["name"] == name)


def decay_memory(domain, name):
    """In the middle of the largest block, which is the guest's data and not its stack."""
    image = about(domain, name)
    block = max(image["blocks"], key=lambda block: block["stored_bytes"])
    offset = image["libvirt"]["payload_offset"] + block["offset"] + block["stored_bytes"] // 2
    decay(memory_file(domain, name), offset)


@pytest.fixture
def filled(new_domain, best_accel):
    workload = synthetic.Workload(idle=True, fill_mib=8, stride=1)
    return new_domain().define(best_accel, workload, memory_mib=32).enable().start()


@pytest.fixture
def large(new_domain):
    """A domain that is shut off, with too much data to read at every command."""
    domain = new_domain()
    (domain.directory / "base").write_bytes(os.urandom(MIB) * LARGE_MIB)
    return domain.define("tcg", devices=disk_xml(domain.directory / "base", form="raw"))


@pytest.fixture
def without_xattrs():
    return preload.prefix(Path(__file__).with_name("no-xattrs.c"))


def test_damaged_memory_is_taken_from_the_guest_again(virt, filled, refused):
    accesses = filled.guest.ping()
    take(filled, "a")
    take(filled, "b")
    decay_memory(filled, "a")
    assert "is damaged" in take(filled, "c")
    virt.halite("verify", at(filled, "c"))
    healed = about(filled, "c")
    assert healed["image_bytes"] < healed["borrowed_bytes"] / 4
    assert not take(filled, "d")

    refused("verify", at(filled, "b"), says="cannot be used")
    warnings = [check["detail"] for check in examine(filled)["checks"]]
    assert any(f"{at(filled, 'b')} is damaged" in warning for warning in warnings)
    refused("clone", at(filled, "b"), "never", says="cannot be used")
    virt.halite("delete", at(filled, "a"), at(filled, "b"))
    virt.halite("restore", "--force", at(filled, "d"))
    assert filled.guest.check() == accesses


def test_first_checkpoint_of_a_clone_borrows_no_damage(virt, filled):
    take(filled, "template")
    clone = Domain(virt, f"{filled.name}-clone")
    try:
        virt.halite(
            "clone", "--allow-duplicate-identity", "--wait", at(filled, "template"), clone.name
        )
        take(clone, "warm")
        decay_memory(filled, "template")
        take(clone, "next")
        virt.halite("verify", at(clone, "next"))
        marks = catalogue_of(virt).glob(f"{filled.virsh('domuuid')}/files/*/suspect-memory")
        assert len(list(marks)) == 1
    finally:
        clone.remove()


def test_small_disk_is_read_before_a_guest_gets_it(virt, with_disk, refused):
    domain = with_disk("raw")
    base, path = domain.disk(), domain.directory / "checkpoint"
    write_disk(domain, 1)
    take(domain, "a")
    checkpoint(domain, path)
    decay(base, 100)
    for source in (at(domain, "a"), path):
        refused("clone", source, "never", says="other data")
        refused("restore", "--force", source, says="other data")
    decay(base, 100)
    virt.halite("restore", "--force", at(domain, "a"))
    assert read_disk(domain) == 1


def test_rotation_finds_damage_and_later_checkpoints_hold_what_the_guest_reads(
    virt, large, refused
):
    take(large, "0")
    take(large, "1")
    decay(large.directory / "base", IN_LAST_SHARE)
    assert "has been damaged" in "".join(take(large, name) for name in "23")
    assert not take(large, "5")
    for name in "01":
        refused("restore", at(large, name), says="other data")
    virt.halite("verify", at(large, "5"))
    virt.halite("restore", at(large, "5"))
    assert flat(virt, large.disk()) == (large.directory / "base").read_bytes()


def test_damage_does_not_block_later_pushes(virt, shut_off, refused, tmp_path):
    take(shut_off, "a")
    virt.halite("push", at(shut_off, "a"), tmp_path / "old")
    decay(shut_off.directory / "disk", 100)
    refused("push", at(shut_off, "a"), tmp_path / "new", says="written or damaged")
    assert list(catalogue_of(virt).glob(f"{shut_off.virsh('domuuid')}/files/*/suspect-disk-vda"))
    assert "has been damaged" in take(shut_off, "b")
    virt.halite("push", at(shut_off, "b"), tmp_path / "old")
    virt.halite("verify", tmp_path / "old")


@pytest.mark.slow
def test_rotation_reaches_what_later_layers_hide(virt, large, refused):
    take(large, "old")
    host.run("qemu-io", "-c", f"write {IN_LAST_SHARE} 64k", large.disk())
    take(large, "0")
    decay(large.directory / "base", IN_LAST_SHARE)
    assert any("@old cannot be restored" in take(large, str(name)) for name in range(1, 12))
    refused("restore", at(large, "old"), says="other data")
    virt.halite("restore", at(large, "0"))


def test_known_damage_outlasts_a_delete_without_extended_attributes(virt, large, without_xattrs):
    for name in "ab":
        take(large, name, without_xattrs)
    decay(large.directory / "base", IN_LAST_SHARE)
    assert virt.run(*without_xattrs, "halite", "verify", at(large, "a"), check=False).returncode
    virt.run(*without_xattrs, "halite", "delete", at(large, "a"))
    done = virt.run(*without_xattrs, "halite", "restore", at(large, "b"), check=False)
    assert done.returncode == 1 and "other data" in done.stderr
    assert "has been damaged" in take(large, "c", without_xattrs)
    virt.halite("verify", at(large, "c"))


@pytest.mark.parametrize(
    "has_xattrs", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["xattrs", "no-xattrs"]
)
def test_damage_that_verify_finds_in_one_file_counts_for_the_next(
    virt, large, without_xattrs, has_xattrs
):
    def halite(*argv):
        return virt.run(*([] if has_xattrs else without_xattrs), "halite", *argv, check=False)

    first, second = large.directory / "first", large.directory / "second"
    large.enable().start()
    for path in (first, second):
        assert not halite("checkpoint", large.name, path, "--trace-ms=0").returncode
    decay(large.directory / "base", IN_LAST_SHARE)
    assert halite("verify", first).returncode
    for path in (second, first):
        assert "other data" in halite("restore", "--force", path).stderr
