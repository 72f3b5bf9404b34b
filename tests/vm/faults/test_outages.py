# SPDX-License-Identifier: LGPL-2.1-or-later
"""When storage is out for long, the guest waits, says why, and goes on. It gets no wrong byte."""

import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from specimen import HELD_OPEN, WORKING_PAGES, assert_dies_of, assert_runs_on, restore_info

from workloads import host
from workloads.qmp import QmpError
from workloads.vm import MigrationError

REPORT_BYTES = 21 * 8 + 2 * 512


@pytest.fixture
def bereave(new_vm, engine, specimen, disk, image_on_disk, rng):
    """Gives a running guest, one of whose blocks has been reported lost; and that block."""

    def start(**properties):
        block = rng.choice(specimen.cold_blocks)
        disk.inject("read", "fail", block.offsets)
        vm = new_vm(**engine, retry_ms=50, **properties).restore(image_on_disk)
        cause = vm.qmp.wait_event("HALITE_RESTORE", status="failed")["data"]["cause"]
        assert f"block {block.number}:" in cause
        assert "Input/output error" in cause
        return vm, block

    return start


@pytest.fixture
def background(make_vm):
    """Runs what may never end by itself. It does once the test's guests have been killed."""
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def wait_until_it_waits(vm):
    return host.wait_for(lambda: restore_info(vm).get("waiting"), "the guest to wait")


def jam_monitor(vm, background):
    """Has QEMU's main thread wait for guest memory too."""
    dump = vm.directory / "dump"
    dumping = background(vm.qmp, "pmemsave", val=0, size=32 * host.MIB, filename=str(dump))
    host.wait_for(dump.exists, "the monitor to start on guest memory")
    return dumping


def test_guest_runs_on_but_is_not_saved_while_a_block_is_lost(bereave, tmp_path):
    vm, block = bereave()
    assert f"block {block.number}:" in vm.stderr
    vm.guest.touch(2 * WORKING_PAGES)
    assert restore_info(vm)["lost-blocks"] == 1

    # Either would put zeros in the block's place.
    with pytest.raises(QmpError, match="lost"):
        vm.save(tmp_path / "image")
    with pytest.raises((QmpError, MigrationError), match="lost"):
        vm.migrate(tmp_path / "stream")
    vm.guest.touch(WORKING_PAGES)


def test_lost_block_comes_back_without_a_fault(bereave, disk, tmp_path, assert_holds):
    vm, _ = bereave()
    vm.stop()
    disk.heal()
    vm.qmp.wait_event("HALITE_RESTORE", status="completed")
    assert "cause" not in restore_info(vm)
    vm.save(tmp_path / "image")
    assert_holds(tmp_path / "image", vm)
    vm.migrate(tmp_path / "stream")


def test_guest_that_needs_a_lost_block_waits_for_storage(bereave, accel, disk, background):
    vm, block = bereave()
    checking = background(vm.guest.check)
    why = wait_until_it_waits(vm)
    assert f"block {block.number}:" in why and "Input/output error" in why
    assert not checking.done()
    disk.heal()
    checking.result()
    vm.qmp.wait_event("HALITE_RESTORE", status="completed")
    assert "waiting" not in restore_info(vm)
    assert_runs_on(vm)


def test_guest_says_that_it_waits_for_storage_that_hangs(
    new_vm, engine, specimen, disk, image_on_disk, rng, background
):
    disk.inject("read", "stall", rng.choice(specimen.cold_blocks).offsets)
    vm = new_vm(**engine).restore(image_on_disk)
    checking = background(vm.guest.check)
    assert "has not answered" in wait_until_it_waits(vm)
    disk.heal()
    checking.result()


@pytest.mark.parametrize("effect", ["fail", "stall"])
def test_another_copy_ends_the_wait_though_the_monitor_is_stuck(
    root, new_vm, engine, effect, halite, specimen, disk, image_on_disk, rng, background
):
    disk.inject("read", effect, rng.choice(specimen.cold_blocks).offsets)
    vm = new_vm(**engine, retry_ms=50).restore(image_on_disk)
    checking = background(vm.guest.check)
    wait_until_it_waits(vm)
    dumping = jam_monitor(vm, background)
    assert "has all its memory" in halite("recover", "--pid", vm.pid, specimen.path).stdout
    dumping.result()
    checking.result()
    vm.qmp.wait_event("HALITE_RESTORE", status="completed")
    assert_runs_on(vm)
    assert (
        "no lazy restore" in halite("recover", "--pid", vm.pid, specimen.path, check=False).stderr
    )


def test_only_a_whole_copy_of_the_same_image_is_taken(
    bereave, halite, specimen, image, disk, tmp_path
):
    vm, block = bereave()
    halite("convert", specimen.path, tmp_path / "converted")
    with open(image, "r+b") as file:
        file.seek(block.offsets[100])
        file.write(b"damage")
    for copy, complaint in [("converted", "not a copy"), ("image", "checksum"), ("no", "open")]:
        done = halite("recover", "--pid", vm.pid, tmp_path / copy, check=False)
        assert (done.returncode, done.stdout) == (1, "") and complaint in done.stderr
    assert restore_info(vm)["lost-blocks"] == 1
    disk.heal()
    assert_runs_on(vm)


def offer_a_copy(vm):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(host.TIMEOUT_S)
    connection.connect(f"\0halite/restore/{vm.pid}")
    connection.send(b"o")
    return connection


def test_copy_that_is_wrong_or_goes_away_does_no_harm(bereave, disk, background):
    vm, _ = bereave()
    checking = background(vm.guest.check)
    wait_until_it_waits(vm)
    with offer_a_copy(vm) as connection, connection.makefile("rb") as stream:
        stream.read(REPORT_BYTES)
        for _ in range(5):
            request = stream.read(16)
            _, length = struct.unpack("=QQ", request)
            connection.sendall(request + bytes(length))
    disk.heal()
    checking.result()
    vm.qmp.wait_event("HALITE_RESTORE", status="completed")


def test_only_root_can_offer_a_copy(root, new_vm, specimen):
    """Under libvirt, another guest's QEMU has the same user."""
    as_qemu_user = ["setpriv", "--reuid=54321", "--inh-caps=+dac_override,+sys_ptrace"]
    as_qemu_user.append("--ambient-caps=+dac_override,+sys_ptrace")
    vm = new_vm(as_qemu_user, restore="lazy", **HELD_OPEN).restore(specimen.path)

    def answer_to(uid):
        os.seteuid(uid)
        try:
            with offer_a_copy(vm) as connection, connection.makefile("rb") as stream:
                return len(stream.read(REPORT_BYTES + 1))
        except ConnectionError:
            return 0
        finally:
            os.seteuid(0)

    assert [answer_to(uid) for uid in (54322, 54321, 0)] == [0, REPORT_BYTES, REPORT_BYTES + 1]


def test_restore_ends_though_the_images_trace_cannot_be_read(new_vm, specimen, disk, image_on_disk):
    vm = new_vm(**HELD_OPEN).restore(image_on_disk)
    trace = specimen.path.read_bytes().rindex(b"TRCE")
    disk.inject("read", "stall", range(trace, trace + 1))
    vm.qmp("halite-trace", trace_ms=0)
    vm.wait_restore()
    assert "access order is lost" in vm.stderr
    assert_runs_on(vm)


def test_error_policy_exit_ends_a_guest_that_needs_a_lost_block(bereave, accel):
    vm, block = bereave(error_policy="exit")
    vm.guest.touch(WORKING_PAGES)
    assert_dies_of(vm, f"needs memory that is lost: block {block.number}:", vm.guest.check)


def test_error_policy_wait_outlasts_damage(new_vm, engine, specimen, image, rng, background):
    offset = rng.choice(specimen.cold_blocks).offsets[-1]
    with open(image, "r+b", buffering=0) as file:

        def flip():
            file.seek(offset)
            byte = file.read(1)[0]
            file.seek(offset)
            file.write(bytes([byte ^ 1]))

        flip()
        vm = new_vm(**engine, restore="lazy", error_policy="wait").restore(image)
        checking = background(vm.guest.check)
        assert "checksum" in wait_until_it_waits(vm)
        flip()
    checking.result()
    vm.qmp.wait_event("HALITE_RESTORE", status="completed")


@pytest.mark.parametrize("how", ["quit", "sigterm", "sigterm-with-the-monitor-waiting"])
def test_waiting_guest_can_be_ended(bereave, accel, how, background, target):
    vm, _ = bereave()
    background(vm.guest.check)
    wait_until_it_waits(vm)
    if how == "quit":
        assert vm.quit() == 0
        return
    if how.endswith("waiting"):
        jam_monitor(vm, background)
    target(vm.pid).terminate()
    assert vm.wait_exit() == 0
