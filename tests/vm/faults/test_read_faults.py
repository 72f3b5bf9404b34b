# SPDX-License-Identifier: LGPL-2.1-or-later
"""A restore outlasts storage that falters, and gives the guest nothing in place of what is lost."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from specimen import (
    FOREVER_MS,
    HELD_OPEN,
    WORKING_PAGES,
    assert_dies_of,
    assert_runs_on,
    restore_info,
    wait_takeover,
)

from workloads.qmp import QmpError
from workloads.vm import MigrationError

either_source = pytest.mark.parametrize("io_uring", [True, False], ids=["io_uring", "pread"])


def outlast(disk, hits, action):
    """Runs an action that the disk's fault holds up, and heals the disk once it has been hit."""
    with ThreadPoolExecutor() as pool:
        running = pool.submit(action)
        try:
            while disk.hits < hits and not running.done():
                with pytest.raises(TimeoutError):
                    running.result(0.005)
            assert not running.done()
        finally:
            disk.heal()
        return running.result()


@pytest.mark.parametrize(
    ("engine", "properties"),
    [
        *((engine, {"x_io_uring": on}) for engine in ("qemu", "daemon") for on in (True, False)),
        ("qemu", {"restore": "eager"}),
        ("qemu", {"verify": True}),
    ],
    ids=str,
    indirect=["engine"],
)
def test_short_reads(new_vm, engine, properties, disk, image_on_disk):
    disk.inject("read", "short")
    vm = new_vm(**engine, **properties).restore(image_on_disk)
    assert_runs_on(vm)
    assert "took over" not in vm.wait_restore().get("reason", "")
    assert disk.hits


@either_source
@pytest.mark.parametrize(("effect", "hits"), [("fail", 10), ("stall", 1)])
def test_guest_waits_out_bad_reads(new_vm, engine, io_uring, effect, hits, disk, image_on_disk):
    vm = new_vm(**engine, **HELD_OPEN, x_io_uring=io_uring, retry_ms=FOREVER_MS)
    vm.restore(image_on_disk)
    disk.inject("read", effect)
    outlast(disk, hits, vm.guest.check)
    assert_runs_on(vm)
    assert restore_info(vm)["lost-blocks"] == 0


@either_source
def test_fill_waits_out_failing_reads(new_vm, engine, io_uring, specimen, disk, image_on_disk, rng):
    disk.inject("read", "fail", rng.choice(specimen.cold_blocks).offsets)
    vm = new_vm(**engine, x_io_uring=io_uring, retry_ms=FOREVER_MS).restore(image_on_disk)
    disk.wait_hits(5)
    vm.guest.touch(WORKING_PAGES)
    assert restore_info(vm)["status"] == "active"
    disk.heal()
    vm.wait_restore()
    assert_runs_on(vm)


@pytest.mark.parametrize("properties", [{"restore": "eager"}, {"verify": True}], ids=str)
def test_start_waits_out_failing_reads(new_vm, properties, specimen, disk, image_on_disk, rng):
    disk.inject("read", "fail", rng.choice(specimen.cold_blocks).offsets)
    vm = new_vm(**properties, retry_ms=FOREVER_MS)
    outlast(disk, 5, lambda: vm.restore(image_on_disk))
    assert_runs_on(vm)


@pytest.mark.parametrize("where", ["magic", "trailer"])
def test_opening_waits_out_failing_reads(new_vm, engine, where, specimen, disk, image_on_disk):
    offset = 0 if where == "magic" else specimen.path.stat().st_size - 1
    disk.inject("read", "fail", range(offset, offset + 1))
    vm = new_vm(**engine, retry_ms=FOREVER_MS)
    outlast(disk, 5, lambda: vm.restore(image_on_disk))
    assert_runs_on(vm)


def test_eager_restore_gives_up_in_the_end(new_vm, specimen, disk, image_on_disk, rng):
    disk.inject("read", "fail", rng.choice(specimen.cold_blocks).offsets)
    vm = new_vm(restore="eager", retry_ms=50)
    assert_dies_of(vm, "Input/output error", lambda: vm.restore(image_on_disk))


@pytest.fixture
def bereft(new_vm, engine, specimen, disk, image_on_disk, rng):
    """A running guest, one of whose blocks has been reported lost; and that block."""
    block = rng.choice(specimen.cold_blocks)
    disk.inject("read", "fail", block.offsets)
    vm = new_vm(**engine, retry_ms=50).restore(image_on_disk)
    cause = vm.qmp.wait_event("HALITE_RESTORE", status="failed")["data"]["cause"]
    assert f"block {block.number}:" in cause
    assert "Input/output error" in cause
    return vm, block


def test_guest_lives_until_it_needs_a_lost_block(bereft, accel, tmp_path):
    vm, block = bereft
    assert f"block {block.number}:" in vm.stderr
    vm.guest.touch(2 * WORKING_PAGES)
    assert restore_info(vm)["lost-blocks"] == 1

    # Either would put zeros in the block's place.
    with pytest.raises(QmpError, match="lost"):
        vm.save(tmp_path / "image")
    with pytest.raises((QmpError, MigrationError), match="lost"):
        vm.migrate(tmp_path / "stream")
    vm.guest.touch(WORKING_PAGES)
    assert_dies_of(vm, f"needs memory that is lost: block {block.number}:", vm.guest.check)


def test_lost_block_is_tried_again_when_needed(bereft, disk, tmp_path, assert_holds):
    vm, _ = bereft
    disk.heal()
    assert_runs_on(vm)
    vm.qmp.wait_event("HALITE_RESTORE", status="completed")
    vm.stop()
    vm.save(tmp_path / "image")
    assert_holds(tmp_path / "image", vm)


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
