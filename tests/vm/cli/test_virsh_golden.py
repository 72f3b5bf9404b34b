# SPDX-License-Identifier: LGPL-2.1-or-later
"""The domain metadata and the checkpoint file that commit 8205515 wrote. They are never remade."""

import os
import shutil

import pytest

from workloads import host

GOLDEN = host.ROOT / "tests/golden"
# What those files name, in the test libvirtd's own /var/lib/libvirt.
HOME = "/var/lib/libvirt/golden"
DISK = b"golden\n".ljust(65536, b"\0")
DISK_MTIME_NS = 1798282055198965173
# All the firmware: at reset it stores "HA" at 0x1000, and halts.
ROM = b"\xf4" * 65520 + b"\xc7\x06\x00\x10HA\xf4\xeb\xfd".ljust(16, b"\xf4")


@pytest.fixture
def home(make_libvirtd):
    with make_libvirtd() as virt:
        virt.run("install", "-d", "-m", "777", HOME)
        virt.run("cp", virt.bin / "qemu-system-x86_64-halite", HOME)
        files = virt.inside(HOME)
        (files / "rom").write_bytes(ROM)
        (files / "disk.raw").write_bytes(DISK)
        os.utime(files / "disk.raw", ns=(DISK_MTIME_NS, DISK_MTIME_NS))
        shutil.copy(GOLDEN / "v1-checkpoint.sav", files)
        virt.define((GOLDEN / "v1-domain.xml").read_text())
        yield virt, files


@pytest.mark.parametrize("is_adopted", [False, True], ids=["file", "adopted"])
def test_released_checkpoint_restores_with_its_memory_and_disk(home, is_adopted):
    virt, files = home
    if is_adopted:
        virt.halite("adopt", "--move", "--name=old", f"{HOME}/v1-checkpoint.sav")
    virt.halite("restore", "golden@old" if is_adopted else f"{HOME}/v1-checkpoint.sav")
    assert virt.virsh("domstate", "golden") == "paused"
    virt.qmp("golden", "pmemsave", {"val": 0, "size": 8192, "filename": f"{HOME}/low"})
    assert (files / "low").read_bytes() == bytes(4096) + b"HA".ljust(4096, b"\0")

    overlay = virt.virsh("domblklist", "golden").split()[1]
    assert overlay != f"{HOME}/disk.raw"
    virt.run("qemu-img", "convert", "-U", overlay, f"{HOME}/flat")
    assert (files / "flat").read_bytes() == DISK


def test_released_metadata_lets_halite_be_disabled(home):
    virt, _ = home
    virt.halite("disable", "golden")
    xml = virt.virsh("dumpxml", "golden")
    assert "<emulator>/usr/bin/qemu-system-x86_64</emulator>" in xml
    assert "halite" not in xml and "vapic=off" in xml
