# SPDX-License-Identifier: LGPL-2.1-or-later
"""What is not a Halite save or restore stays as it is in stock QEMU."""

import pytest
from steps import SMALL, is_stock_stream, migrate_live, migrate_through_exec, runs_on

from workloads import host
from workloads.qmp import QmpError


def loads_as_stock(vm, stream, digest, via="fd"):
    vm.restore(stream, via, run=False)
    assert vm.digest() == digest
    vm.cont()
    runs_on(vm)


@pytest.mark.parametrize("via", ["file", "fd", "pipe"])
def test_without_the_object_a_save_is_stock(make_vm, stock_qemu, accel, via, tmp_path):
    source = make_vm(accel=accel, halite=None, **SMALL).boot()
    source.stop()
    source.migrate(tmp_path / "stream", via)

    assert is_stock_stream(tmp_path / "stream")
    reader = make_vm(accel=accel, qemu=stock_qemu, **SMALL)
    loads_as_stock(reader, tmp_path / "stream", source.digest())


@pytest.mark.parametrize("command", ["query-halite", "halite-trace", "halite-cancel"])
def test_without_the_object_commands_say_how_to_add_it(make_vm, command):
    with pytest.raises(QmpError, match="-object halite"):
        make_vm(halite=None, **SMALL).start("-S").qmp(command)


def test_without_the_object_an_image_is_refused_by_name(make_vm, tmp_path):
    make_vm(idle=True, **SMALL).boot().save(tmp_path / "image")
    with pytest.raises(Exception, match="Halite image.*-object halite"):
        make_vm(halite=None, **SMALL).restore(tmp_path / "image")


def test_with_the_object_a_stock_stream_loads(make_vm, stock_qemu, accel, tmp_path):
    source = make_vm(accel=accel, qemu=stock_qemu, **SMALL).boot()
    source.stop()
    source.migrate(tmp_path / "stream")
    digest = source.digest()

    for via in ("file", "fd", "pipe"):
        with make_vm(accel=accel, **SMALL) as copy:
            loads_as_stock(copy, tmp_path / "stream", digest, via)
            assert copy.query()["restore"]["status"] == "none"


def test_with_the_object_a_mapped_ram_file_loads(make_vm, tmp_path):
    source = make_vm(halite=None, **SMALL).boot()
    source.set_capabilities("mapped-ram", "multifd")
    source.stop()
    source.migrate(tmp_path / "stream", "file")

    copy = make_vm(**SMALL).start("-S", "-incoming", "defer")
    copy.set_capabilities("mapped-ram", "multifd")
    copy.load(tmp_path / "stream", "file")
    assert copy.digest() == source.digest()
    assert copy.query()["restore"]["status"] == "none"


@pytest.mark.parametrize("stopped", [False, True], ids=["running", "stopped"])
def test_migration_over_a_socket_works(make_vm, accel, stopped):
    source, target = make_vm(accel=accel, **SMALL).boot(), make_vm(accel=accel, **SMALL)
    if stopped:
        source.stop()
    migrate_live(source, target)

    source.wait_status("postmigrate")
    assert target.digest() == source.digest()
    assert source.query()["save"]["status"] == target.query()["restore"]["status"] == "none"
    target.cont()
    runs_on(target)


def test_migrate_of_a_running_guest_to_a_file_is_stock(make_vm, stock_qemu, tmp_path):
    source = make_vm(idle=True, **SMALL).boot()
    source.migrate(tmp_path / "stream")
    loads_as_stock(make_vm(qemu=stock_qemu, **SMALL), tmp_path / "stream", source.digest())


def test_migrate_through_exec_is_stock(make_vm, tmp_path):
    vm = make_vm(idle=True, **SMALL).boot()
    vm.stop()
    migrate_through_exec(vm, tmp_path / "stream")
    assert is_stock_stream(tmp_path / "stream")


def test_migrate_that_pauses_before_switchover_is_stock(make_vm, tmp_path):
    vm = make_vm(idle=True, **SMALL).boot()
    vm.set_capabilities("pause-before-switchover")
    vm.stop()
    vm.qmp("migrate", uri=f"file:{tmp_path / 'stream'}")
    vm.qmp.wait_event("MIGRATION", status="pre-switchover")
    vm.qmp("migrate-continue", state="pre-switchover")
    vm.wait_migration()
    assert is_stock_stream(tmp_path / "stream")


def test_savevm_and_loadvm_work(make_vm, tmp_path):
    host.run("qemu-img", "create", "-f", "qcow2", tmp_path / "disk", "1M")
    vm = make_vm(args=["-drive", f"if=none,file={tmp_path / 'disk'}"], **SMALL).boot()
    vm.stop()
    digest = vm.digest()
    assert vm.qmp.human("savevm first") == ""
    vm.cont()
    runs_on(vm)
    vm.stop()
    assert vm.qmp.human("loadvm first") == ""
    assert vm.digest() == digest
    assert vm.query()["save"]["status"] == "none"
