# SPDX-License-Identifier: LGPL-2.1-or-later
"""A guest that is told to stop while Halite holds it is stopped afterwards."""

import os
import signal
import socket

import pytest
from steps import FOREVER_MS, HELD_RESTORE, SMALL, runs_on

from workloads import host
from workloads.held_save import HeldSave
from workloads.qmp import QmpError
from workloads.vm import MigrationError

FILE_BACKED = ["-object", "memory-backend-memfd,id=ram,size=32M,share=off"]
FILE_BACKED += ["-machine", "memory-backend=ram"]


def stays_paused(vm):
    """Its disks could be snapshotted now: it has not run since its events were last cleared."""
    assert vm.status() == "paused"
    assert "RESUME" not in [event["event"] for event in vm.qmp.events]
    vm.cont()
    runs_on(vm)


@pytest.mark.parametrize("end", ["completed", "cancelled", "broken"])
def test_stop_during_a_stopped_save_is_remembered(make_vm, end, tmp_path):
    vm = make_vm(args=FILE_BACKED, **SMALL).boot()
    with HeldSave(vm, tmp_path / "image") as save:
        assert vm.status() == "finish-migrate"
        vm.qmp.events.clear()
        vm.stop()
        with pytest.raises(QmpError, match="not finalized"):
            vm.cont()
        if end == "completed":
            save.finish()
        elif end == "cancelled":
            vm.qmp("halite-cancel")
        else:
            save.close()
        assert (vm.wait_save(check=False)["status"] == "completed") == (end == "completed")
    stays_paused(vm)

    assert vm.save(tmp_path / "again")["mode"] == "stopped"
    runs_on(vm)


def test_stop_during_a_lazy_save_is_remembered(make_vm, tmp_path):
    vm = make_vm(**SMALL).boot()
    with HeldSave(vm, tmp_path / "image") as save:
        vm.stop()
        vm.qmp.events.clear()
        assert save.finish()["mode"] == "lazy"
    stays_paused(vm)


def test_stop_during_a_migrate_that_is_cancelled_is_remembered(make_vm, halited, tmp_path):
    """`cont` can get in while `migrate` waits for a restore, so the save finds a running guest."""
    make_vm(**SMALL).boot().save(tmp_path / "image")
    options = {"daemon": halited.socket, "daemon-timeout-ms": FOREVER_MS, **HELD_RESTORE}
    vm = make_vm(halite=options, **SMALL).restore(tmp_path / "image", run=False)
    vm.digest()  # So that the guest can run, and stop, without the worker.
    worker = vm.query()["restore"]["worker-pid"]
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb"):
        vm.forget_migration()
        os.kill(worker, signal.SIGSTOP)
        vm.qmp("migrate", uri=vm.qmp.send_fd("stalled", writing))
        vm.cont()
        os.kill(worker, signal.SIGCONT)
        vm.wait_status("finish-migrate")
        vm.qmp.events.clear()
        vm.stop()
        vm.qmp("migrate_cancel")
        with pytest.raises(MigrationError, match="cancelled"):
            vm.wait_migration()
    stays_paused(vm)


@pytest.mark.parametrize(("commands", "status"), [("stop", "paused"), ("stop cont", "running")])
def test_stop_during_an_eager_restore_is_remembered(make_vm, commands, status, tmp_path):
    make_vm(**SMALL).boot().save(tmp_path / "image")
    image = (tmp_path / "image").read_bytes()
    vm = make_vm(**SMALL).start("-incoming", "defer")
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb") as pipe:
        vm.qmp("migrate-incoming", uri=vm.qmp.send_fd("image", reading))
        pipe.write(image[: len(image) // 2])
        assert vm.query()["restore"]["status"] == "active"
        for command in commands.split():
            vm.qmp(command)
        pipe.write(image[len(image) // 2 :])
    vm.wait_migration()
    assert vm.status() == status


def test_a_debugger_that_resumes_the_guest_fails_a_stopped_save(make_vm, tmp_path):
    """Unlike `cont`, its request is not refused, and the image would mix two instants."""
    gdb = ["-gdb", f"unix:{tmp_path / 'gdb'},server=on,wait=off"]
    vm = make_vm(args=[*FILE_BACKED, *gdb], idle=True, **SMALL).boot()
    with HeldSave(vm, tmp_path / "image") as save, socket.socket(socket.AF_UNIX) as debugger:
        debugger.connect(str(tmp_path / "gdb"))
        debugger.sendall(b"$c#63")
        vm.wait_status("running")
        vm.guest.touch(4096)
        save.let_through()
        assert "resumed during the save" in vm.wait_save(check=False).get("cause", "")
        runs_on(vm)


@pytest.fixture
def disks(make_vm, tmp_path):
    """A running guest with the node `disk`, and the nodes `a` and `b` ready to go on top of it."""
    vm = make_vm(**SMALL).boot()
    for name in ("disk", "a", "b"):
        host.run("qemu-img", "create", "-f", "qcow2", tmp_path / name, "1M")
        file = {"driver": "file", "filename": str(tmp_path / name)}
        vm.qmp("blockdev-add", driver="qcow2", node_name=name, file=file, backing=None)
    return vm


def snapshot(vm, node, overlay):
    action = {"type": "blockdev-snapshot", "data": {"node": node, "overlay": overlay}}
    vm.qmp("transaction", actions=[action])


def test_the_guest_pauses_at_the_snapshot_that_was_named(disks, tmp_path):
    vm = disks
    vm.qmp("halite-pause-at-snapshot", overlay=str(tmp_path / "a"))
    vm.qmp("halite-pause-at-snapshot", overlay=str(tmp_path / "b"))
    snapshot(vm, "disk", "a")
    assert vm.status() == "running" and "snapshot-pause-us" not in vm.query()
    snapshot(vm, "a", "b")
    assert vm.status() == "paused"
    before = vm.query()["snapshot-pause-us"]
    vm.save(tmp_path / "image")
    assert vm.status() == "paused" and vm.query()["snapshot-pause-us"] > before
    vm.cont()
    vm.stop()
    assert "snapshot-pause-us" not in vm.query()


def test_a_snapshot_that_fails_pauses_the_guest_once(disks, tmp_path):
    vm = disks
    vm.qmp("halite-pause-at-snapshot", overlay=str(tmp_path / "a"))
    with pytest.raises(QmpError, match="missing"):
        snapshot(vm, "missing", "a")
    assert vm.status() == "paused"
    vm.cont()
    snapshot(vm, "disk", "a")
    assert vm.status() == "running"
