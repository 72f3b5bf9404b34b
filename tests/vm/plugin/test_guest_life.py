# SPDX-License-Identifier: LGPL-2.1-or-later
"""What a host does to a guest during a lazy save or restore works, or is refused cleanly.

test_debian.py has what needs the guest's own drivers.
"""

import contextlib
import fcntl
import os
import signal

import pytest
from steps import (
    FOREVER_MS,
    HELD_RESTORE,
    SMALL,
    is_stock_stream,
    migrate_live,
    restores_to,
    runs_on,
)

from workloads import host
from workloads.held_save import HeldSave
from workloads.qmp import QmpError
from workloads.vm import VM, Config


class Lives:
    """Guests in the midst of lazy work, all from one instant."""

    def __init__(self, make_vm, daemon, image, **machine):
        self.make_vm, self.daemon, self.image = make_vm, daemon, image
        self.machine = {"idle": True, **SMALL, **machine}

    def new(self, **options):
        return self.make_vm(halite={"record-ms": 0, **options}, **self.machine)

    def paused(self):
        vm = self.new().boot()
        vm.stop()
        return vm, vm.digest()

    def restores_to(self, digest):
        restores_to(self.new(), self.image, digest)

    @contextlib.contextmanager
    def save(self):
        """Afterwards the save completes, and its image is the instant."""
        vm, digest = self.paused()
        with HeldSave(vm, self.image) as save:
            vm.cont()
            vm.guest.touch(100)
            yield vm
            assert save.finish()["mode"] == "lazy"
        self.restores_to(digest)

    @contextlib.contextmanager
    def restore(self):
        with self.new().boot() as source:
            source.save(self.image)
        vm = self.new(daemon=self.daemon.socket, **HELD_RESTORE).restore(self.image)
        vm.guest.touch(100)
        info = vm.query()["restore"]
        assert info["status"] == "active" and info["installed-blocks"] < info["blocks"] / 2
        yield vm


@pytest.fixture
def lives(make_vm, halited, tmp_path):
    room = ["-m", "slots=2,maxmem=1G", "-smp", "2,maxcpus=3"]
    return Lives(make_vm, halited, tmp_path / "image", args=room)


@pytest.fixture(params=["save", "restore"])
def during(request, lives):
    return getattr(lives, request.param)


def test_reset(during):
    with during() as vm:
        boots = vm.guest.console().count("ready")
        vm.qmp("system_reset")
        host.wait_for(lambda: vm.guest.console().count("ready") > boots, "the guest to boot")
        runs_on(vm)
    runs_on(vm)


def test_hot_plug_of_memory_a_vcpu_and_a_device(during):
    with during() as vm:
        vm.qmp("object-add", qom_type="memory-backend-ram", id="more", size=128 * host.MIB)
        vm.qmp("device_add", driver="pc-dimm", memdev="more")
        vm.qmp("device_add", driver="virtio-net-pci")  # Its ROM is a new RAM block.
        (free,) = [cpu for cpu in vm.qmp("query-hotpluggable-cpus") if "qom-path" not in cpu]
        vm.qmp.execute("device_add", {"driver": free["type"], **free["props"]})
        runs_on(vm)
    assert vm.qmp("query-memory-size-summary")["plugged-memory"] == 128 * host.MIB
    assert vm.save(vm.directory / "larger")["total-bytes"] >= 160 * host.MIB
    runs_on(vm)


def test_virtio_mem_cannot_be_plugged(during):
    with during() as vm:
        vm.qmp("object-add", qom_type="memory-backend-ram", id="more", size=128 * host.MIB)
        with pytest.raises(QmpError, match="Discarding RAM is disabled"):
            vm.qmp("device_add", driver="virtio-mem-pci", memdev="more")
        runs_on(vm)


@pytest.mark.parametrize("how", ["quit", "SIGTERM"])
def test_a_clean_exit_finishes_the_save(lives, how):
    vm, digest = lives.paused()
    vm.begin_save(lives.image, FOREVER_MS)
    vm.cont()
    vm.guest.touch(100)
    assert not lives.image.exists()
    if how == "SIGTERM":
        vm.process.terminate()
    assert (vm.quit() if how == "quit" else vm.wait_exit()) == 0
    lives.restores_to(digest)


def test_sigterm_while_a_save_waits_for_a_restore(lives, tmp_path):
    with lives.new().boot() as source:
        source.save(lives.image)
    options = {"daemon": lives.daemon.socket, "daemon-timeout-ms": FOREVER_MS, **HELD_RESTORE}
    vm = lives.new(**options).restore(lives.image, run=False)
    worker = vm.query()["restore"]["worker-pid"]
    os.kill(worker, signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        vm.qmp.execute("halite-save", {"uri": f"file:{tmp_path / 'again'}"}, timeout=0.3)
    vm.process.terminate()

    assert vm.wait_exit() == 0
    assert list(tmp_path.iterdir()) == [lives.image]


def is_in_use(path):
    """Only whoever has a file open alone gets a write lease."""
    with open(path) as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except BlockingIOError:
            return True
    return False


def test_quit_during_a_restore_lets_go_of_the_image(lives):
    with lives.restore() as vm:
        assert lives.daemon.workers() and is_in_use(lives.image)
        assert vm.quit() == 0
    host.wait_for(lambda: not lives.daemon.workers(), "the worker to end")
    host.wait_for(lambda: not is_in_use(lives.image), "the image to be closed")
    runs_on(lives.new().restore(lives.image))


def test_live_migration_is_refused_until_a_save_is_over(lives):
    with lives.save() as vm, pytest.raises(QmpError, match="Halite save is under way"):
        migrate_live(vm, lives.new())
    migrates(vm, lives.new())


def migrates(vm, target):
    migrate_live(vm, target)
    vm.wait_status("postmigrate")
    assert target.digest() == vm.digest()
    target.cont()
    runs_on(target)


def test_live_migration_finishes_a_restore(lives):
    with lives.restore() as vm:
        migrates(vm, lives.new())
    assert vm.query()["restore"]["status"] == "completed"


def test_live_migration_cuts_a_trace_short(lives):
    vm = lives.new().boot()
    vm.qmp("halite-trace", trace_ms=FOREVER_MS)
    migrates(vm, lives.new())
    assert vm.query()["save"]["status"] == "completed"


@pytest.fixture(scope="session")
def write_protection(halite_qemu):
    with VM(Config(halite=None)) as vm:
        try:
            vm.start("-S").set_capabilities("background-snapshot")
        except QmpError as error:
            pytest.skip(f"needs background-snapshot: {error}")


def test_background_snapshot_cannot_be_switched_on(write_protection, during):
    """It needs a userfaultfd of its own on the same memory."""
    with during() as vm:
        with pytest.raises(QmpError, match="not compatible with guest memory"):
            vm.set_capabilities("background-snapshot")
        runs_on(vm)


def test_background_snapshot_that_is_on_already(write_protection, lives, tmp_path):
    source = lives.new().boot()
    source.set_capabilities("background-snapshot")
    with HeldSave(source, lives.image) as save:
        with pytest.raises(QmpError, match="Halite save is under way"):
            source.migrate(tmp_path / "stream", "file")
        save.finish()
    runs_on(source)

    vm = lives.new(**HELD_RESTORE).start("-incoming", "defer")
    vm.set_capabilities("background-snapshot")
    vm.load(lives.image)
    vm.wait_status("running")
    assert vm.query()["restore"]["status"] == "active"
    vm.migrate(tmp_path / "stream", "file")
    assert is_stock_stream(tmp_path / "stream")
    runs_on(vm)
    runs_on(lives.new().restore(tmp_path / "stream"))


def test_savevm_and_loadvm(make_vm, halited, tmp_path):
    host.run("qemu-img", "create", "-f", "qcow2", tmp_path / "disk", "1M")
    disk = ["-drive", f"if=none,file={tmp_path / 'disk'},file.locking=off"]
    lives = Lives(make_vm, halited, tmp_path / "image", args=disk)
    with lives.save() as vm:
        assert "Halite save is under way" in vm.qmp.human("savevm refused")
    vm.kill()
    with lives.restore() as vm:
        assert vm.qmp.human("savevm kept") == ""
        runs_on(vm)
    vm.kill()
    with lives.restore() as vm:
        assert vm.qmp.human("loadvm kept") == ""
        runs_on(vm)
