# SPDX-License-Identifier: LGPL-2.1-or-later
"""Ways in which people have their domains: desktops, without root, on LVM, with saves on NFS."""

import re

import pytest
from host_steps import (
    assert_restored_lazily,
    begin_slow_restore,
    checkpoint_and_return,
    save_and_restore,
)

from workloads import host
from workloads.realhost.machine import SLOW_DIRECTORY

DESKTOP = (
    "<graphics type='spice'><listen type='none'/></graphics><video><model type='qxl'/></video>"
    "<channel type='spicevmc'><target type='virtio' name='com.redhat.spice.0'/></channel>"
    "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"
    "<sound model='ich9'/><redirdev bus='usb' type='spicevmc'/><input type='tablet' bus='usb'/>"
    "<interface type='ethernet'><model type='virtio'/></interface>"
    "<rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>"
)


def test_the_devices_of_a_desktop(new_guest):
    """Several of them are modules, which AppArmor has to let QEMU load."""
    desktop = new_guest("desktop").define()
    desktop.halite("enable")
    xml = desktop.virsh("dumpxml").replace("</devices>", f"{DESKTOP}</devices>")
    xml = re.sub("(<controller type='usb'.*)model='none'", r"\1model='qemu-xhci'", xml)
    desktop.redefine(xml)
    desktop.start()
    assert "/usr/lib/halite/" in desktop.run(f"grep hw-display-qxl /proc/{desktop.pid()}/maps")
    save_and_restore(desktop, f"{desktop.directory}/desktop.sav")


def test_qemu_session(machine, new_guest):
    machine.run("usermod --append --groups kvm alice")  # as docs/install.md says
    mine = new_guest("mine", "alice").define()
    assert mine.run("virsh uri") == "qemu:///session"
    mine.halite("enable")
    mine.start().halite("doctor")
    assert mine.run(f"stat -c %U /proc/{mine.pid()}") == "alice"
    save_and_restore(mine, "mine.sav")
    checkpoint_and_return(mine, "mine.checkpoint")


@pytest.fixture
def volume(machine):
    machine.run(
        "vgs test || vgcreate test /dev/disk/by-id/virtio-spare\n"
        "lvs test/root || lvcreate --yes --name root --size 192M test"
    )
    return "/dev/test/root"


def test_disk_on_lvm(volume, new_guest):
    lvm = new_guest("lvm").define(block_device=volume)
    lvm.halite("enable")
    lvm.start()
    save_and_restore(lvm, f"{lvm.directory}/lvm.sav")
    checkpoint_and_return(lvm, f"{lvm.directory}/lvm.checkpoint", "--overlay-dir", lvm.directory)


@pytest.fixture
def mount_nfs(machine, web):
    """Has the host export its slow disk to itself, with an option. Returns the mount point."""
    export, mount = f"127.0.0.1:{SLOW_DIRECTORY}", "/mnt/nfs"

    def make(option):
        machine.run(
            f"chown libvirt-qemu: {SLOW_DIRECTORY}; systemctl start nfs-server\n"
            # There are no clients of an earlier server to wait for.
            "echo Y >/proc/fs/nfsd/v4_end_grace || true\n"
            f"exportfs -o rw,async,{option} {export}; mount --mkdir -t nfs4 {export} {mount}"
        )
        return mount

    yield make
    machine.limit_reads(0)
    if web.state() == "running":
        web.wait_restored()
    machine.run(f"umount --lazy {mount}; exportfs -u {export}; rm -f {SLOW_DIRECTORY}/*.sav")


def test_save_on_nfs_and_a_writer_waits_for_its_restore(web, machine, mount_nfs):
    mount = mount_nfs("no_root_squash")
    digest = begin_slow_restore(web, mount)
    machine.run(f"systemd-run --collect --unit=writer -pType=exec sh -c ': >{mount}/web.sav'")
    waits = "cat /proc/$(systemctl show --value -p MainPID writer)/stack"
    host.wait_for(lambda: "fanotify" in machine.run(waits), "the writer to be held", interval=1)
    assert machine.succeeds(f"test -s {SLOW_DIRECTORY}/web.sav")
    machine.limit_reads(0)
    assert_restored_lazily(web, digest)
    written = f"test ! -s {SLOW_DIRECTORY}/web.sav"
    host.wait_for(lambda: machine.succeeds(written), "the writer to go on", interval=1)


def test_save_on_nfs_that_squashes_root(web, mount_nfs):
    """libvirt then opens the file as QEMU's user, and halited is nobody to the server."""
    save_and_restore(web, f"{mount_nfs('root_squash')}/web.sav")
