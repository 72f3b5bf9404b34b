# SPDX-License-Identifier: LGPL-2.1-or-later
"""A restore outlasts storage that falters for a moment, and nobody need know."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from specimen import (
    FOREVER_MS,
    HELD_OPEN,
    WORKING_PAGES,
    assert_dies_of,
    assert_runs_on,
    restore_info,
)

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


@pytest.mark.parametrize("effect", ["fail", "stall"])
@pytest.mark.parametrize("where", ["magic", "trailer"])
def test_monitor_answers_while_the_image_cannot_be_opened(
    new_vm, effect, where, specimen, disk, image_on_disk
):
    offset = 0 if where == "magic" else specimen.path.stat().st_size - 1
    disk.inject("read", effect, range(offset, offset + 1))
    vm = new_vm(retry_ms=FOREVER_MS).start("-S", "-incoming", "defer")
    vm.qmp("migrate-incoming", uri=f"file:{image_on_disk}")
    disk.wait_hits()
    assert vm.status() == "inmigrate"
    disk.heal()
    vm.wait_migration()
    vm.cont()
    assert_runs_on(vm)


def test_eager_restore_gives_up_in_the_end(new_vm, specimen, disk, image_on_disk, rng):
    disk.inject("read", "fail", rng.choice(specimen.cold_blocks).offsets)
    vm = new_vm(restore="eager", retry_ms=50)
    assert_dies_of(vm, "Input/output error", lambda: vm.restore(image_on_disk))
