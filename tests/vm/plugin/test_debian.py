# SPDX-License-Identifier: LGPL-2.1-or-later
"""A real Linux guest: its servers after a restore, and its drivers during lazy work.

The guest boots once. Each test starts from an image of it.
"""

import contextlib
import dataclasses
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
from accelerators import debian_accel
from steps import FOREVER_MS, HELD_RESTORE

from workloads import host, usage
from workloads.debian import DebianVM
from workloads.held_save import HeldSave
from workloads.vm import Config

MEMORY_MIB = 512
MACHINE = ["-m", "slots=2,maxmem=2G", "-global", "virtio-balloon-device.free-page-reporting=on"]
DIMM = ["-object", "memory-backend-ram,id=ram1,size=128M", "-device", "pc-dimm,id=dimm,memdev=ram1"]
# A file that lives only in memory: in the DIMM, for Linux takes movable pages from there first.
MAKE_WITNESS = "head -c 16M /dev/urandom >/run/witness && cksum /run/witness >/run/sum"
CHECK_WITNESS = "cksum /run/witness | cmp - /run/sum"


@dataclasses.dataclass
class Checkpoint:
    config: Config
    image: Path
    disk: Path

    @contextlib.contextmanager
    def restored(self, **options):
        config = dataclasses.replace(self.config, halite={"record-ms": 0, **options})
        with DebianVM(config, base=self.disk) as vm:
            try:
                yield vm.restore(self.image)
            finally:
                print(vm.stderr, vm.console())


def is_well(vm):
    vm.fetch_page(7)
    count = "psql -Atc 'select count(*) from pgbench_branches'"
    assert vm.guest.run(f"{CHECK_WITNESS} && {count}") == "20\n"
    assert not any(word in vm.console() for word in ("BUG", "Oops", "segfault", "panic"))


def plug_dimm(vm):
    vm.guest.run("echo online_movable >/sys/devices/system/memory/auto_online_blocks")
    before = total_mib(vm)
    vm.qmp("object-add", qom_type="memory-backend-ram", id="ram1", size=128 * host.MIB)
    vm.qmp("device_add", driver="pc-dimm", id="dimm", memdev="ram1")
    host.wait_for(lambda: total_mib(vm) == before + 128, "the guest to take the DIMM")


def total_mib(vm):
    return int(vm.guest.run("grep MemTotal /proc/meminfo").split()[1]) // 1024


@pytest.fixture(scope="module")
def checkpoints(halite_qemu, tmp_path_factory):
    """One of the guest under pgbench, and one of it idle. The original runs on after each."""
    directory = tmp_path_factory.mktemp("debian")
    config = Config(accel=debian_accel(), memory_mib=MEMORY_MIB, args=MACHINE)
    plugged = dataclasses.replace(config, args=MACHINE + DIMM)
    busy, idle = (Checkpoint(plugged, directory / n, directory / f"{n}.qcow2") for n in "bi")
    with DebianVM(config) as vm:
        plug_dimm(vm.boot(timeout=600))
        vm.guest.run(MAKE_WITNESS)
        vm.guest.start_pgbench("--client=2")
        vm.checkpoint(busy.image, busy.disk, trace_ms=500)
        vm.fetch_page(1)
        assert vm.wait_save()["traced-bytes"] > 0
        vm.guest.stop_pgbench()
        is_well(vm)
        vm.checkpoint(idle.image, idle.disk)
        vm.wait_save()
    return busy, idle


@pytest.fixture
def idle(checkpoints):
    return checkpoints[1]


@pytest.fixture(params=["save", "restore", "packed"])
def during(request, idle, halited, tmp_path):
    """`with during() as vm` spans lazy work, which then has to end well."""

    @contextlib.contextmanager
    def save():
        with idle.restored(restore="eager") as vm:
            vm.stop()
            instant = Checkpoint(idle.config, tmp_path / "image", vm.freeze_disk(tmp_path / "disk"))
            with HeldSave(vm, instant.image) as held:
                vm.cont()
                yield vm
                assert held.finish()["mode"] == "lazy"
            is_well(vm)
        with instant.restored() as copy:
            is_well(copy)

    @contextlib.contextmanager
    def restore():
        with idle.restored(daemon=halited.socket, **HELD_RESTORE) as vm:
            yield vm
            info = vm.query()["restore"]
            assert (info["status"], info["engine"]) == ("active", "daemon")
            vm.qmp("halite-trace", trace_ms=0)
            vm.wait_restore()
            is_well(vm)

    @contextlib.contextmanager
    def packed():
        with idle.restored(daemon=halited.socket, unpack="on-demand") as vm:
            assert vm.wait_restore()["packed-bytes"] > 0
            yield vm
            instant = Checkpoint(idle.config, tmp_path / "image", tmp_path / "disk")
            was_packed = vm.query()["restore"]["packed-bytes"] and not vm.query()["collapsing"]
            vm.checkpoint(instant.image, instant.disk)
            assert bool(vm.wait_save()["reused-bytes"]) == bool(was_packed)
            is_well(vm)
        if was_packed:  # Unplugging ends that, and leaves another machine.
            with instant.restored() as copy:
                is_well(copy)

    return {"save": save, "restore": restore, "packed": packed}[request.param]


def test_saved_under_pgbench_it_answers_http_and_sql(checkpoints, halited):
    history = "select count(*) from pgbench_history"
    with checkpoints[0].restored(daemon=halited.socket) as vm:
        vm.fetch_page(4321)
        info = vm.query()["restore"]
        assert (info["mode"], info["engine"]) == ("lazy", "daemon")
        before = int(vm.guest.sql(history))
        host.wait_for(lambda: int(vm.guest.sql(history)) > before, "pgbench to commit")
        assert "error" not in vm.guest.stop_pgbench()
        vm.wait_restore()
        # Each transaction adds the same amount to a branch, a teller and the history.
        sums = ("bbalance) from pgbench_branches", "tbalance) from pgbench_tellers")
        sums += ("delta) from pgbench_history",)
        totals = vm.guest.sql("select " + ",".join(f"(select sum({text})" for text in sums))
        assert len(set(totals.split("|"))) == 1
        is_well(vm)


@pytest.mark.slow
def test_saved_under_pgbench_its_database_is_sound(checkpoints, halited):
    with checkpoints[0].restored(daemon=halited.socket, **HELD_RESTORE) as vm:
        vm.guest.check_database()
        vm.guest.stop_pgbench()


def set_balloon(vm, mib):
    vm.qmp("balloon", value=mib * host.MIB)
    host.wait_for(lambda: vm.qmp("query-balloon")["actual"] == mib * host.MIB, "the balloon")


def reported_requests(vm):
    """How many reports of free pages the device has taken; their queue is its last."""
    path = "/machine/peripheral/balloon/virtio-backend"
    last = vm.qmp("x-query-virtio-status", path=path)["num-vqs"] - 1
    return vm.qmp("x-query-virtio-queue-status", path=path, queue=last)["used-idx"]


def balloon_and_report(vm):
    whole = vm.qmp("query-balloon")["actual"] // host.MIB
    set_balloon(vm, whole - 96)
    before = reported_requests(vm)
    set_balloon(vm, whole)
    host.wait_for(lambda: reported_requests(vm) != before, "the guest to report free pages")
    # The guest now uses the pages that it gave up, and must find what it writes there.
    vm.guest.run("cp /run/witness /run/copy && cmp /run/witness /run/copy && rm /run/copy")


def disk_and_network_dma(vm):
    vm.guest.run(
        "dd if=/run/witness of=/srv/copy bs=4M oflag=direct"
        " && dd if=/srv/copy bs=4M iflag=direct | cmp - /run/witness"
    )
    for number in range(100, 120):
        vm.fetch_page(number)


def unplug_memory(vm):
    """The guest moves what it has there elsewhere, and then QEMU would free the RAM block."""
    vm.qmp("device_del", id="dimm")
    vm.qmp.wait_event("DEVICE_DELETED", device="dimm")
    vm.qmp("object-del", id="ram1")


def plug_and_unplug_a_card(vm):
    vm.qmp("device_add", driver="virtio-net-pci", id="card")
    vm.guest.run("until [ -e /sys/class/net/eth1 ]; do sleep 0.1; done")
    vm.qmp("device_del", id="card")
    vm.qmp.wait_event("DEVICE_DELETED", device="card")


def test_balloon_free_page_reporting_and_dma(during):
    with during() as vm:
        disk_and_network_dma(vm)
        balloon_and_report(vm)


def test_direct_io_and_a_balloon_while_huge_pages_move_in(idle, halited, tmp_path):
    """The host's kernel reads straight into guest pages, throughout a restore and a save."""
    data = tmp_path / "data"
    data.write_bytes(os.urandom(8 * host.MIB))
    expected = subprocess.check_output(["cksum"], input=data.read_bytes()).decode()
    read = "dd if=/dev/vdb bs=1M iflag=direct status=none | cksum"
    # Recording holds the fill back until the reads are under way.
    with idle.restored(daemon=halited.socket, **{"record-ms": FOREVER_MS}) as vm:
        options = {"filename": str(data), "cache": {"direct": True}, "aio": "native"}
        vm.qmp("blockdev-add", driver="file", node_name="direct", **options)
        vm.qmp("device_add", driver="virtio-blk-pci", drive="direct")
        vm.guest.run("until [ -e /dev/vdb ]; do sleep 0.1; done")
        loop = f"until [ -e /run/stop ]; do {read}; done >/run/sums; touch /run/stopped"
        vm.guest.run(f"({loop}) >/dev/null 2>&1 & until [ -s /run/sums ]; do sleep 0.1; done")
        vm.qmp("balloon", value=MEMORY_MIB * host.MIB)
        assert vm.save(tmp_path / "image", trace_ms=200)["mode"] == "lazy"
        assert vm.wait_restore()["engine"] == "daemon"
        vm.guest.run("touch /run/stop; until [ -e /run/stopped ]; do sleep 0.1; done")
        assert vm.guest.run("sort -u /run/sums") == expected
        is_well(vm)


def test_hot_unplug_and_plug(during):
    with during() as vm:
        plug_and_unplug_a_card(vm)
        unplug_memory(vm)
        vm.guest.run(CHECK_WITNESS)


@pytest.mark.slow
def test_the_balloon_frees_memory_again_afterwards(idle, tmp_path):
    with idle.restored() as vm:
        vm.save(tmp_path / "image")
        vm.guest.run("head -c 128M /dev/zero >/dev/shm/big")
        usage.settle(vm)
        before = usage.memory_bytes(vm.pid, "Anonymous")
        vm.guest.run("rm /dev/shm/big")
        set_balloon(vm, MEMORY_MIB)
        host.wait_for(
            lambda: usage.memory_bytes(vm.pid, "Anonymous") < before - 32 * host.MIB,
            "QEMU to shrink",
        )


@pytest.mark.slow
def test_a_balloon_frees_memory_that_is_packed_and_memory_that_is_not(idle):
    with idle.restored(unpack="on-demand") as vm:
        vm.wait_restore()
        vm.guest.run("head -c 64M /dev/zero | tr '\\0' x >/dev/shm/big")
        memory = usage.memory_bytes(vm.pid, "Anonymous")
        vm.guest.run("rm /dev/shm/big && echo 3 >/proc/sys/vm/drop_caches")
        packed = vm.query()["restore"]["packed-bytes"]
        set_balloon(vm, MEMORY_MIB // 2 + 64)
        assert usage.memory_bytes(vm.pid, "Anonymous") < memory - 16 * host.MIB
        host.wait_for(lambda: 0 < vm.query()["restore"]["packed-bytes"] < packed, "blocks to go")
        is_well(vm)


def test_shutdown_finishes_a_save(idle, tmp_path):
    instant = Checkpoint(idle.config, tmp_path / "image", tmp_path / "disk")
    with idle.restored() as vm:
        vm.checkpoint(instant.image, instant.disk, trace_ms=FOREVER_MS)
        vm.qmp("system_powerdown")
        assert vm.wait_exit() == 0
    with instant.restored() as copy:
        is_well(copy)


def test_shutdown_during_a_restore(idle, halited):
    with idle.restored(daemon=halited.socket, **HELD_RESTORE) as vm:
        vm.qmp("system_powerdown")
        assert vm.qmp.wait_event("SHUTDOWN")["data"]["reason"] == "guest-shutdown"
        assert vm.wait_exit() == 0
    host.wait_for(lambda: not halited.workers(), "the worker to end")


@pytest.mark.slow
def test_reboot(during):
    with during() as vm:
        vm.guest.run("(sleep 1; reboot) &")
        vm.qmp.wait_event("RESET", guest=True)
        vm.guest.wait_ready()
        vm.guest.run(f"[ ! -e /run/witness ] && {MAKE_WITNESS}")


@pytest.mark.slow
def test_uptime_leaves_out_the_time_spent_saved(idle):
    def uptime_s(vm):
        return float(vm.guest.run("cat /proc/uptime").split()[0])

    def restore_and_look(checkpoint):
        began = time.monotonic()
        with checkpoint.restored() as vm:
            return uptime_s(vm), time.monotonic() - began

    first, first_took_s = restore_and_look(idle)
    time.sleep(first_took_s + 1)
    second, second_took_s = restore_and_look(idle)
    assert -first_took_s <= second - first <= second_took_s


@pytest.mark.slow
def test_the_agent_reads_no_eof_while_libvirt_is_yet_to_connect(halite_qemu, tmp_path):
    """It would sleep, and set the clock late. cat stands in for it."""
    path, image = tmp_path / "channel", tmp_path / "image"
    channel = [
        "-device",
        "virtio-serial",
        "-chardev",
        f"socket,id=ga,path={path},server=on,wait=off",
    ]
    channel += ["-device", "virtserialport,chardev=ga,name=org.qemu.guest_agent.0"]
    config = Config(accel=debian_accel(), memory_mib=MEMORY_MIB, args=channel)

    def say(vm, connection, word):
        connection.sendall(f"{word}\n".encode())
        vm.guest.run(f"until grep {word} /run/heard; do pgrep -x cat || exit 1; sleep 0.1; done")

    with DebianVM(config) as vm, socket.socket(socket.AF_UNIX) as connection:
        vm.start()
        connection.connect(str(path))
        vm.guest.wait_ready(600)
        vm.guest.run("modprobe virtio_console; until ls /dev/vport*p1; do sleep 0.2; done")
        vm.guest.run("sleep 1; cat /dev/vport*p1 >/run/heard & sleep 1")
        say(vm, connection, "before")
        vm.stop()
        vm.save(image)
        disk = vm.freeze_disk(tmp_path / "disk")
    with DebianVM(config, base=disk) as vm, socket.socket(socket.AF_UNIX) as connection:
        vm.restore(image).guest.run("sleep 1; pgrep -x cat")
        connection.connect(str(path))
        say(vm, connection, "after")
