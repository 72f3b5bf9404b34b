# SPDX-License-Identifier: LGPL-2.1-or-later
"""Memory that is still packed is as good as any other, and the guest no longer needs its image.

test_debian.py has what needs the guest's own drivers.
"""

import os
import random
import re
import signal
import subprocess
from pathlib import Path

import pytest
from block_driver import READ, SLOT, WRITE, BlockDriver, qtest_args
from steps import (
    FOREVER_MS,
    SMALL,
    migrate_live,
    migrate_through_exec,
    restores_to,
    runs_on,
    seeing,
)

from workloads import host, lineage, usage
from workloads.held_save import HeldSave
from workloads.qmp import QmpError
from workloads.vm import SANDBOX, MigrationError

ON_DEMAND = {"unpack": "on-demand", "record-ms": 0}
IDLE = {"idle": True, **SMALL}
FILLED = 8 * host.MIB  # The guest has pages all over what follows.


def packed_bytes(vm):
    return vm.query()["restore"]["packed-bytes"]


def saved(make_vm, image, **machine):
    """Returns the digest of an image with a short trace."""
    with make_vm(**machine).boot() as source:
        source.stop()
        digest = source.digest()
        source.begin_save(image, trace_ms=100)
        source.cont()
        source.guest.touch(50)
        source.wait_save()
    return digest


@pytest.fixture
def image(tmp_path):
    return tmp_path / "image"


@pytest.fixture
def packed(make_vm, image, halited):
    """packed(**machine) gives a paused guest whose cold memory is packed, and its digest."""

    def restore(options=(), **machine):
        machine = {**IDLE, **machine}
        digest = saved(make_vm, image, **machine)
        vm = make_vm(halite={"daemon": halited.socket, **ON_DEMAND, **dict(options)}, **machine)
        info = vm.restore(image, run=False).wait_restore()
        assert info["packed-bytes"] > info["total-bytes"] / 2
        return vm, digest

    return restore


@pytest.mark.parametrize(
    "options", [{}, {"daemon": ""}, {"x-huge-fill": False}], ids=["daemon", "qemu", "small-pages"]
)
def test_the_guest_needs_neither_its_image_nor_halited(packed, image, halited, accel, options):
    vm, _ = packed(options, accel=accel)
    assert not vm.query()["collapsing"]
    assert len(usage.resident_pages(vm)) * 4096 < 8 * host.MIB
    assert str(image) not in usage.open_files(vm.pid)
    host.wait_for(lambda: not halited.workers(), "the worker to end")
    halited.kill()
    image.write_bytes(b"")

    saves_by_copying(vm, image, "save")
    before = packed_bytes(vm)
    vm.cont()
    runs_on(vm)
    host.wait_for(lambda: packed_bytes(vm) < before / 4, "unpacked blocks to be freed")


def test_a_dump_sees_it(packed):
    vm, digest = packed()
    assert vm.digest() == digest


def saves_by_copying(vm, image, how="migrate"):
    """The save leaves the guest's memory packed."""
    vm.wait_restore()
    before = packed_bytes(vm)
    if how == "incremental":
        lineage.save(vm, image, None)
    else:
        getattr(vm, how)(image)
    assert vm.query()["save"]["reused-bytes"] > vm.workload.fill_mib * host.MIB / 2
    assert packed_bytes(vm) > before / 2 and not vm.query()["collapsing"]


@pytest.mark.parametrize("how", ["save", "migrate", "incremental"])
def test_a_save_copies_it(packed, make_vm, tmp_path, how):
    vm, digest = packed()
    saves_by_copying(vm, tmp_path / "again", how)
    restores_to(make_vm(**IDLE), tmp_path / "again", digest)
    vm.cont()
    runs_on(vm)


def test_a_live_save_while_the_guest_rewrites_it(packed, make_vm, tmp_path, accel):
    vm, digest = packed(accel=accel)
    with HeldSave(vm, tmp_path / "again", trace_ms=50) as save:
        vm.cont()
        vm.guest.touch(20)
        save.let_through(host.MIB)
        runs_on(vm)
        with pytest.raises(QmpError, match="wait for the save"):
            vm.qmp("device_add", driver="vfio-pci", sysfsdev="/no-such-device")
        info = save.finish()
    assert info["mode"] == "lazy" and info["reused-bytes"] > 0
    runs_on(vm)
    restores_to(make_vm(accel=accel, **IDLE), tmp_path / "again", digest)


def test_a_failed_or_cancelled_save_leaves_it_packed(packed, tmp_path):
    vm, digest = packed()
    before = packed_bytes(vm)
    with open("/dev/full", "wb") as full:
        vm.qmp("halite-save", uri=vm.qmp.send_fd("full", full.fileno()), trace_ms=0)
    assert "No space" in vm.wait_save(check=False)["cause"]
    with HeldSave(vm, tmp_path / "again") as save:
        save.let_through(host.MIB)
        vm.qmp("halite-cancel")
        assert vm.wait_save(check=False)["status"] == "failed"
    with pytest.raises(MigrationError):
        vm.migrate(tmp_path / "again", "pipe", ("head", "-c", "100000"))
    assert packed_bytes(vm) > before / 2
    assert vm.digest() == digest
    vm.cont()
    runs_on(vm)


@pytest.mark.parametrize("how", ["save", "migrate"])
def test_a_save_with_dma_in_flight(make_vm, image, tmp_path, how):
    """A slow disk has yet to take some packed memory, and to overwrite parts of other blocks."""
    disk, data = tmp_path / "disk", random.Random(1).randbytes(host.MIB)
    disk.write_bytes(data * 2)

    def new(**fields):
        drive = f"if=none,id=disk,file={disk},format=raw,file.locking=off,throttling.iops-total=2"
        args = ["-drive", drive, "-device", f"virtio-blk-pci,drive=disk,addr={SLOT}"]
        vm = make_vm(args=args, **IDLE, **fields)
        args += qtest_args(vm)
        return vm

    with new().boot() as source:
        source.save(image)
        expected = bytearray(source.read_memory(FILLED, 9 * host.MIB))
    vm = new(halite=ON_DEMAND).restore(image)
    vm.wait_restore()
    with BlockDriver(vm) as driver:
        driver.set_up()
        driver.submit(WRITE, host.MIB, FILLED, 8192)
        for offset in range(host.MIB + 512, len(expected), host.MIB):
            driver.submit(READ, offset // 16 & -512, FILLED + offset, 8192)
            expected[offset : offset + 8192] = data[offset // 16 & -512 :][:8192]
        assert driver.outstanding()
    if how == "migrate":
        vm.stop()
    saves_by_copying(vm, tmp_path / "again", how)
    assert disk.read_bytes()[host.MIB :][:8192] == expected[:8192]
    assert vm.read_memory(FILLED, len(expected)) == expected
    copy = new().restore(tmp_path / "again", run=False)
    assert copy.read_memory(FILLED, len(expected)) == expected


def test_a_save_onto_the_image_that_is_still_being_read(make_vm, image, halited):
    """The worker has placed pages of cold blocks, and the guest has rewritten them."""
    machine = {"idle": True, "memory_mib": 128, "fill_mib": 96}
    with make_vm(**machine).boot() as source:
        source.save(image)
    options = {"daemon": halited.socket, "unpack": "on-demand", "record-ms": FOREVER_MS}
    vm = make_vm(halite=options, **machine).restore(image)
    vm.guest.touch(100)
    vm.stop()
    assert vm.query()["restore"]["status"] == "active"
    vm.migrate(image)
    assert vm.query()["save"]["reused-bytes"] > 48 * host.MIB
    restores_to(make_vm(**machine), image, vm.digest())


def test_many_cycles_keep_the_order_and_the_size(make_vm, image, halite):
    machine = {**IDLE, "working_mib": 1}
    with make_vm(**machine).boot() as source:
        source.save(image)
    figures = []
    for _ in range(8):
        with make_vm(halite={"unpack": "on-demand"}, **machine).restore(image) as vm:
            vm.guest.touch(256)
            vm.stop()
            vm.migrate(image)
            assert vm.query()["save"]["reused-bytes"] > 8 * host.MIB
            blocks = vm.query()["restore"]["blocks"]
            figures.append((vm.query()["save"]["traced-bytes"], image.stat().st_size, blocks))
    for early, late in zip(figures[2], figures[-1], strict=True):
        assert 0.95 * early <= late <= 1.05 * early
    assert figures[-1][0] >= host.MIB
    runs_on(make_vm(**machine).restore(image))


@pytest.mark.parametrize("change", ["codec", "memory"])
def test_a_save_that_cannot_copy_it_unpacks_it(packed, make_vm, tmp_path, change):
    room = ["-m", "slots=2,maxmem=1G"]
    vm, _ = packed({"codec": "lz4"} if change == "codec" else {}, args=room)
    if change == "memory":
        vm.qmp("object-add", qom_type="memory-backend-ram", id="more", size=2 * host.MIB)
        vm.qmp("device_add", driver="pc-dimm", memdev="more")
        room = [*room, "-object", "memory-backend-ram,id=more,size=2M"]
        room += ["-device", "pc-dimm,memdev=more"]
    assert vm.save(tmp_path / "again")["reused-bytes"] == 0 == packed_bytes(vm)
    restores_to(make_vm(args=room, **IDLE), tmp_path / "again", vm.digest())


def test_live_migration_has_it(packed, make_vm):
    vm, digest = packed()
    migrate_live(vm, target := make_vm(**IDLE))
    assert target.digest() == digest


def test_blocks_that_are_borrowed_stay_packed_too(make_vm, tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"
    with make_vm(**IDLE).boot() as source:
        lineage.save(source, parent, None)
        source.guest.touch(200)
        source.stop()
        digest = source.digest()
        assert lineage.save(source, child, parent)["borrowed-bytes"]
    with lineage.serving(child):
        vm = make_vm(halite=ON_DEMAND, **IDLE).restore(child, run=False)
    assert vm.wait_restore()["packed-bytes"] > child.stat().st_size
    parent.write_bytes(b"")
    assert vm.save(tmp_path / "whole")["reused-bytes"] > 0
    assert vm.digest() == digest
    restores_to(make_vm(**IDLE), tmp_path / "whole", digest)


def test_an_incremental_save_borrows_it(make_vm, tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"
    with make_vm(**IDLE).boot() as source:
        lineage.save(source, parent, None)
    vm = make_vm(halite=ON_DEMAND, **IDLE).restore(parent)
    vm.guest.touch(100)
    vm.stop()
    assert lineage.save(vm, child, parent)["borrowed-bytes"] > 8 * host.MIB
    assert packed_bytes(vm) > parent.stat().st_size / 2
    with lineage.serving(child):
        restores_to(make_vm(**IDLE), child, vm.digest())


def test_memory_can_be_plugged_and_the_guest_reset(packed):
    vm, _ = packed(args=["-m", "slots=2,maxmem=1G"])
    vm.qmp("object-add", qom_type="memory-backend-ram", id="more", size=128 * host.MIB)
    vm.qmp("device_add", driver="pc-dimm", memdev="more")
    assert not vm.query()["collapsing"]
    vm.qmp("system_reset")
    vm.cont()
    host.wait_for(lambda: "ready" in vm.guest.console(), "the guest to boot")
    runs_on(vm)


def test_a_card_whose_rom_is_in_the_image_can_be_unplugged(packed):
    vm, _ = packed(args=["-device", "virtio-net-pci,id=card"])
    vm.qmp("device_del", id="card")
    vm.qmp("system_reset")  # This guest has no driver to let go of it.
    vm.qmp.wait_event("DEVICE_DELETED", device="card")


def test_a_device_that_pins_memory_finds_it_unpacked(packed):
    vm, digest = packed()
    with pytest.raises(QmpError, match="no-such-device"):
        vm.qmp("device_add", driver="vfio-pci", sysfsdev="/no-such-device")
    assert packed_bytes(vm) == 0
    assert vm.digest() == digest


def test_the_probe_tells_of_what_would_follow_unpacking(packed):
    vm, _ = packed()
    assert vm.qmp("halite-probe")["lazy"]
    assert packed_bytes(vm)


@pytest.mark.parametrize("how", ["save", "migrate"])
def test_a_save_fails_rather_than_use_up_the_hosts_memory(root, make_vm, image, tmp_path, how):
    saved(make_vm, image, **IDLE)
    prefix = seeing("/proc/meminfo", "MemAvailable: 1024 kB\n", tmp_path)
    vm = make_vm(halite={**ON_DEMAND, "codec": "lz4"}, prefix=prefix, **IDLE).restore(image)
    vm.wait_restore()
    with pytest.raises((QmpError, MigrationError), match="has 1 MiB available"):
        getattr(vm, how)(tmp_path / "again")
    assert packed_bytes(vm) and not vm.query()["collapsing"]
    runs_on(vm)


@pytest.fixture
def memory_cgroup(root):
    """Gives a new cgroup's file for its limit, and a prefix that runs a command in it."""
    cgroups = Path("/sys/fs/cgroup")
    controllers = cgroups / "cgroup.subtree_control"
    if own := re.findall(r":memory:/(.*)", Path("/proc/self/cgroup").read_text()):
        parent, limit = cgroups / "memory" / own[0], "memory.limit_in_bytes"
    else:
        parent, limit = cgroups, "memory.max"
    has_controller = own or (controllers.exists() and "memory" in controllers.read_text())
    if not has_controller or not os.access(parent, os.W_OK):
        pytest.skip("needs a writable cgroup memory controller")
    group = parent / f"halite-test-{os.getpid()}"
    group.mkdir()
    yield group / limit, ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
    host.wait_for(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
    group.rmdir()


def test_a_guest_that_its_cgroup_could_not_hold_unpacked(memory_cgroup, make_vm, image, tmp_path):
    """It runs and is saved. What would have the kernel kill it is refused."""
    limit, prefix = memory_cgroup
    machine = {"idle": True, "memory_mib": 288, "fill_mib": 256, "compressible": 95}
    saved(make_vm, image, **machine)
    limit.write_text(str(160 * host.MIB))
    with make_vm(halite=ON_DEMAND, prefix=prefix, **machine).restore(image) as vm:
        vm.guest.touch(200)
        saves_by_copying(vm, tmp_path / "live", "save")
        with pytest.raises(MigrationError, match="QEMU's cgroup has .* raise its limit"):
            migrate_through_exec(vm, tmp_path / "stream")
        vm.guest.touch(200)
        vm.stop()
        saves_by_copying(vm, tmp_path / "stopped")
        limit.write_text(str(1024 * host.MIB))
        vm.cont()
        runs_on(vm)
    runs_on(make_vm(**machine).restore(tmp_path / "stopped"))


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_nothing_stays_packed_while_a_worker_could_come_back(make_vm, image, halited, mishap):
    with make_vm(**IDLE).boot() as source:
        source.save(image)
    # The recording keeps the worker, and ends only when the guest has run.
    options = {**ON_DEMAND, "record-ms": 1, "daemon": halited.socket, "daemon-timeout-ms": 200}
    vm = make_vm(halite=options, **IDLE).restore(image, run=False)
    worker = vm.query()["restore"]["worker-pid"]
    os.kill(halited.pid, signal.SIGSTOP)  # Or it would kill a worker that QEMU gives up on.
    os.kill(worker, mishap)
    host.wait_for(lambda: vm.query()["restore"]["engine"] == "qemu", "QEMU to take over")
    vm.cont()
    assert (vm.wait_restore()["packed-bytes"] > 0) == (mishap == signal.SIGKILL)
    runs_on(vm)


def test_a_damaged_block_keeps_the_restore_from_completing(make_vm, image):
    saved(make_vm, image, **IDLE)
    with image.open("r+b") as file:
        file.seek(image.stat().st_size // 2)
        file.write(b"damage")
    vm = make_vm(halite=ON_DEMAND, **IDLE).restore(image, run=False)
    info = vm.wait_restore(check=False)
    assert (info["status"], info["lost-blocks"]) == ("failed", 1)
    assert str(image) in usage.open_files(vm.pid)


@pytest.mark.parametrize(
    "machine", [{"backing": "memfd"}, {"args": ["-mem-prealloc"]}], ids=["shared", "preallocated"]
)
def test_other_kinds_of_ram_are_unpacked_at_once(make_vm, image, machine):
    digest = saved(make_vm, image, **IDLE, **machine)
    vm = make_vm(halite=ON_DEMAND, **IDLE, **machine).restore(image, run=False)
    info = vm.wait_restore()
    assert (info["packed-bytes"], info["installed-blocks"]) == (0, info["blocks"])
    assert vm.digest() == digest


def peak_bytes(vm):
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{vm.pid}/status").read_text())[0])


def test_what_hardly_compresses_is_not_held_twice(make_vm, image):
    """Each block has pages all over RAM, so every frame is begun before many blocks are freed."""
    machine = {"idle": True, "memory_mib": 384, "fill_mib": 360, "compressible": 0, "stride": 64}
    with make_vm(**machine).boot() as source:
        source.stop()
        source.migrate(image)
    vm = make_vm(halite={**ON_DEMAND, "codec": "lz4"}, **machine).restore(image)
    assert vm.wait_restore()["packed-bytes"] > 300 * host.MIB
    before = peak_bytes(vm)
    vm.qmp("halite-trace", trace_ms=FOREVER_MS)  # Its codec is not this image's.
    assert packed_bytes(vm) == 0
    assert peak_bytes(vm) < before + 128 * host.MIB
    runs_on(vm)


def test_on_a_busy_host_the_image_is_let_go_first_and_the_rest_still_comes(make_vm, image, halited):
    machine = {"idle": True, "memory_mib": 128, "fill_mib": 96, "compressible": 90}
    saved(make_vm, image, **machine)
    pinned = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    vm = make_vm(halite={"daemon": halited.socket}, prefix=pinned, args=SANDBOX, **machine)
    with subprocess.Popen([*pinned, "sh", "-c", "while :; do :; done"]) as rival:
        try:
            vm.restore(image).qmp.wait_event("HALITE_RESTORE", status="completed")
            state = vm.query()
            assert state["collapsing"] and state["restore"]["packed-bytes"] > 0
            image.write_bytes(b"")
            usage.settle(vm)
        finally:
            rival.kill()
    info = vm.query()["restore"]
    assert (info["packed-bytes"], info["installed-blocks"]) == (0, info["blocks"])
    assert "anon_inode:[userfaultfd]" not in usage.open_files(vm.pid)
    runs_on(vm)
