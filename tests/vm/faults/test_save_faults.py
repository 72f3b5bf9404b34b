# SPDX-License-Identifier: LGPL-2.1-or-later
"""A save that fails says why, and costs neither the guest nor an earlier image."""

import contextlib
import os
import resource
import select
import shutil

import pytest
from specimen import FOREVER_MS, WORKING_PAGES, assert_dies_of, assert_runs_on

from workloads import host
from workloads.qmp import QmpError
from workloads.vm import MigrationError

EARLIER = b"an earlier image"
# halite-save to a path; halite-save to an fd; and what virsh save does.
ROUTES = ["path", "fd", "migrate"]


@pytest.fixture
def vm(new_vm):
    return new_vm().boot()


def begin_save(vm, route, fd, trace_ms=0):
    """Starts a save to an fd. Under halite-save the guest rewrites its memory meanwhile."""
    uri = vm.qmp.send_fd("image", fd)
    if route == "migrate":
        vm.stop()
        vm.forget_migration()
        vm.qmp("migrate", uri=uri)
    else:
        vm.qmp("halite-save", uri=uri, trace_ms=trace_ms)
        vm.guest.touch(WORKING_PAGES)


def wait_failure(vm, route):
    """Returns the cause, with the guest running as its manager would leave it."""
    with pytest.raises(MigrationError) as failure:
        vm.wait_migration() if route == "migrate" else vm.wait_save()
    info = vm.wait_save(check=False)
    assert info["status"] == "failed"
    vm.qmp.wait_event("HALITE_SAVE", status="failed", cause=info["cause"])
    if route == "migrate":
        assert info["cause"] in str(failure.value) or info["cause"] == "cancelled"
        vm.wait_status("paused")
        vm.cont()
    return info["cause"]


def fail_to_save(vm, route, path):
    if route == "path":
        vm.begin_save(path)
        vm.guest.touch(WORKING_PAGES)
    else:
        with open(path, "wb") as file:
            begin_save(vm, route, file.fileno())
    return wait_failure(vm, route)


@pytest.fixture
def assert_refused(halite, new_vm):
    """assert_refused(path): neither verify nor QEMU takes the partial file for an image."""

    def check(path):
        assert halite("verify", path, check=False).returncode == 1
        copy = new_vm()
        cause = "Cannot restore the Halite image" if path.stat().st_size else "migration"
        assert_dies_of(copy, cause, lambda: copy.restore(path))

    return check


@pytest.fixture
def assert_nothing_lost(vm, assert_refused):
    """After a failed save to `image`, in a directory that held only `earlier`."""

    def check(route, image, earlier):
        assert_runs_on(vm)
        assert earlier.read_bytes() == EARLIER
        assert set(earlier.parent.iterdir()) == {earlier, image}
        if route != "path":
            assert_refused(image)

    return check


def destination(directory, route):
    """Returns where to save, and an earlier image: at that very path, if the route names one."""
    earlier = directory / "earlier"
    earlier.write_bytes(EARLIER)
    return earlier if route == "path" else directory / "image", earlier


@pytest.fixture
def small_disk(root, tmp_path):
    """small_disk(bytes) mounts a file system of that size."""
    with contextlib.ExitStack() as undo:

        def mount(size):
            directory = tmp_path / "small"
            directory.mkdir()
            host.run("mount", "-t", "tmpfs", "-o", f"size={size}", "halite-test", directory)
            undo.callback(host.run, "umount", "--lazy", directory)
            return directory

        yield mount


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("point", ["at-once", "midway"])
def test_disk_fills_up(
    vm, accel, route, point, specimen, small_disk, rng, assert_nothing_lost, assert_holds
):
    room = 0 if point == "at-once" else rng.randrange(specimen.path.stat().st_size * 9 // 10)
    directory = small_disk(len(EARLIER) + room)
    image, earlier = destination(directory, route)
    cause = fail_to_save(vm, route, image)
    assert "No space left" in cause
    assert "free some space" in cause
    assert_nothing_lost(route, image, earlier)

    host.run("mount", "-o", "remount,size=32m", directory)
    vm.stop()
    vm.save(image)
    assert_holds(image, vm)


@pytest.mark.parametrize("missing_bytes", [1, 32, 33, 1000])
def test_room_runs_out_in_the_index(new_vm, missing_bytes, tmp_path, assert_refused):
    """A limit on file size is exact to the byte, and comes with a signal that must not kill."""
    # With compression, the size depends on which thread takes which batch.
    vm = new_vm(codec="none").boot()
    vm.stop()
    size = vm.save(tmp_path / "whole")["image-bytes"]
    resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, (size - missing_bytes,) * 2)
    with pytest.raises(MigrationError, match="File too large"):
        vm.save(tmp_path / "image", via="fd")
    assert_refused(tmp_path / "image")
    assert vm.status() == "paused"
    vm.cont()
    assert_runs_on(vm)


@pytest.mark.parametrize("route", ROUTES)
def test_write_fails(vm, route, specimen, disk, rng, assert_nothing_lost):
    image, earlier = destination(disk.backing, route)
    offset = rng.randrange(specimen.path.stat().st_size * 9 // 10)
    disk.inject("write", "fail", range(offset, offset + 1))
    assert "Input/output error" in fail_to_save(vm, route, disk.path / image.name)
    host.wait_for(lambda: not list(disk.backing.glob(".fuse_hidden*")), "FUSE to tidy up")
    assert_nothing_lost(route, image, earlier)


@pytest.mark.parametrize(
    ("route", "operation"), [*((route, "fsync") for route in ROUTES), ("path", "rename")]
)
def test_commit_fails(vm, route, operation, disk):
    image, earlier = destination(disk.backing, route)
    disk.inject(operation, "fail")
    assert "Input/output error" in fail_to_save(vm, route, disk.path / image.name)
    assert earlier.read_bytes() == EARLIER
    assert_runs_on(vm)


def test_short_writes_are_completed(vm, disk, assert_holds):
    disk.inject("write", "short")
    vm.stop()
    vm.save(disk.path / "image")
    assert disk.hits
    assert_holds(disk.backing / "image", vm)


def test_guest_runs_while_the_disk_hangs(vm, accel, disk, rng, halite):
    offset = rng.randrange(4 * host.MIB)
    disk.inject("write", "stall", range(offset, offset + 1))
    vm.begin_save(disk.path / "image")
    disk.wait_hits()
    assert_runs_on(vm)
    assert vm.query()["save"]["status"] == "active"
    disk.heal()
    vm.wait_save()
    halite("verify", disk.backing / "image")


@contextlib.contextmanager
def stalled_pipe(vm, route, rng):
    """Saves to a pipe, reads a seeded amount and lets it fill. Yields it and what was read."""
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        with open(writer, "wb"):
            begin_save(vm, route, writer)
            start = pipe.read(rng.randrange(1, 4 * host.MIB))
            host.wait_for(lambda: not select.select([], [writer], [], 0)[1], "the pipe to fill")
        assert vm.query()["save"]["status"] == "active"
        if route != "migrate":
            assert_runs_on(vm)
        yield pipe, start


@pytest.mark.parametrize("route", ["fd", "migrate"])
class TestStalledReader:
    def test_reads_on(self, vm, route, rng, tmp_path, new_vm):
        before = vm.guest.touch(100)
        with stalled_pipe(vm, route, rng) as (pipe, start):
            (tmp_path / "image").write_bytes(start + pipe.read())
        vm.wait_save()
        assert new_vm().restore(tmp_path / "image").guest.check() == before

    def test_goes_away(self, vm, accel, route, rng):
        with stalled_pipe(vm, route, rng):
            pass
        assert "its reader has gone" in wait_failure(vm, route)
        assert_runs_on(vm)

    def test_is_cancelled(self, vm, accel, route, rng, tmp_path, assert_refused):
        with stalled_pipe(vm, route, rng) as (pipe, start):
            vm.qmp("migrate_cancel" if route == "migrate" else "halite-cancel")
            assert wait_failure(vm, route) == "cancelled"
            (tmp_path / "image").write_bytes(start + pipe.read())
        assert_runs_on(vm)
        assert_refused(tmp_path / "image")

    def test_outlives_qemu(self, vm, route, rng, tmp_path, assert_refused):
        with stalled_pipe(vm, route, rng) as (pipe, start):
            vm.kill()
            (tmp_path / "image").write_bytes(start + pipe.read())
        assert_refused(tmp_path / "image")


def save_partly(vm, image):
    vm.begin_save(image, FOREVER_MS)
    vm.guest.touch(WORKING_PAGES)
    host.wait_for(lambda: vm.query()["save"]["image-bytes"] > host.MIB, "part to be written")


def test_cancel_keeps_the_earlier_image(vm, accel, tmp_path, assert_nothing_lost):
    image, earlier = destination(tmp_path, "path")
    save_partly(vm, image)
    vm.qmp("halite-cancel")
    assert wait_failure(vm, "path") == "cancelled"
    assert_nothing_lost("path", image, earlier)


def test_killed_qemu_leaves_only_the_earlier_image(vm, specimen, tmp_path):
    image = tmp_path / "image"
    shutil.copy(specimen.path, image)
    save_partly(vm, image)
    vm.kill()
    assert image.read_bytes() == specimen.path.read_bytes()
    assert list(tmp_path.iterdir()) == [image]


def test_killed_qemu_without_unnamed_files(vm, disk, assert_refused):
    """This file system has no O_TMPFILE, so the temporary file stays behind."""
    image, earlier = destination(disk.backing, "path")
    save_partly(vm, disk.path / image.name)
    vm.kill()
    assert earlier.read_bytes() == EARLIER
    (partial,) = set(disk.backing.iterdir()) - {earlier}
    assert_refused(partial)


def test_bad_destinations_are_refused_without_a_pause(vm, tmp_path):
    os.mkfifo(tmp_path / "unread")
    for uri, complaint in {
        f"file:{tmp_path}/absent/image": "No such file",
        f"file:{tmp_path}": "Is a directory",
        f"file:{tmp_path}/{'n' * 300}": "cannot create",
        f"file:{tmp_path}/unread": "cannot create",
        "file:": "cannot create",
        "fd:absent": "absent",
        "image": "file:PATH or fd:NAME",
    }.items():
        with pytest.raises(QmpError, match=complaint):
            vm.qmp("halite-save", uri=uri)
    assert not [event for event in vm.qmp.events if event["event"] == "STOP"]
    assert_runs_on(vm)


def test_read_only_fd_fails_the_save(vm, tmp_path):
    image, _ = destination(tmp_path, "path")
    with open(image, "rb") as file:
        begin_save(vm, "fd", file.fileno())
    assert "cannot write" in wait_failure(vm, "fd")
    assert_runs_on(vm)
