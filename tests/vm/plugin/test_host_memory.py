# SPDX-License-Identifier: LGPL-2.1-or-later
"""KSM and swap, which are settings of the whole host.

Each test skips if its setting is off, unless --change-host lets it turn that on for a while.
"""

import ctypes
import functools
import mmap
import os
from pathlib import Path

import pytest
from steps import HELD_RESTORE, SMALL, restores_to, runs_on

from workloads import host, usage
from workloads.held_save import HeldSave

KSM = Path("/sys/kernel/mm/ksm")
SYS_PROCESS_MADVISE, MADV_PAGEOUT = 440, 21
IDLE = {"idle": True, **SMALL}


def read(path):
    return int(path.read_text()) if path.exists() else 0


def set_for_now(undo, path, value):
    undo.callback(path.write_text, path.read_text())
    path.write_text(str(value))


@pytest.fixture
def ksm(change_host):
    if read(KSM / "run") != 1:
        undo = change_host("KSM to be running")
        set_for_now(undo, KSM / "pages_to_scan", 5000)
        set_for_now(undo, KSM / "run", 1)
        undo.callback((KSM / "run").write_text, "2")  # Takes merged pages apart again.


@pytest.fixture
def swap(change_host, tmp_path):
    if os.geteuid():
        pytest.skip("needs root, to page QEMU out")
    if len(Path("/proc/swaps").read_text().splitlines()) < 2:
        undo, file = change_host("swap"), tmp_path / "swap"
        file.touch(0o600)
        undo.callback(file.unlink)
        file.write_bytes(bytes(256 * host.MIB))
        host.run("mkswap", file)
        host.run("swapon", file)
        undo.callback(host.run, "swapoff", file)


def page_out(vm):
    """Send to swap each mapping as large as guest RAM, and so any frozen copy too."""
    pidfd = os.pidfd_open(vm.pid)
    for span in usage.mappings(vm.pid):
        if 16 * host.MIB <= len(span) <= 40 * host.MIB:
            vector = (ctypes.c_size_t * 2)(span.start, len(span))
            arguments = map(ctypes.c_long, (1, MADV_PAGEOUT, 0))
            ctypes.CDLL(None).syscall(SYS_PROCESS_MADVISE, pidfd, vector, *arguments)
    os.close(pidfd)
    return usage.memory_bytes(vm.pid, "Swap")


def survives(squeeze, make_vm, accel, image):
    """squeeze(vm) does its worst before a save of each kind, during one, and during a restore."""
    source = make_vm(accel=accel, **IDLE).boot()
    source.stop()
    digest = source.digest()
    squeeze(source)
    source.migrate(image)
    with make_vm(accel=accel, halite={"record-ms": 0}, **IDLE) as copy:
        restores_to(copy, image, digest)

    source.cont()
    source.stop()
    digest = source.digest()
    squeeze(source)
    with HeldSave(source, image) as save:
        source.cont()
        source.guest.touch(256)
        squeeze(source)
        assert save.finish()["mode"] == "lazy"
    runs_on(source)

    copy = make_vm(accel=accel, halite=HELD_RESTORE, **IDLE)
    copy.restore(image, run=False).read_memory(0, 24 * host.MIB)
    squeeze(copy)
    assert copy.query()["restore"]["status"] == "active"
    copy.save(image.with_name("again"))
    assert copy.digest() == digest
    restores_to(make_vm(accel=accel, **IDLE), image.with_name("again"), digest)


@pytest.mark.parametrize("backing", ["anonymous", "memfd"])
def test_swap_does_no_harm(swap, make_vm, accel, backing, tmp_path):
    def squeeze(vm):
        host.wait_for(lambda: page_out(vm) >= 6 * host.MIB, "QEMU to be swapped out", interval=0.1)

    survives(squeeze, functools.partial(make_vm, backing=backing), accel, tmp_path / "image")


def test_ksm_does_no_harm(ksm, make_vm, accel, tmp_path):
    make_vm(accel=accel, **IDLE).boot().stop()  # A twin to share pages with.

    def squeeze(vm):
        merged = Path(f"/proc/{vm.pid}/ksm_merging_pages")
        if not merged.exists():
            pytest.skip("needs Linux 5.19, to count merged pages")
        goal = read(KSM / "full_scans") + 2
        host.wait_for(
            lambda: read(KSM / "full_scans") >= goal and read(merged) * mmap.PAGESIZE > host.MIB,
            "KSM to merge the guest's pages",
        )

    survives(squeeze, make_vm, accel, tmp_path / "image")
