# SPDX-License-Identifier: LGPL-2.1-or-later
"""Whoever would write to an image waits until no guest needs it, however long that takes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from specimen import (
    FOREVER_MS,
    HELD_OPEN,
    WORKING_PAGES,
    assert_dies_of,
    assert_runs_on,
    restore_info,
    status_of,
    wait_takeover,
)

from workloads import host, without
from workloads.halited import Halited

# As under libvirt, QEMU cannot guard its own image.
NO_GUARD = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]


def overwrite(vm, image):
    with open(image, "r+b") as file:
        file.write(bytes(image.stat().st_size))


def replace(vm, image):
    image.with_name("other").write_text("another file")
    image.with_name("other").rename(image)


def migrate_onto(vm, image):
    vm.stop()
    vm.migrate(image, "file")
    vm.cont()


CHANGES = {
    "unlinked": lambda vm, image: image.unlink(),
    "renamed": lambda vm, image: image.rename(image.with_name("other")),
    "replaced": replace,
    "truncated": lambda vm, image: os.truncate(image, 0),
    "overwritten": overwrite,
    "migrated-onto": migrate_onto,
    "saved-onto": lambda vm, image: vm.save(image),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("server", ["qemu", "daemon", "takeover"])
def test_image_changes_in_mid_restore(new_vm, change, server, halited, target, image, rng):
    vm = new_vm(daemon="" if server == "qemu" else halited.socket, **HELD_OPEN)
    vm.restore(image, via="file" if change.endswith("onto") else "fd")
    vm.guest.touch(rng.randrange(1, WORKING_PAGES))
    if server == "takeover":
        target(restore_info(vm)["worker-pid"]).kill()
        wait_takeover(vm)
    info = restore_info(vm)
    assert (info["status"], info["leased"]) == ("active", True)
    assert info["read-bytes"] < info["total-bytes"]

    CHANGES[change](vm, image)
    assert_runs_on(vm)
    if change.endswith("onto"):
        assert_runs_on(new_vm().restore(image))


@pytest.mark.parametrize("mishap", [None, "kill", "freeze"])
def test_lease_from_the_daemon_protects_anothers_image(
    root, new_vm, mishap, halited, target, image
):
    """As under libvirt, QEMU can neither take this lease nor give it up."""
    os.chown(image, 12345, 12345)
    vm = new_vm(
        prefix=["setpriv", "--bounding-set=-lease", "--inh-caps=-lease"],
        daemon=halited.socket,
        daemon_timeout_ms=400 if mishap == "freeze" else FOREVER_MS,
        **HELD_OPEN,
    ).restore(image)
    assert restore_info(vm)["leased"]
    if mishap:
        getattr(target(restore_info(vm)["worker-pid"]), mishap)()
    os.truncate(image, 0)
    vm.wait_restore()
    assert_runs_on(vm)


def test_image_that_is_open_for_writing_is_read_at_once(new_vm, engine, image):
    with open(image, "r+b") as writer:
        vm = new_vm(**engine, **HELD_OPEN).restore(image)
        writer.truncate(0)
    assert "open for writing" in restore_info(vm)["reason"]
    assert_runs_on(vm)


@pytest.mark.parametrize(
    ("change", "cause"), [("truncated", "cut short"), ("overwritten", "checksum")]
)
def test_unleased_image_that_changes_never_reaches_the_guest(new_vm, engine, change, cause, image):
    with open(image, "r+b"):
        vm = new_vm(**engine, **HELD_OPEN, restore="lazy", retry_ms=50).restore(image)
    vm.guest.ping()
    assert not restore_info(vm)["leased"]
    CHANGES[change](vm, image)
    assert_dies_of(vm, cause, vm.guest.check)


@pytest.fixture
def stalled(root, specimen, disk, image_on_disk, rng):
    """An image that cannot be read to its end until the disk is healed."""
    disk.inject("read", "stall", rng.choice(specimen.cold_blocks).offsets)
    return image_on_disk


class Writer(subprocess.Popen):
    """Truncates a file as it opens it. With O_NONBLOCK, a mere lease makes that fail at once."""

    def __init__(self, path, flags=os.O_NONBLOCK):
        script = f"import os, sys; os.open(sys.argv[1], {os.O_WRONLY | os.O_TRUNC | flags})"
        super().__init__([sys.executable, "-I", "-c", script, path])

    def __exit__(self, *_):
        self.kill()
        self.wait()

    def wait_until_guarded(self):
        def is_held():
            assert self.poll() is None, "the writer was not held"
            return "fanotify" in Path(f"/proc/{self.pid}/wchan").read_text()

        host.wait_for(is_held, "the writer to be held")


def open_blocker_of(vm):
    worker = restore_info(vm)["worker-pid"]
    (open_blocker,) = Path(f"/proc/{worker}/task/{worker}/children").read_text().split()
    return int(open_blocker)


def assert_outlasts_a_writer(vm, image, disk):
    with Writer(image) as writer:
        writer.wait_until_guarded()
        vm.guest.ping()
        assert restore_info(vm)["status"] == "active"
        disk.heal()
        assert writer.wait(host.TIMEOUT_S) == 0
    assert image.stat().st_size == 0
    assert_runs_on(vm)


@pytest.mark.parametrize("killed", ["nothing", "worker", "worker and supervisor"])
def test_halited_starts_the_guest_at_once_and_holds_a_writer(
    new_vm, killed, halited, stalled, disk, target
):
    # A worker that hands over is gone before it can be killed.
    vm = new_vm(NO_GUARD, daemon=halited.socket, x_huge_fill=killed == "nothing").restore(stalled)
    info = restore_info(vm)
    assert info["guarded"] and "reason" not in info
    if "supervisor" in killed:
        target(halited.pid).kill()
    if "worker" in killed:
        target(info["worker-pid"]).kill()
    assert_outlasts_a_writer(vm, stalled, disk)


def test_privileged_qemu_holds_a_writer_by_itself(new_vm, stalled, disk):
    assert_outlasts_a_writer(new_vm().restore(stalled), stalled, disk)


@pytest.mark.slow
def test_writer_is_held_for_longer_than_a_lease_lasts(new_vm, halited, stalled, disk):
    vm = new_vm(NO_GUARD, daemon=halited.socket).restore(stalled)
    with Writer(stalled, flags=0) as writer:
        time.sleep(int(Path("/proc/sys/fs/lease-break-time").read_text()) + 5)
        assert writer.poll() is None
        disk.heal()
        assert writer.wait(host.TIMEOUT_S) == 0
    assert_runs_on(vm)


def test_readers_are_not_held_and_hurry_nothing(root, new_vm, halited, specimen, image):
    first = new_vm(NO_GUARD, daemon=halited.socket, **HELD_OPEN).restore(image)
    assert image.read_bytes() == specimen.path.read_bytes()
    second = new_vm(NO_GUARD, daemon=halited.socket, **HELD_OPEN).restore(image)
    for vm in (first, second):
        info = restore_info(vm)
        assert (info["status"], info["engine"], info["guarded"]) == ("active", "daemon", True)
    image.write_bytes(b"")
    assert_runs_on(first)
    assert_runs_on(second)


def test_guard_that_is_killed_is_replaced_once_halited_is_back(
    new_vm, halited, stalled, disk, target
):
    vm = new_vm(NO_GUARD, daemon=halited.socket, x_huge_fill=False).restore(stalled)
    supervisor, open_blocker = target(halited.pid), target(open_blocker_of(vm))
    supervisor.kill()
    supervisor.wait_gone()
    open_blocker.kill()
    host.wait_for(lambda: not restore_info(vm)["guarded"], "QEMU to miss its guard")
    assert "guard has died" in vm.stderr
    with Halited(socket=halited.socket):
        host.wait_for(lambda: restore_info(vm)["guarded"], "a new guard")
        assert_outlasts_a_writer(vm, stalled, disk)


def test_open_blocker_is_confined_and_goes_with_its_guest(root, new_vm, halited, image, target):
    vm = new_vm(daemon=halited.socket, **HELD_OPEN).restore(image)
    open_blocker = target(open_blocker_of(vm))
    fds = Path(f"/proc/{open_blocker.pid}/fd")
    host.wait_for(lambda: len(list(fds.iterdir())) == 2, "the open blocker to close all else")
    cap_lease = 1 << 28
    status = status_of(open_blocker.pid)
    assert (int(status["CapPrm"][0], 16), status["Seccomp"]) == (cap_lease, ["2"])
    # Through the group, QEMU could open any file.
    assert not [fd for fd in Path(f"/proc/{vm.pid}/fd").iterdir() if "fanotify" in os.readlink(fd)]
    vm.kill()
    open_blocker.wait_gone()


def test_without_a_guard_the_guest_waits_for_its_memory_and_says_why(new_vm, stalled, disk):
    vm = new_vm(NO_GUARD).start("-S", "-incoming", "defer")
    vm.qmp("migrate-incoming", uri=f"file:{stalled}")
    why = host.wait_for(lambda: restore_info(vm).get("waiting"), "a reason")
    assert "run halited" in why and "restore=lazy" in why and why in vm.stderr
    disk.wait_hits()
    assert vm.status() == "inmigrate"
    disk.heal()
    vm.wait_migration()
    info = restore_info(vm)
    assert (info["installed-blocks"], info["reason"]) == (info["blocks"], why)
    stalled.write_bytes(b"")
    vm.cont()
    assert_runs_on(vm)


def test_guest_that_is_held_back_is_not_started_if_a_block_is_lost(
    root, new_vm, specimen, disk, image_on_disk, rng
):
    disk.inject("read", "fail", rng.choice(specimen.cold_blocks).offsets)
    vm = new_vm(NO_GUARD, retry_ms=50)
    assert_dies_of(vm, "Cannot restore", lambda: vm.restore(image_on_disk))


def test_restore_lazy_starts_the_guest_without_a_guard(new_vm, stalled):
    vm = new_vm(NO_GUARD, restore="lazy").restore(stalled)
    vm.guest.ping()
    assert not restore_info(vm)["guarded"]


def test_image_without_a_name_needs_no_guard(root, new_vm, image):
    vm = new_vm(NO_GUARD, record_ms=FOREVER_MS).start("-S", "-incoming", "defer")
    with open(image, "rb") as file:
        image.unlink()
        vm.qmp("migrate-incoming", uri=vm.qmp.send_fd("image", file.fileno()))
    vm.wait_migration()
    assert "starts only once" not in restore_info(vm)["reason"]


def test_shared_file_system_without_leases_is_lazy_with_halited(new_vm, stalled, disk):
    no_leases = without.prefix("leases")
    with Halited(prefix=no_leases) as halited:
        vm = new_vm([*NO_GUARD, *no_leases], daemon=halited.socket).restore(stalled)
        info = restore_info(vm)
        assert (info["mode"], info["leased"], info["guarded"]) == ("lazy", False, True)
        assert_outlasts_a_writer(vm, stalled, disk)


def test_readers_pass_on_a_file_system_without_leases(new_vm, specimen, image_on_disk):
    no_leases = without.prefix("leases")
    with Halited(prefix=no_leases) as halited:
        vms = [new_vm([*NO_GUARD, *no_leases], daemon=halited.socket, **HELD_OPEN) for _ in "ab"]
        for vm in vms:
            vm.restore(image_on_disk)
        assert image_on_disk.read_bytes() == specimen.path.read_bytes()
        for vm in vms:
            info = restore_info(vm)
            assert (info["status"], info["engine"], info["guarded"]) == ("active", "daemon", True)


def test_readers_pass_again_once_a_writer_has_given_up(new_vm, halited, stalled):
    new_vm(NO_GUARD, daemon=halited.socket).restore(stalled)
    with Writer(stalled) as writer:
        writer.wait_until_guarded()
    subprocess.run(
        ["head", "-c1", stalled], capture_output=True, check=True, timeout=host.TIMEOUT_S
    )


def test_shared_file_system_without_leases_or_halited_is_eager(new_vm, image_on_disk):
    info = restore_info(new_vm([*NO_GUARD, *without.prefix("leases")]).restore(image_on_disk))
    assert info["mode"] == "eager"
    assert "on FUSE" in info["reason"] and "run halited" in info["reason"]
