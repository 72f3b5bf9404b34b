# SPDX-License-Identifier: LGPL-2.1-or-later
"""What virsh restore and virsh start may do with a checkpoint's disks."""

import os
import xml.etree.ElementTree as ElementTree

import pytest
from test_virsh_restore import Firmware
from virsh_steps import checkpoint, read_disk, write_disk

from workloads import host
from workloads.domains import Domain, disk_xml


def fails(virt, *arguments):
    done = virt.run("virsh", *arguments, check=False)
    assert done.returncode, done.stdout
    return done.stderr


def contents(domain):
    return {path: path.read_bytes() for path in domain.directory.glob("disk*")}


def remove_marks(domain):
    """Leave the disks as release 7de5807 did."""
    for path in domain.directory.glob("disk*"):
        for name in os.listxattr(path):
            if name != "user.halite.digest":
                os.removexattr(path, name)


def define_on(domain, image):
    root = ElementTree.fromstring(domain.definition())
    disk = root.find("devices/disk")
    disk.find("source").set("file", str(image))
    for chain in disk.findall("backingStore"):
        disk.remove(chain)
    domain.libvirtd.define(ElementTree.tostring(root, encoding="unicode"))


def take_and_go_on(domain, name="checkpoint"):
    """The checkpoint has 1 on its disk, and the domain, which is then shut off, has 2."""
    write_disk(domain, 1)
    checkpoint(domain, domain.directory / name)
    write_disk(domain, 2)
    domain.virsh("destroy")
    return domain.directory / name


@pytest.mark.parametrize("way", ["unmarked", "pipe", "unmarked-pipe"])
def test_checkpoint_is_not_run_over_a_changed_disk(virt, with_disk, way):
    domain = with_disk(file="disk <'é'&>.img")
    base = domain.disk()
    checkpoint(domain, domain.directory / "earlier")
    frozen = domain.disk()
    path, saved = take_and_go_on(domain), domain.directory / "saved"
    options = ["--bypass-cache"] if "pipe" in way else []
    if "unmarked" in way:
        remove_marks(domain)
    for image in (frozen, base):
        before = image.stat()
        image.touch()
        said = fails(virt, "restore", path, *options)
        assert "halite restore" in said and f"{image} may have been written" in said
        os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))

    virt.virsh("restore", path, *options)
    write_disk(domain, 3)
    used = domain.disk()
    # A plain save of the guest on that overlay is no checkpoint.
    domain.virsh("save", saved, *options)
    before = contents(domain)
    said = fails(virt, "restore", path, *options)
    assert "halite restore" in said and f"{used} has been written" in said
    assert "monitor" not in said, "libvirt has to be told, since it may not look after an exit"
    assert domain.state() == "shut off" and contents(domain) == before
    virt.virsh("restore", saved, *options)
    assert read_disk(domain) == 3
    domain.virsh("destroy")
    assert str(used) in fails(virt, "start", domain.name)
    virt.halite("restore", path)
    assert read_disk(domain) == 1
    domain.guest.check()


def test_checkpoint_is_not_run_on_the_disks_of_another_xml(virt, with_disk):
    domain = with_disk()
    path, xml = take_and_go_on(domain), domain.directory / "xml"
    xml.write_text(domain.virsh("dumpxml", "--migratable"))
    assert f"{domain.disk()} has been written" in fails(virt, "restore", path, "--xml", xml)


def test_refused_restore_leaves_the_firmware_alone(virt, new_domain):
    firmware = Firmware(new_domain(Domain))
    firmware.domain.virsh("destroy")
    before = firmware.variables.read_bytes(), firmware.tpm_state()
    (firmware.domain.directory / "disk").touch()
    assert "halite restore" in fails(virt, "restore", firmware.path, "--running")
    assert (firmware.variables.read_bytes(), firmware.tpm_state()) == before


def test_boot_after_virsh_restore_asks_which_branch(virt, with_disk, refused):
    domain = with_disk()
    path = take_and_go_on(domain)
    # The definition is no longer on the overlay that the checkpoint gave it.
    virt.halite("restore", path)
    write_disk(domain, 4)
    domain.virsh("destroy")
    defined = domain.disk()
    virt.virsh("restore", path)
    restored = domain.disk()
    domain.virsh("destroy")
    said = fails(virt, "start", domain.name)
    assert f"last ran on {restored}" in said and f"definition has {defined}" in said
    assert "'virsh edit'" in said and "'touch'" in said
    refused("checkpoint", domain.name, says=f"last ran on {restored}")
    defined.touch()
    assert read_disk(domain.start()) == 4
    domain.virsh("destroy")

    virt.virsh("restore", path)
    domain.halite("checkpoint", "--trace-ms=0")
    write_disk(domain, 5)
    latest = domain.disk()
    domain.virsh("destroy")
    assert f"last ran on {latest}" in fails(virt, "start", domain.name)
    assert "halite restore" in fails(virt, "restore", path)
    define_on(domain, latest)
    assert read_disk(domain.start()) == 5


@pytest.mark.slow
def test_ordinary_boots_are_not_refused(virt, with_disk, new_domain):
    domain = with_disk()
    first, second = domain.directory / "first", domain.directory / "second"

    def boots(byte):
        virt.run("virsh", "destroy", domain.name, check=False)
        assert read_disk(domain.start()) == byte

    # The guest writes nothing, so that no image is newer for that reason.
    checkpoint(domain, first)
    boots(0)
    checkpoint(domain, second)
    domain.halite("checkpoint", "--name=a", "--trace-ms=0")
    domain.virsh("destroy")
    virt.virsh("restore", first, "--paused")
    boots(0)

    domain.virsh("destroy")
    virt.virsh("restore", first)
    write_disk(domain, 1)
    domain.virsh("destroy")
    other = new_domain()
    virt.run("cp", "-a", domain.disk(), other.directory / "copy")
    other.define("tcg", devices=disk_xml(other.directory / "copy")).enable().start()
    other.virsh("destroy")
    virt.halite("restore", f"{domain.name}@a")
    boots(0)
    virt.halite("restore", "--force", second)
    boots(0)
    virt.halite("adopt", "--move", "--name=b", second)
    virt.halite("delete", f"{domain.name}@a")
    boots(0)


def test_guest_is_not_run_on_a_frozen_image(virt, with_disk, new_domain):
    domain = with_disk()
    original, saved, first_xml = domain.disk(), domain.directory / "saved", domain.definition()
    domain.virsh("save", saved)
    domain.halite("checkpoint", "--force", "--name=a")
    before = contents(domain)
    for options in ([], ["--bypass-cache"]):
        assert f"has frozen {original}" in fails(virt, "restore", saved, *options)
    assert contents(domain) == before

    other = new_domain()
    virt.run("cp", "-a", original, other.directory / "copy")
    other.define("tcg", devices=disk_xml(other.directory / "copy")).enable().start()

    domain.halite("checkpoint", "--name=b")
    virt.halite("delete", f"{domain.name}@a")
    current_xml = domain.definition()
    virt.define(first_xml)
    assert f"has frozen {original}" in fails(virt, "start", domain.name)
    virt.define(current_xml)
    virt.halite("delete", f"{domain.name}@b")
    assert domain.start().disk() == original

    # A commit of nothing does not change the image.
    checkpoint(domain, domain.directory / "checkpoint")
    domain.virsh("blockcommit", "vda", "--active", "--pivot", "--wait")
    domain.virsh("destroy")
    assert domain.start().disk() == original


@pytest.mark.slow
def test_frozen_block_device(virt, new_domain, best_accel, request):
    if not os.path.exists("/dev/loop-control"):
        pytest.skip("needs loop devices")
    domain = new_domain()
    device = host.run("losetup", "--find", "--show", domain.new_disk("raw", "raw")).strip()
    request.addfinalizer(lambda: host.run("losetup", "--detach", device))
    disk = (
        f"<disk type='block'><driver name='qemu' type='raw'/><source dev='{device}'/>"
        "<target dev='vda' bus='virtio'/></disk>"
    )
    path = take_and_go_on(domain.define(best_accel, devices=disk).enable().start())
    virt.virsh("restore", path)
    restored = domain.disk()
    domain.virsh("destroy")
    assert f"last ran on {restored}" in fails(virt, "start", domain.name)
    host.run("qemu-io", "-f", "raw", "-c", "write -P 9 0 4k", device)
    assert f"{device} may have been written" in fails(virt, "restore", path)


def test_a_file_without_firmware_leaves_a_saved_guest_with_a_tpm_its_disks(virt, new_domain):
    domain = new_domain(Domain)
    path, saved = domain.directory / "checkpoint", domain.directory / "saved"
    virt.define(
        f"<domain type='qemu'><name>{domain.name}</name><memory unit='MiB'>64</memory>"
        "<features><acpi/></features><os><type arch='x86_64' machine='q35'>hvm</type></os>"
        f"<devices>{disk_xml(domain.new_disk('disk'))}</devices></domain>"
    )
    domain.enable().virsh("start", "--paused")
    checkpoint(domain, path)
    domain.virsh("destroy")
    tpm = "<tpm model='tpm-crb'><backend type='emulator' version='2.0'/></tpm>"
    virt.define(domain.virsh("dumpxml").replace("</devices>", f"{tpm}</devices>"))
    domain.virsh("start", "--paused")
    write_disk(domain, 2)
    domain.virsh("save", saved)

    assert "before-restore" not in virt.halite("restore", path)
    domain.virsh("destroy")
    virt.virsh("restore", saved)
    assert read_disk(domain) == 2
