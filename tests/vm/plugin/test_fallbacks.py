# SPDX-License-Identifier: LGPL-2.1-or-later
"""Guests and hosts that cannot take the fast path take their stated fallback, and say why."""

import os
import shutil

import pytest
from steps import (
    HELD_RESTORE,
    SMALL,
    falls_back,
    is_stock_stream,
    restores_to,
    runs_on,
    save_while_rewriting,
)

from workloads import host, usage, without
from workloads.halited import Halited
from workloads.held_save import HeldSave
from workloads.qmp import QmpError

QUICK = {"record-ms": 0}
VIRTIO_MEM = ["-m", "maxmem=1G", "-object", "memory-backend-ram,id=more,size=16M"]
VIRTIO_MEM += ["-device", "virtio-mem-pci,memdev=more"]


def backend(kind):
    return ["-object", f"memory-backend-{kind},id=ram,size=32M", "-machine", "memory-backend=ram"]


@pytest.fixture
def image(tmp_path):
    return tmp_path / "image"


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("memfd,share=off", "backed by a file and not shared"),
        ("file,share=on,mem-path=/var/tmp", "backed by a file that is not in memory"),
        ("file,share=off,mem-path=/var/tmp", "backed by a file and not shared"),
    ],
    ids=["memfd-private", "file-shared", "file-private"],
)
def test_file_backed_memory(make_vm, kind, reason, image):
    falls_back(make_vm, image, reason, args=backend(kind))


@pytest.mark.parametrize("share", ["on", "off"])
def test_what_a_backing_file_held_does_not_show_through(make_vm, share, image, tmp_path):
    def machine(name):
        return {"args": backend(f"file,share={share},mem-path={tmp_path / name}"), **SMALL}

    source = make_vm(**machine("new")).boot()
    source.stop()
    source.save(image)
    (tmp_path / "used").write_bytes(b"\xa5" * 32 * host.MIB)
    restores_to(make_vm(**machine("used")), image, source.digest())


@pytest.mark.parametrize("lock", ["on", "on-fault"])
def test_locked_memory(make_vm, root, lock, image):
    # TCG's buffer would be locked too, and by default it is 1 GiB.
    accel = "tcg,tb-size=16"
    falls_back(make_vm, image, "locked", accel=accel, args=["-overcommit", f"mem-lock={lock}"])


def test_virtio_mem_on_a_machine_type_before_8(make_vm, image):
    falls_back(make_vm, image, "virtio-mem", args=VIRTIO_MEM)


def test_virtio_mem_on_a_later_machine_type_keeps_to_stock_streams(make_vm, image):
    """There, part of its state has to be loaded before RAM."""
    machine = {"machine": "pc-i440fx-10.0", "args": VIRTIO_MEM, **SMALL}
    vm = make_vm(**machine).boot()
    probe = vm.qmp("halite-probe")
    assert not probe["can-save"] and "virtio-mem" in probe["reason"]
    with pytest.raises(QmpError, match="virtio-mem.*use 'migrate'"):
        vm.begin_save(image)
    with pytest.raises(QmpError, match="virtio-mem"):
        vm.qmp("halite-trace")
    runs_on(vm)

    vm.stop()
    vm.migrate(image)
    assert is_stock_stream(image)
    runs_on(make_vm(**machine).restore(image))


def test_a_stopped_save_keeps_the_guest_still_until_it_is_cancelled(make_vm, image):
    vm = make_vm(args=backend("memfd,share=off"), **SMALL).boot()
    with HeldSave(vm, image):
        with pytest.raises(QmpError, match="not finalized"):
            vm.cont()
        vm.qmp("halite-cancel")
        assert vm.wait_save(check=False)["status"] == "failed"
    runs_on(vm)


def test_a_reset_fails_a_stopped_save(make_vm, image):
    vm = make_vm(args=backend("memfd,share=off"), **SMALL).boot()
    with HeldSave(vm, image):
        vm.qmp("system_reset")
        assert "reset during the save" in vm.wait_save(check=False)["cause"]
    host.wait_for(lambda: vm.guest.console().count("ready") == 2, "the guest to boot")
    runs_on(vm)


def test_a_reset_does_not_tear_the_migrate_of_a_stopped_guest(make_vm, image):
    vm = make_vm(**SMALL).boot()
    vm.stop()
    digest = vm.digest()
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe:
        with open(writing, "wb"):
            vm.qmp("migrate", uri=vm.qmp.send_fd("stalled", writing))
        start = pipe.read(1)
        vm.qmp("system_reset")
        vm.qmp.wait_event("RESET")
        image.write_bytes(start + pipe.readall())
    vm.wait_migration()
    restores_to(make_vm(halite=QUICK, **SMALL), image, digest)


def test_a_host_without_userfaultfd(make_vm, image):
    prefix = without.prefix("userfaultfd")
    with Halited(prefix=prefix) as daemon:
        falls_back(make_vm, image, "no userfaultfd", {"daemon": daemon.socket}, prefix=prefix)


@pytest.mark.parametrize("engine", ["daemon", "qemu"])
def test_a_host_without_io_uring_is_still_lazy(make_vm, engine, image):
    prefix = without.prefix("io_uring")
    digest = save_while_rewriting(make_vm(prefix=prefix, **SMALL).boot(), image)
    with Halited(prefix=prefix) as daemon:
        options = {"daemon": daemon.socket if engine == "daemon" else "", **HELD_RESTORE}
        copy = make_vm(prefix=prefix, halite=options, **SMALL).restore(image, run=False)
        copy.read_memory(16 * host.MIB, host.MIB)
        for pid in (copy.pid, copy.query()["restore"].get("worker-pid", copy.pid)):
            assert not any("[io_uring]" in name for name in usage.open_files(pid))
        assert copy.digest() == digest
        copy.save(image.with_name("again"))
        info = copy.wait_restore()
    assert (info["mode"], info["engine"]) == ("lazy", engine)


def test_a_kernel_without_the_recent_calls_is_still_lazy(make_vm, root, image):
    machine = {"prefix": without.prefix("recent-calls"), "halite": QUICK, **SMALL}
    source = make_vm(idle=True, **machine).boot()
    source.save(image)  # Memory that the guest leaves alone would go back by UFFDIO_MOVE.
    digest = save_while_rewriting(source, image)
    assert restores_to(make_vm(**machine), image, digest)["mode"] == "lazy"


@pytest.mark.parametrize("engine", ["daemon", "qemu"])
def test_a_host_without_leases_is_lazy_only_on_request(make_vm, engine, image):
    prefix = without.prefix("leases")
    digest = save_while_rewriting(make_vm(prefix=prefix, **SMALL).boot(), image)
    with Halited(prefix=prefix) as daemon:
        options = {"daemon": daemon.socket if engine == "daemon" else "", **QUICK}
        with make_vm(prefix=prefix, halite=options, **SMALL) as auto:
            info = restores_to(auto, image, digest)
        assert info["mode"] == "eager" and "no lease" in info["reason"]

        lazy = make_vm(prefix=prefix, halite={"restore": "lazy", **options}, **SMALL)
        info = restores_to(lazy, image, digest)
        assert (info["mode"], info["engine"], info["leased"]) == ("lazy", engine, False)


def test_an_unprivileged_qemu_is_lazy_through_the_daemon_alone(make_vm, root, image):
    machine = {"args": ["-run-with", "user=nobody"], **SMALL}
    if make_vm(**machine).start("-S").qmp("halite-probe")["lazy"]:
        pytest.skip("needs a host that keeps userfaultfd from unprivileged users")
    falls_back(make_vm, image, "run halited", args=machine["args"])

    with Halited("--group", "nogroup") as daemon:
        daemon.directory.chmod(0o711)
        options = {"daemon": daemon.socket, **QUICK}
        source, copy = (make_vm(halite=options, **machine) for _ in range(2))
        for vm in (source, copy):
            shutil.chown(vm.directory, "nobody")
        info = restores_to(copy, image, save_while_rewriting(source.boot(), image))
    assert (info["mode"], info["engine"], info["leased"]) == ("lazy", "daemon", True)
