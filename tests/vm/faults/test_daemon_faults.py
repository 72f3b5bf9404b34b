# SPDX-License-Identifier: LGPL-2.1-or-later
"""Whatever becomes of halited during a restore, the guest carries on and can be saved."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from specimen import (
    FOREVER_MS,
    HELD_OPEN,
    WORKING_PAGES,
    assert_runs_on,
    restore_info,
    threads_stopped,
    wait_takeover,
)
from steps import can_move_pages

from workloads import host
from workloads.halited import Halited

# Long enough that a busy host does not pass for a frozen worker.
TIMEOUT_MS = 1000

# The steps of each mishap, and the engine that has the restore afterwards.
MISHAPS = {
    "worker-killed": ("kill worker", "qemu"),
    "worker-frozen": ("freeze worker, await takeover, await exit", "qemu"),
    "worker-thawed-in-time": ("freeze worker, wait briefly, thaw worker", "daemon"),
    "supervisor-killed": ("kill supervisor", "daemon"),
    "supervisor-frozen": ("freeze supervisor", "daemon"),
    "supervisor-thawed": ("freeze supervisor, wait briefly, thaw supervisor", "daemon"),
    "supervisor-restarted": ("terminate supervisor, start again", "daemon"),
    "both-restarted": ("kill supervisor, kill worker, start again", "qemu"),
    "both-frozen": ("freeze supervisor, freeze worker, await takeover", "qemu"),
    "worker-thawed-late": ("freeze supervisor, freeze worker, await takeover, thaw worker", "qemu"),
}

# The supervisor has no part in a restore's phases, so CI tries its mishaps in only one of them.
PHASE_MISHAPS = [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith("supervisor") else [])
    for name in MISHAPS
]


class Scene:
    """A restore through halited, and the things that can be done to the daemon meanwhile."""

    def __init__(self, halited, new_vm, target, rng, stack):
        self._halited, self._new_vm, self._target = halited, new_vm, target
        self._rng, self._stack = rng, stack

    def begin(self, image, mishap, **properties):
        self.steps, self.survivor = MISHAPS[mishap]
        timeout_ms = TIMEOUT_MS if "await takeover" in self.steps else FOREVER_MS
        self.vm = self._new_vm(
            daemon=self._halited.socket, daemon_timeout_ms=timeout_ms, **properties
        ).restore(image)
        self.supervisor = self._target(self._halited.pid)
        self.worker = self._target(restore_info(self.vm)["worker-pid"])
        return self.vm

    def strike(self, before_waiting=lambda: None):
        info = restore_info(self.vm)
        assert (info["status"], info["engine"]) == ("active", "daemon")
        for step in self.steps.split(", "):
            match step.split():
                case ["await", "takeover"]:
                    assert "silent" in wait_takeover(self.vm)
                case ["await", "exit"]:
                    before_waiting()
                    self.worker.wait_gone()
                case ["wait", "briefly"]:
                    time.sleep(self._rng.uniform(0.01, 0.1))
                case ["start", "again"]:
                    self.supervisor.wait_gone()
                    self._stack.enter_context(Halited(socket=self._halited.socket))
                case [signal, whom]:
                    getattr(getattr(self, whom), signal)()

    def strike_among_faults(self):
        """At a seeded point in the guest's first pass, while its vCPUs wait for pages."""
        self.vm.guest.touch(self._rng.randrange(1, WORKING_PAGES // 2))
        with ThreadPoolExecutor() as pool:
            touching = pool.submit(self.vm.guest.touch, WORKING_PAGES)
            time.sleep(self._rng.uniform(0, 0.01))
            self.strike()
            touching.result()
        # However late that was, these pages have yet to be restored.
        self.vm.guest.shift(WORKING_PAGES // 2)
        self.vm.guest.touch(WORKING_PAGES)
        if self.survivor == "qemu":
            assert "took over" in wait_takeover(self.vm)
        assert restore_info(self.vm)["status"] == "active"

    def assert_later_save_is_correct(self, image, assert_holds):
        self.vm.stop()
        self.vm.save(image)
        info = restore_info(self.vm)
        assert (info["status"], info["engine"]) == ("completed", self.survivor)
        if "start again" in self.steps:
            assert assert_holds(image, self.vm, daemon=self._halited.socket)["engine"] == "daemon"
        else:
            assert_holds(image, self.vm)
        self.vm.cont()
        assert_runs_on(self.vm)


@pytest.fixture
def scene(halited, new_vm, target, rng):
    with contextlib.ExitStack() as stack:
        yield Scene(halited, new_vm, target, rng, stack)


@pytest.mark.parametrize("mishap", MISHAPS)
def test_mishap_among_faults(scene, mishap, accel, specimen, tmp_path, assert_holds):
    scene.begin(specimen.path, mishap, **HELD_OPEN)
    scene.strike_among_faults()
    scene.assert_later_save_is_correct(tmp_path / "later", assert_holds)


@pytest.mark.parametrize("mishap", PHASE_MISHAPS)
def test_mishap_while_recording(scene, mishap, specimen, tmp_path, assert_holds):
    trace = tmp_path / "trace"
    vm = scene.begin(specimen.path, mishap, record_ms=FOREVER_MS, trace_file=trace)
    scene.strike_among_faults()
    assert restore_info(vm)["recording"]
    scene.assert_later_save_is_correct(tmp_path / "later", assert_holds)
    assert trace.read_text().count("pc.ram") >= WORKING_PAGES // 2


@pytest.mark.parametrize("mishap", PHASE_MISHAPS)
def test_mishap_during_background_fill(
    scene, mishap, specimen, disk, image_on_disk, rng, tmp_path, assert_holds
):
    disk.inject("read", "stall", rng.choice(specimen.cold_blocks).offsets)
    vm = scene.begin(image_on_disk, mishap, x_huge_fill=False)
    disk.wait_hits()
    # A process cannot exit while the disk holds one of its reads.
    scene.strike(before_waiting=disk.heal)
    disk.heal()
    vm.wait_restore()
    assert_runs_on(vm)
    scene.assert_later_save_is_correct(tmp_path / "later", assert_holds)


@pytest.mark.skipif(not can_move_pages(), reason="needs transparent huge pages and Linux 6.8")
def test_daemon_killed_while_qemu_moves_huge_pages_in(
    halited, new_vm, target, accel, specimen, disk, image_on_disk, rng, tmp_path, assert_holds
):
    disk.inject("read", "fail", rng.choice(specimen.cold_blocks).offsets)
    vm = new_vm(daemon=halited.socket).restore(image_on_disk)
    host.wait_for(lambda: "restore handed over" in halited.stderr, "the worker to hand over")
    target(halited.pid).kill()
    disk.wait_hits()
    vm.guest.touch(WORKING_PAGES)
    assert restore_info(vm)["status"] == "active"
    vm.guest.run()
    disk.heal()
    assert "reason" not in vm.wait_restore()
    vm.guest.idle()
    assert_runs_on(vm)
    vm.stop()
    vm.save(tmp_path / "later")
    assert_holds(tmp_path / "later", vm)


@pytest.mark.parametrize("signal", ["kill", "terminate", "freeze"])
def test_daemon_that_is_out_before_the_restore(signal, halited, new_vm, target, specimen):
    supervisor = target(halited.pid)
    getattr(supervisor, signal)()
    if signal != "freeze":
        supervisor.wait_gone()
    vm = new_vm(daemon=halited.socket, daemon_timeout_ms=100, **HELD_OPEN).restore(specimen.path)
    info = restore_info(vm)
    assert (info["mode"], info["engine"]) == ("lazy", "qemu")
    assert str(halited.socket) in info["reason"]
    supervisor.thaw()
    assert_runs_on(vm)


def test_saves_stop_the_guest_until_a_frozen_worker_has_gone(
    scene, accel, specimen, tmp_path, assert_holds
):
    vm = scene.begin(specimen.path, "both-frozen", **HELD_OPEN)
    scene.strike_among_faults()
    for _ in range(2):
        info = vm.save(tmp_path / "image")
        assert info["mode"] == "stopped"
        assert "frozen worker" in info["reason"]
        assert_runs_on(vm)

    scene.supervisor.thaw()
    scene.worker.wait_gone()
    vm.stop()
    assert vm.save(tmp_path / "image")["mode"] == "lazy"
    assert_holds(tmp_path / "image", vm)


def test_worker_that_thaws_in_mid_save_changes_nothing(
    scene, accel, specimen, disk, image_on_disk, rng, tmp_path, assert_holds
):
    # The worker wakes to a read that has arrived, of pages that the guest has since rewritten.
    disk.inject("read", "stall", rng.choice(specimen.cold_blocks).offsets)
    vm = scene.begin(image_on_disk, "both-frozen", x_huge_fill=False)
    disk.wait_hits()
    scene.strike()
    disk.heal()
    vm.guest.shift(WORKING_PAGES)
    vm.guest.touch(WORKING_PAGES)

    vm.stop()
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        with open(writer, "wb"):
            vm.qmp("halite-save", uri=vm.qmp.send_fd("image", writer), trace_ms=0)
        start = pipe.read(rng.randrange(1, 2 * host.MIB))
        scene.worker.thaw()
        scene.worker.wait_gone()
        assert vm.query()["save"]["status"] == "active"
        (tmp_path / "image").write_bytes(start + pipe.read())
    assert vm.wait_save()["mode"] == "stopped"
    assert_holds(tmp_path / "image", vm)
    vm.cont()
    assert_runs_on(vm)


def test_worker_goes_with_its_guest(scene, halited, specimen):
    vm = scene.begin(specimen.path, "worker-thawed-in-time", **HELD_OPEN)
    scene.worker.freeze()
    vm.kill()
    scene.worker.wait_gone()
    assert halited.alive


def test_worker_whose_engine_is_stuck_is_taken_over(root, new_vm, halited, specimen):
    vm = new_vm(daemon=halited.socket, daemon_timeout_ms=TIMEOUT_MS, **HELD_OPEN)
    vm.restore(specimen.path).guest.touch(10)
    with threads_stopped(restore_info(vm)["worker-pid"], "halite-engine"):
        assert "silent" in wait_takeover(vm)
        assert_runs_on(vm)


@pytest.mark.slow
def test_worker_whose_pool_is_stuck_is_taken_over(root, new_vm, halited, specimen, tmp_path):
    vm = new_vm(daemon=halited.socket, daemon_timeout_ms=TIMEOUT_MS, **HELD_OPEN)
    vm.restore(specimen.path).guest.touch(10)
    with threads_stopped(restore_info(vm)["worker-pid"], "halite-install"):
        vm.save(tmp_path / "image")
        assert "silent" in wait_takeover(vm)


def test_worker_whose_idle_threads_starve_is_not_taken_over(root, new_vm, halited, specimen):
    vm = new_vm(daemon=halited.socket, daemon_timeout_ms=5 * TIMEOUT_MS, **HELD_OPEN)
    vm.restore(specimen.path).guest.touch(10)
    with threads_stopped(restore_info(vm)["worker-pid"], "halite-fill"):
        vm.qmp("halite-trace", trace_ms=0)
        assert vm.wait_restore()["engine"] == "daemon"


@pytest.mark.slow
def test_workers_of_a_crowded_host_are_not_taken_over(make_vm, halited, tmp_path):
    """Thirty busy guests, with the default timeout."""
    guest = {"memory_mib": 48, "fill_mib": 32, "halite": {"daemon": halited.socket}}
    with make_vm(**guest).boot() as source:
        source.guest.run()
        source.save(tmp_path / "image", trace_ms=20)
    crowd = [make_vm(**guest).start("-incoming", "defer") for _ in range(30)]
    for vm in crowd:
        vm.qmp("migrate-incoming", uri=f"file:{tmp_path / 'image'}")
    for vm in crowd:
        vm.wait_migration()
    reasons = [vm.wait_restore(5 * host.TIMEOUT_S).get("reason") for vm in crowd]
    assert [reason for reason in reasons if reason] == []


def test_progress_does_not_fall_back_at_a_takeover(scene, specimen):
    vm = scene.begin(specimen.path, "worker-killed", **HELD_OPEN)
    vm.guest.touch(WORKING_PAGES)
    before = host.wait_for(
        lambda: (info := restore_info(vm))["installed-blocks"] and info, "a report"
    )
    scene.strike()
    wait_takeover(vm)
    vm.guest.shift(WORKING_PAGES)
    vm.guest.touch(1)
    host.wait_for(lambda: restore_info(vm)["faults"] != before["faults"], "a new report")
    after = restore_info(vm)
    for counter in ("installed-blocks", "installed-pages", "read-bytes", "reads", "faults"):
        assert after[counter] >= before[counter]
