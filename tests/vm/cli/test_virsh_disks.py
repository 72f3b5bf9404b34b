# SPDX-License-Identifier: LGPL-2.1-or-later
"""Checkpoints of block devices, and of chains as long as libvirt can handle."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from virsh_steps import checkpoint, examine, footprint, forget_digests, read_disk, write_disk

from workloads import host
from workloads.domains import disk_xml


@pytest.fixture
def on_block_device(virt, new_domain, best_accel):
    """A running domain whose disk is a link to a device, as a logical volume's name is."""
    domain = new_domain()
    backing = domain.new_disk("volume", "raw")
    try:
        device = host.run("losetup", "--find", "--show", backing).strip()
    except RuntimeError as problem:
        pytest.skip(f"needs a loop device: {problem}")
    try:
        link = domain.directory / "lv"
        link.symlink_to(device)
        disk = disk_xml(link, form="raw").replace("'file'", "'block'").replace(" file=", " dev=")
        yield domain.define(best_accel, devices=disk).enable().start(), link
    finally:
        domain.remove()
        host.run("losetup", "--detach", device)


def test_block_device_is_frozen_and_a_later_write_is_noticed(virt, on_block_device, refused):
    domain, device = on_block_device
    first, second = domain.directory / "first", domain.directory / "second"
    assert not examine(domain)["problems"]
    write_disk(domain, 1)
    assert checkpoint(domain, first)["disks"][0]["frozen"] == str(device)
    write_disk(domain, 2)
    checkpoint(domain, second)
    for path, byte in ((first, 1), (second, 2), (first, 1)):
        write_disk(domain, 3)
        virt.halite("restore", "--force", path)
        assert read_disk(domain) == byte
    domain.virsh("destroy")
    assert read_disk(domain.start()) == 1

    # As it reads after a reboot of the host.
    stale = domain.directory / "stale"
    stale.write_bytes(re.sub(rb'stamp="device:.', b'stamp="device:x', first.read_bytes()))
    virt.halite("restore", "--force", stale)
    forget_digests(stale)
    refused("restore", "--force", stale, says="cannot tell whether")
    virt.halite("restore", "--force", "--trust-disks", stale)

    write_disk(domain, 4)
    write_disk(domain, 4, offset="1M")  # Where no overlay hides it.
    domain.virsh("blockcommit", "vda", "--active", "--pivot", "--wait")
    for path in (first, second):
        refused("restore", "--force", path, says=f"{device} has been written")
    assert (domain.disk(), read_disk(domain)) == (device, 4)


def test_doubt_about_a_block_device_does_not_hide_a_changed_file(on_block_device, refused):
    domain, _ = on_block_device
    other, path = domain.new_disk("other"), domain.directory / "checkpoint"
    domain.virsh("destroy")
    domain.virsh("attach-disk", other, "vdb", "--subdriver=qcow2", "--config")
    checkpoint(domain.start(), path)
    path.write_bytes(re.sub(rb'stamp="device:.', b'stamp="device:x', path.read_bytes()))
    forget_digests(path)
    other.touch()
    refused("restore", "--force", path, says=f"{other} has been written")


def with_chain(new_domain, length, bitmap=False):
    domain = new_domain()
    top = domain.new_disk("1")
    if bitmap:
        host.run("qemu-img", "bitmap", "--add", top, "backup")
    for number in range(2, length + 1):
        below, top = top, domain.directory / str(number)
        host.run("qemu-img", "create", "-u", "-f", "qcow2", "-b", below, "-F", "qcow2", top, "16M")
    return domain.define("tcg", devices=disk_xml(top)).enable()


def listed(xml):
    sources = ElementTree.fromstring(xml).findall(".//disk//backingStore/source")
    return [Path(source.get("file")).name for source in sources]


def test_disk_without_a_base_image_stays_listed(virt, new_domain):
    """AppArmor's helper may not read a logical volume, and so cannot find one that is unlisted."""
    domain = with_chain(new_domain, 1).start()
    path, old = domain.directory / "checkpoint", domain.directory / "old"
    checkpoint(domain, path)
    virt.halite("restore", "--force", path)
    assert listed(domain.definition()) == ["1"]

    # Released checkpoints do not say that the chain ends there.
    data, end = path.read_bytes(), b"<backingStore/>"
    assert end in data
    old.write_bytes(data.replace(end, b" " * len(end), 1))
    virt.halite("restore", "--force", old)
    assert listed(domain.definition()) == ["1"]


def test_chain_is_listed_whole_or_not_at_all(virt, new_domain):
    """Under AppArmor, QEMU may open only what is listed, if anything is."""
    domain = with_chain(new_domain, 3).start()
    path, old = domain.directory / "checkpoint", domain.directory / "old"
    checkpoint(domain, path)
    xml = virt.virsh("save-image-dumpxml", path)
    assert listed(xml) == listed(domain.definition()) == ["3", "2", "1"]
    virt.halite("restore", "--force", path)
    assert listed(domain.definition()) == ["3", "2", "1"]

    # Released checkpoints list only the frozen disk.
    data = path.read_bytes()
    start = data.index(b"<backingStore", data.index(b"<backingStore") + 1)
    end = data.rindex(b"</backingStore>", 0, data.rindex(b"</backingStore>", 0, 1 << 16)) + 15
    old.write_bytes(data[:start] + b" " * (end - start) + data[end:])
    assert listed(virt.virsh("save-image-dumpxml", old)) == ["3"]
    virt.halite("restore", "--force", old)
    assert listed(domain.definition()) == []
    assert listed(domain.virsh("dumpxml")) == ["3", "2", "1"]


@pytest.fixture
def shallow_json(virt):
    if not (10, 8) <= virt.version() < (12, 0):
        pytest.skip("needs libvirt 10.8 to 11.10; scripts/test-libvirt has one")


def check_refused_at_the_limit(domain, refused, restart):
    virt, last, beyond = domain.libvirtd, domain.directory / "last", domain.directory / "beyond"
    write_disk(domain, 1)
    checkpoint(domain, last)
    before = footprint(domain)
    refused("checkpoint", domain.name, beyond, says="virsh blockpull")
    assert "virsh blockpull" in examine(domain)["problems"]
    restart()
    assert footprint(domain) == before

    write_disk(domain, 2)
    domain.virsh("blockpull", "vda", "--wait")
    checkpoint(domain, beyond)
    for path, byte in ((last, 1), (beyond, 2)):
        virt.halite("restore", "--force", path)
        assert read_disk(domain) == byte


@pytest.mark.parametrize(("limit", "bitmap"), [(25, False), (22, True)], ids=["plain", "bitmap"])
def test_no_checkpoint_makes_a_chain_that_libvirt_cannot_parse(
    virt, shallow_json, save_format, new_domain, refused, limit, bitmap
):
    domain = with_chain(new_domain, limit - 1, bitmap).start()
    check_refused_at_the_limit(
        domain, refused, lambda: virt.start_libvirtd({"save_image_format": save_format})
    )


@pytest.mark.slow
def test_no_checkpoint_makes_a_chain_that_libvirt_forbids(virt, new_domain, refused):
    if (10, 8) <= virt.version() < (12, 0):
        pytest.skip("needs a libvirt that can parse long chains")
    check_refused_at_the_limit(with_chain(new_domain, 199).start(), refused, lambda: None)


def test_way_out_of_a_chain_that_is_too_long_already(virt, shallow_json, new_domain, refused):
    domain = with_chain(new_domain, 25).start()
    write_disk(domain, 1)
    domain.virsh("snapshot-create-as", "--disk-only", "--no-metadata")
    assert "LONG CHAINS" in examine(domain)["problems"]
    refused("save", domain.name, domain.directory / "saved", says="LONG CHAINS")
    domain.virsh("destroy")
    assert "LONG CHAINS" in examine(domain)["problems"]
    assert "too deep" in virt.run("virsh", "start", domain.name, check=False).stderr

    # The steps of the manual.
    host.run("qemu-img", "rebase", "-f", "qcow2", "-b", "", domain.disk())
    virt.define(re.sub(r"(?s)<backingStore.*</backingStore>", "", domain.definition()))
    assert not examine(domain.start())["problems"] and read_disk(domain) == 1
