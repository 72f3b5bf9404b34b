# SPDX-License-Identifier: LGPL-2.1-or-later
"""A vhost-user back end neither sees nor leaves a wrong byte, though it maps RAM for itself."""

import contextlib
import dataclasses
import random
import shutil

import pytest
from block_driver import READ, SLOT, WRITE, BlockDriver, qtest_args
from steps import HELD_RESTORE, SMALL, runs_on

from workloads import host, usage, vhost_user, without
from workloads.held_save import HeldSave
from workloads.qmp import QmpError

# What the guest has filled, all over; and a page that it has not.
FILLED, LENGTH = 8 * host.MIB, 16 * host.MIB
UNUSED = 0x60000


@pytest.fixture
def disk(tmp_path):
    if not shutil.which(vhost_user.PROGRAM):
        pytest.skip(f"needs {vhost_user.PROGRAM}")
    (tmp_path / "disk").write_bytes(random.Random(1).randbytes(host.MIB) + bytes(LENGTH))
    return tmp_path / "disk"


@pytest.fixture
def new_vm(make_vm, disk):
    """Gives a machine with a back end of its own, which `daemon` has the arguments of."""
    with contextlib.ExitStack() as stack:

        def new(backing="memfd", daemon=None, plugged=True, **fields):
            server = stack.enter_context(vhost_user.StorageDaemon(disk, **(daemon or {})))
            stack.callback(lambda: print(f"The back end said: {server.stderr}"))
            args = server.device_args(SLOT) if plugged else server.chardev_args()
            vm = make_vm(backing=backing, args=args, idle=True, **SMALL, **fields)
            args += qtest_args(vm)
            vm.back_end = server
            return vm

        yield new


def can_fault(vm):
    return any("userfaultfd" in name for name in usage.open_files(vm.back_end.pid))


def plug(vm):
    vm.qmp("device_add", driver="vhost-user-blk-pci", chardev="vhost", num_queues=1, addr=str(SLOT))


def save_with_a_live_disk(source, image):
    """Returns the part of memory that the tests aim at."""
    with BlockDriver(source.boot()) as driver:
        driver.set_up()
        driver.do(READ, 0, UNUSED, 512)
    info = source.save(image)
    assert info["mode"] == "stopped" and "vhost-user" in info["reason"]
    probe = source.qmp("halite-probe")
    assert (probe["lazy"], probe["lazy-restore"]) == (False, True)
    source.qmp("halite-trace", trace_ms=0)
    source.wait_save()
    runs_on(source)
    source.stop()
    source.save(image)
    return source.read_memory(FILLED, LENGTH)


def exchange(vm, disk, memory):
    """The back end reads pages that are not in yet, and writes part of one."""
    with BlockDriver(vm) as driver:
        driver.do(READ, 512, UNUSED + 512, 512)
        driver.do(WRITE, host.MIB, FILLED, LENGTH // 2)
    stored = disk.read_bytes()
    assert stored[host.MIB : host.MIB + LENGTH // 2] == memory[: LENGTH // 2]
    assert vm.read_memory(UNUSED + 512, 512) == stored[512:1024]
    return stored


@pytest.mark.parametrize("backing", ["memfd", "hugetlb-shared"], indirect=True)
@pytest.mark.parametrize("engine", ["daemon", "qemu", "killed"])
def test_a_back_end_waits_for_single_pages(root, new_vm, disk, halited, backing, engine, tmp_path):
    memory = save_with_a_live_disk(new_vm(backing), tmp_path / "image")
    options = {"daemon": "" if engine == "qemu" else halited.socket, **HELD_RESTORE}
    copy = new_vm(backing, halite=options).restore(tmp_path / "image")
    assert can_fault(copy)
    if engine == "killed":
        halited.kill_workers()
    copy.stop()
    copy.cont()
    assert exchange(copy, disk, memory)[:512] == copy.read_memory(UNUSED, 512)
    info = copy.query()["restore"]
    assert (info["mode"], info["status"]) == ("lazy", "active")

    copy.save(tmp_path / "again")
    host.wait_for(lambda: not can_fault(copy), "the back end to give up its userfaultfd")
    assert "halite-relay" not in usage.thread_names(copy.pid)
    exchange(copy, disk, memory)
    runs_on(copy)


@pytest.mark.parametrize("backing", ["memfd", "hugetlb-shared"], indirect=True)
def test_a_back_end_that_cannot_wait_starts_once_all_is_in(new_vm, disk, backing, tmp_path):
    memory = save_with_a_live_disk(new_vm(backing), tmp_path / "image")
    daemon = {"prefix": without.prefix("userfaultfd")}
    copy = new_vm(backing, daemon, halite=HELD_RESTORE).restore(tmp_path / "image")
    copy.guest.ping()
    copy.stop()
    copy.cont()
    assert copy.query()["restore"]["status"] == "active"
    assert not any("memory-backend" in name for name in usage.mapped_files(copy.back_end.pid))

    exchange(copy, disk, memory)
    assert copy.wait_restore()["mode"] == "lazy"
    runs_on(copy)


@pytest.mark.parametrize("backing", ["memfd", "hugetlb-shared"], indirect=True)
def test_a_back_end_whose_mapping_cannot_be_found_starts_once_all_is_in(
    root, new_vm, disk, backing, tmp_path
):
    memory = save_with_a_live_disk(new_vm(backing), tmp_path / "image")
    copy = new_vm(backing, halite=HELD_RESTORE)
    hide = f'mount -t tmpfs none /proc/{copy.back_end.pid} && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", hide, "sh"]
    copy.config = dataclasses.replace(copy.config, prefix=prefix)
    copy.restore(tmp_path / "image").guest.ping()
    assert copy.query()["restore"]["status"] == "active"
    exchange(copy, disk, memory)
    if "does not tell where" not in copy.stderr:
        pytest.skip(f"needs a {vhost_user.PROGRAM} that does not tell where it maps RAM")
    assert copy.wait_restore()["mode"] == "lazy"
    runs_on(copy)


@pytest.mark.parametrize("faults", [True, False], ids=["with-faults", "without"])
def test_a_back_end_that_is_plugged_in_mid_restore(root, new_vm, disk, faults, tmp_path):
    source = new_vm(plugged=False).boot()
    source.stop()
    assert source.save(tmp_path / "image")["mode"] == "lazy"
    daemon = {"prefix": [] if faults else without.prefix("userfaultfd")}
    copy = new_vm(daemon=daemon, plugged=False, halite=HELD_RESTORE).restore(tmp_path / "image")
    plug(copy)
    with BlockDriver(copy) as driver:
        driver.set_up()
    exchange(copy, disk, source.read_memory(FILLED, LENGTH))
    assert copy.query()["restore"]["status"] == ("active" if faults else "completed")
    runs_on(copy)


def test_memory_that_is_plugged_in_under_a_back_end(root, new_vm, disk, tmp_path):
    slots = ["-m", "slots=1,maxmem=1G"]
    source, copy = new_vm(), new_vm(halite=HELD_RESTORE)
    for vm in (source, copy):
        vm.config.args.extend(slots)
    memory = save_with_a_live_disk(source, tmp_path / "image")
    copy.restore(tmp_path / "image")
    copy.qmp("object-add", qom_type="memory-backend-memfd", id="more", size=128 * host.MIB)
    copy.qmp("device_add", driver="pc-dimm", memdev="more")
    copy.wait_restore()
    exchange(copy, disk, memory)
    runs_on(copy)


def test_no_memory_stays_packed_that_a_back_end_maps(new_vm, disk, tmp_path):
    with new_vm() as source:
        memory = save_with_a_live_disk(source, tmp_path / "image")
    vm = new_vm(halite={"unpack": "on-demand", "record-ms": 0}).restore(tmp_path / "image")
    exchange(vm, disk, memory)
    assert vm.wait_restore()["packed-bytes"] == 0
    runs_on(vm)


def test_a_back_end_that_is_plugged_in_mid_save_fails_the_save(new_vm, tmp_path):
    vm = new_vm(plugged=False).boot()
    with HeldSave(vm, tmp_path / "image"), BlockDriver(vm) as driver:
        plug(vm)
        driver.set_up()
        assert "vhost-user back end" in vm.wait_save(check=False)["cause"]
        driver.do(READ, 0, UNUSED, 512)
    runs_on(vm)


def test_a_guest_stops_only_once_its_requests_are_done(new_vm, disk, tmp_path):
    source = new_vm(daemon={"iops": 40}).boot()
    with BlockDriver(source) as driver:
        driver.set_up()
        for sector in range(24):
            driver.submit(READ, 512 * sector, UNUSED + 512 * sector, 512)
    source.save(tmp_path / "image")

    copy = new_vm().restore(tmp_path / "image", run=False)
    with BlockDriver(copy) as driver:
        assert not driver.outstanding()
    assert copy.read_memory(UNUSED, 24 * 512) == disk.read_bytes()[: 24 * 512]


@pytest.mark.slow
def test_no_save_while_the_back_end_still_has_requests(new_vm, tmp_path):
    vm = new_vm(daemon={"iops": 1}).boot()
    with BlockDriver(vm) as driver:
        driver.set_up()
        for _ in range(32):
            driver.submit(READ, 0, UNUSED, 512)
    with pytest.raises(QmpError, match="has not finished its requests"):
        vm.begin_save(tmp_path / "image")
    assert not (tmp_path / "image").exists()
    runs_on(vm)
