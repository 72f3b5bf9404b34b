# SPDX-License-Identifier: LGPL-2.1-or-later
"""Guests that map one template of halited's: what they share, and that they are ordinary guests."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from accelerators import debian_accel
from steps import SMALL, migrate_live, restores_to, runs_on, save_while_rewriting

from workloads import clones, debian, host, lineage, usage
from workloads.vm import Config, MigrationError

FILL_BYTES = SMALL["fill_mib"] * host.MIB


class Template:
    """An image with a trace, and clones of it."""

    def __init__(self, make_vm, halited, image, **fields):
        self.image = image
        self._make = lambda **more: make_vm(**SMALL, idle=True, **fields, **more)
        self._daemon = {"daemon": halited.socket, "daemon-timeout-ms": 60_000}
        with self._make().boot() as source:
            source.stop()
            self.digest = source.digest()
            source.begin_save(image, trace_ms=100)
            source.cont()
            source.guest.touch(64)
            source.wait_save()

    def machine(self, args=(), **properties):
        return self._make(halite={**self._daemon, **properties}, args=args)

    def clone(self, image=None, shares=True, args=(), **properties):
        """Paused."""
        vm = self.machine(args, **properties)
        return clones.start(vm, image or self.image, shares, run=False)


@pytest.fixture
def make_template(make_vm, halited, tmp_path):
    return lambda **fields: Template(make_vm, halited, tmp_path / "image", **fields)


def server_of(vm):
    return vm.query()["restore"]["worker-pid"]


def has_gone(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or stat.read_text().rpartition(")")[2].split()[0] == "Z"


def test_memory_is_read_once_and_freed_with_the_last_clone(make_template, accel):
    template = make_template(accel=accel, rewrite=False)
    first = template.clone()
    assert first.wait_restore()["reads"] > 0
    second = template.clone()
    info = second.wait_restore()
    assert (info["mode"], info["engine"], info["reads"]) == ("lazy", "daemon", 0)
    assert "reason" not in info
    assert clones.template_inode(first.pid) == clones.template_inode(second.pid) is not None

    for vm in (first, second):
        assert vm.digest() == template.digest
        vm.cont()
        runs_on(vm)
        assert clones.private_ram_bytes(vm) < FILL_BYTES / 8
    server = server_of(first)
    first.kill()
    runs_on(second)
    assert not has_gone(server)
    second.kill()
    host.wait_for(lambda: has_gone(server), "the template to go")


@pytest.mark.parametrize("fill", [True, False], ids=["filled", "on-demand"])
def test_what_one_clone_writes_reaches_no_other(make_template, fill):
    template = make_template()
    options = {"x-fill": fill}
    writer, before = template.clone(**options), template.clone(**options)
    writer.cont()
    writer.guest.touch(SMALL["fill_mib"] * 256)
    runs_on(writer)
    writer.stop()
    assert clones.private_ram_bytes(writer) >= FILL_BYTES
    assert writer.digest() != template.digest
    after = template.clone(**options)
    assert server_of(writer) == server_of(before) == server_of(after)
    assert before.digest() == after.digest() == template.digest


def test_clone_is_private_when_asked_or_when_it_has_to_be(make_template, tmp_path):
    template = make_template()
    ram = f"id=pc.ram,size={SMALL['memory_mib']}M"
    preallocated, memfd = (
        ["-machine", "memory-backend=pc.ram", "-object", f"memory-backend-{kind},{ram}"]
        for kind in ("ram,prealloc=on", "memfd")
    )
    for vm, reason in (
        (template.clone(shares=False), None),
        (template.clone(daemon=tmp_path / "absent"), "private: halited at"),
        (template.clone(args=preallocated), "private: guest RAM is to be preallocated"),
        (template.clone(args=memfd), "private: guest RAM is shared"),
        (template.clone(restore="eager"), "restore=eager"),
    ):
        assert clones.template_inode(vm.pid) is None
        assert vm.digest() == template.digest
        assert not reason or reason in vm.query()["restore"]["reason"]


def test_ticket_without_its_fd_server_is_refused(make_template, tmp_path):
    template = make_template()
    with clones.ticket(tmp_path / "ticket", template.image) as path:
        pass
    with pytest.raises((MigrationError, ConnectionError), match="use 'halite clone"):
        template.machine().restore(path)


def test_copy_of_the_image_has_a_template_of_its_own(make_template, tmp_path):
    template = make_template()
    original = template.clone()
    other = template.clone(Path(shutil.copy2(template.image, tmp_path / "copy")))
    assert clones.template_inode(other.pid) not in (None, clones.template_inode(original.pid))


def test_incremental_image_is_a_template_too(make_vm, halited, tmp_path):
    images = [tmp_path / "parent", tmp_path / "child"]
    with make_vm(**SMALL, idle=True).boot() as source:
        lineage.save(source, images[0], None)
        source.guest.touch(256)
        source.stop()
        digest = source.digest()
        assert lineage.save(source, images[1], images[0])["borrowed-bytes"]
    with lineage.serving(images[1]):
        vm = clones.start(make_vm(**SMALL, halite={"daemon": halited.socket}), images[1], run=False)
    assert clones.template_inode(vm.pid)
    assert vm.digest() == digest


@pytest.mark.parametrize(
    "fill", [pytest.param(True, marks=pytest.mark.slow), False], ids=["filled", "on-demand"]
)
def test_clone_is_saved_lazily_while_it_writes(make_template, tmp_path, fill):
    template = make_template()
    vm, neighbour = template.clone(**{"x-fill": fill}), template.clone(**{"x-fill": fill})
    vm.cont()
    digest = save_while_rewriting(vm, tmp_path / "saved")
    restores_to(template.machine(), tmp_path / "saved", digest)
    assert neighbour.digest() == template.digest


def test_save_and_trace_leave_a_clone_sharing(make_template, accel, tmp_path):
    template = make_template(accel=accel, rewrite=False)
    vm = template.clone()
    # Nothing has touched most of its pages, which are in the image all the same.
    assert vm.save(tmp_path / "untouched")["mode"] == "lazy"
    assert vm.digest() == template.digest
    restores_to(template.machine(), tmp_path / "untouched", template.digest)

    vm.cont()
    vm.qmp("halite-trace", trace_ms=3_600_000)
    vm.guest.touch(256)
    assert vm.query()["save"]["faults"] > 0
    vm.qmp("halite-cancel")
    vm.wait_save(check=False)
    runs_on(vm)
    usage.settle(vm)
    assert clones.private_ram_bytes(vm) < FILL_BYTES / 8


def test_zeros_that_a_clone_has_written_outlast_a_save(make_template, tmp_path):
    """A page that was merely left out would be the template's again."""
    vm = make_template().clone()
    vm.cont()
    address = min(vm.guest.layout())
    vm.stop()
    with open(f"/proc/{vm.pid}/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), bytes(4096), usage.ram_address(vm) + address)
    digest = vm.digest()
    vm.save(tmp_path / "saved")
    assert vm.read_memory(address, 4096) == bytes(4096)
    assert vm.digest() == digest


def test_clone_migrates_and_is_saved_as_virsh_does(make_template, tmp_path):
    template = make_template()
    stopped, live = template.clone(**{"x-fill": False}), template.clone(**{"x-fill": False})
    stopped.migrate(tmp_path / "saved")
    restores_to(template.machine(), tmp_path / "saved", template.digest)
    live.cont()
    live.guest.run()
    target = template.machine()
    migrate_live(live, target)
    assert target.digest() == live.digest()
    target.cont()
    runs_on(target)


@pytest.mark.parametrize("count", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_clones_outlive_halited_and_their_template(make_template, halited, tmp_path, count):
    template = make_template()
    whole = template.clone()
    whole.wait_restore()
    vms = [template.clone(**{"x-fill": False}) for _ in range(count)]
    for vm in vms[1:]:
        vm.cont()
        vm.guest.touch(64)
    for pid in (server_of(whole), server_of(vms[0]), halited.pid):
        os.kill(pid, signal.SIGKILL)

    assert whole.digest() == vms[0].digest() == template.digest
    for vm in vms[1:]:
        runs_on(vm)
        info = vm.query()["restore"]
        assert info["engine"] == "qemu" and "template: it died" in info["reason"]
    # Part of its memory is the template's, and part came from its own engine.
    vms[0].save(tmp_path / "saved")
    assert vms[0].digest() == template.digest
    restores_to(template.machine(), tmp_path / "saved", template.digest)


@pytest.mark.slow
def test_frozen_template_is_given_up_and_does_no_harm_when_it_wakes(make_template, tmp_path):
    template = make_template()
    vm = template.clone(**{"x-fill": False, "daemon-timeout-ms": 1000})
    other = template.clone(**{"x-fill": False})
    server = server_of(other)
    os.kill(server, signal.SIGSTOP)
    try:
        vm.cont()
        vm.guest.touch(SMALL["fill_mib"] * 64)
        assert "silent" in vm.query()["restore"]["reason"]
    finally:
        os.kill(server, signal.SIGCONT)
    assert other.digest() == template.digest
    other.save(tmp_path / "saved")  # That makes the template whole.
    runs_on(vm)
    vm.stop()
    digest = vm.digest()
    vm.save(tmp_path / "own")
    assert vm.digest() == digest


@pytest.mark.slow
def test_pages_that_a_clone_gives_up_read_as_zeros(halite_qemu, halited, tmp_path):
    marker = b"0123456789abcde\n" * 256
    config = Config(
        accel=debian_accel(),
        memory_mib=384,
        cpus=1,
        halite={"daemon": halited.socket, "daemon-timeout-ms": 60_000},
        args=["-global", "virtio-balloon-device.free-page-reporting=on"],
    )

    def marked_mib(vm):
        steps = range(0, config.memory_mib * host.MIB, 32 * host.MIB)
        return sum(vm.read_memory(at, 32 * host.MIB).count(marker) for at in steps) / 256

    with debian.DebianVM(config).boot() as source:
        source.guest.run("yes 0123456789abcde | head -c 64M >/dev/shm/marked; sync")
        digest = source.guest.run("cksum /dev/shm/marked")
        source.stop()
        source.save(tmp_path / "image")
        disk = source.freeze_disk(tmp_path / "disk.qcow2")
    with debian.DebianVM(config, disk) as vm, debian.DebianVM(config, disk) as neighbour:
        for each in (vm, neighbour):
            clones.start(each, tmp_path / "image").wait_restore()
        assert marked_mib(vm) >= 64
        vm.guest.run("rm /dev/shm/marked")
        vm.qmp("balloon", value=200 * host.MIB)
        host.wait_for(lambda: marked_mib(vm) < 16, "the pages to be discarded", interval=2)
        vm.qmp("balloon", value=config.memory_mib * host.MIB)
        assert vm.guest.sql("select count(*) from pgbench_tellers") == "200"
        assert vm.save(tmp_path / "saved")["mode"] == "lazy"
        assert marked_mib(vm) < 16
        assert neighbour.guest.run("cksum /dev/shm/marked") == digest
