# SPDX-License-Identifier: LGPL-2.1-or-later
"""The QMP commands, their events and errors, and the halite object."""

import os

import pytest
from steps import FOREVER_MS, HELD_RESTORE, SMALL, inspect, restores_to, runs_on

from workloads import host, usage
from workloads.held_save import HeldSave
from workloads.qmp import QmpError
from workloads.vm import numa_args

IDLE = {"idle": True, **SMALL}


@pytest.fixture
def vm(make_vm):
    return make_vm(**IDLE).boot()


@pytest.fixture
def image(tmp_path):
    return tmp_path / "image"


def events(vm, name):
    vm.status()  # Collects those that are on their way.
    return [event["data"] for event in vm.qmp.events if event["event"] == name]


def test_a_save_and_a_restore_report_their_course(make_vm, vm, image):
    assert vm.query()["save"]["status"] == vm.query()["restore"]["status"] == "none"
    info = vm.save(image, trace_ms=20)

    assert events(vm, "HALITE_SAVE") == [{"status": "active"}, {"status": "completed"}]
    assert events(vm, "MIGRATION") == []
    assert (info["kind"], info["mode"], info["tracing"]) == ("save", "lazy", False)
    assert (info["image-bytes"], info["remaining-bytes"]) == (image.stat().st_size, 0)
    assert info["total-bytes"] >= 32 * host.MIB
    assert 0 < info["pause-us"] <= 1000 * (info["elapsed-ms"] + 1)
    assert image.stat().st_mode & 0o777 == 0o600
    assert list(image.parent.iterdir()) == [image]

    copy = make_vm(**IDLE).restore(image)
    info = copy.wait_restore()
    assert events(copy, "HALITE_RESTORE") == [{"status": "active"}, {"status": "completed"}]
    assert info["installed-blocks"] == info["blocks"] > 0
    assert info["read-bytes"] >= info["total-bytes"] > 0
    assert str(image) not in usage.open_files(copy.pid)


@pytest.mark.parametrize("state", ["running", "paused", "prelaunch"])
def test_the_run_state_is_left_as_found(make_vm, state, image):
    vm = make_vm(**IDLE).start("-S") if state == "prelaunch" else make_vm(**IDLE).boot()
    if state == "paused":
        vm.stop()
    with HeldSave(vm, image) as save:
        assert vm.status() == state
        save.finish()
    vm.qmp("halite-trace", trace_ms=0)
    vm.wait_save()
    assert vm.status() == state

    copy = make_vm(**IDLE).start("-incoming", f"file:{image}")
    host.wait_for(lambda: copy.status() != "inmigrate", "the image to load")
    assert copy.status() == state


def test_the_window_waits_5_s_for_a_paused_guest(vm, image):
    vm.stop()
    vm.begin_save(image, trace_ms=1)
    assert vm.query()["save"]["tracing"]
    info = vm.wait_save()

    assert info["elapsed-ms"] >= 5000
    assert info["traced-bytes"] == 0
    assert vm.status() == "paused"


def test_the_window_opens_when_the_guest_runs(vm, image):
    vm.guest.run()
    vm.stop()
    vm.begin_save(image, trace_ms=200)
    host.wait_for(lambda: vm.query()["save"]["elapsed-ms"] > 400, "longer than the window")
    assert vm.query()["save"]["tracing"]
    vm.cont()
    assert vm.wait_save()["traced-bytes"] > 0


def test_an_fd_is_written_from_its_position(make_vm, vm, image):
    header = b"not ours" * 11
    with image.open("wb", buffering=0) as file:
        file.truncate(64 * host.MIB)  # As if an older, longer image were there.
        file.write(header)
        vm.qmp("halite-save", uri=vm.qmp.send_fd("image", file.fileno()), trace_ms=0)
    vm.wait_save()
    assert image.read_bytes().startswith(header)

    copy = make_vm(**IDLE).start("-incoming", f"file:{image},offset={len(header)}")
    copy.wait_status("running")
    runs_on(copy)
    assert copy.query()["restore"]["mode"] == "lazy"


def test_misuse_is_refused_and_changes_nothing(vm, tmp_path):
    for arguments, complaint in [
        ({}, "'uri' is missing"),
        ({"uri": ""}, "file:PATH or fd:NAME"),
        ({"uri": "exec:cat"}, "file:PATH or fd:NAME"),
        ({"uri": "fd:unknown"}, "unknown.*not been found"),
        ({"uri": f"file:{tmp_path}/missing/image"}, "No such file"),
        ({"uri": f"file:{tmp_path}"}, "directory|regular file"),
        ({"uri": "file:"}, "No such file|empty"),
        ({"uri": f"file:{tmp_path}/image", "trace-ms": -1}, "trace-ms"),
    ]:
        with pytest.raises(QmpError, match=complaint):
            vm.qmp.execute("halite-save", arguments)
    vm.qmp("halite-cancel")

    assert vm.query()["save"]["status"] == "none"
    assert list(tmp_path.iterdir()) == []
    runs_on(vm)


def test_a_guest_that_is_not_here_cannot_be_saved(make_vm, vm, image):
    with pytest.raises(QmpError, match="waiting for an incoming migration"):
        make_vm(**IDLE).start("-incoming", "defer").begin_save(image)
    vm.stop()
    vm.migrate(image)
    with pytest.raises(QmpError, match="migrated away; use 'cont'"):
        vm.begin_save(image)


def test_a_save_is_refused_during_a_migration(vm, image):
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb"):
        vm.qmp("migrate", uri=vm.qmp.send_fd("stalled", writing))
        with pytest.raises(QmpError, match="migration or snapshot is under way"):
            vm.begin_save(image)
    vm.qmp.wait_event("MIGRATION", status="failed")
    runs_on(vm)


def test_a_second_save_is_refused(make_vm, vm, image, tmp_path):
    vm.stop()
    digest = vm.digest()
    with HeldSave(vm, image) as save:
        vm.cont()
        with pytest.raises(QmpError, match="under way.*halite-cancel"):
            vm.begin_save(tmp_path / "second")
        with pytest.raises(QmpError, match="under way.*halite-cancel"):
            vm.qmp("halite-trace")
        with pytest.raises(QmpError, match="in use"):
            vm.qmp("object-del", id="halite0")
        save.finish()

    assert list(tmp_path.iterdir()) == [image]
    restores_to(make_vm(halite={"record-ms": 0}, **IDLE), image, digest)


@pytest.mark.parametrize("when", ["tracing", "writing"])
def test_a_cancelled_save_leaves_the_guest_as_it_was(make_vm, accel, when, image, tmp_path):
    vm = make_vm(accel=accel, **IDLE).boot()
    image.write_text("an earlier image")

    def cancel(work):
        if when == "tracing":
            vm.begin_save(image, FOREVER_MS)
            work()
            vm.qmp("halite-cancel")
            return vm.wait_save(check=False)
        with HeldSave(vm, vm.directory / "part") as save:
            save.let_through(2 * host.MIB)
            work()
            vm.qmp("halite-cancel")
            return vm.wait_save(check=False)

    info = cancel(lambda: vm.guest.touch(500))
    assert (info["status"], info["cause"]) == ("failed", "cancelled")
    assert events(vm, "HALITE_SAVE")[-1] == {"status": "failed", "cause": "cancelled"}
    runs_on(vm)

    vm.stop()
    digest = vm.digest()
    assert cancel(lambda: None)["status"] == "failed"
    assert vm.status() == "paused"
    assert vm.digest() == digest
    assert list(tmp_path.iterdir()) == [image]
    assert image.read_text() == "an earlier image"
    vm.save(image)
    restores_to(make_vm(accel=accel, halite={"record-ms": 0}, **IDLE), image, digest)


@pytest.mark.parametrize("command", ["migrate_cancel", "halite-cancel"])
def test_a_cancelled_migrate_leaves_the_guest_as_it_was(vm, command):
    vm.stop()
    digest = vm.digest()
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb"):
        vm.qmp("migrate", uri=vm.qmp.send_fd("stalled", writing))
        pipe.read(host.MIB)
        vm.qmp(command)
        vm.qmp.wait_event("MIGRATION", status="failed" if "halite" in command else "cancelled")
    host.wait_for(lambda: vm.status() != "finish-migrate", "migration to let go")

    assert vm.digest() == digest
    vm.cont()
    runs_on(vm)


@pytest.mark.parametrize("via", ["fd", "pipe"])
def test_a_machine_that_does_not_match_gets_a_clear_error(make_vm, via, image):
    device = ["-device", "virtio-balloon-pci"]
    make_vm(args=device, **IDLE).boot().save(image)
    for change, complaint in [
        ({"memory_mib": 64}, '"pc.ram" has 32768 KiB in the image and 65536 KiB'),
        ({"cpus": 3}, "2 vCPUs and this machine has 3"),
        ({"machine": "pc-q35-7.2"}, "pc-i440fx-7.2 and this is pc-q35-7.2"),
        ({"args": device + numa_args(16, 16)}, '"pc.ram" and this machine does not'),
        ({"args": []}, "devices do not match"),
    ]:
        copy = make_vm(**{"args": device, **IDLE, **change})
        with pytest.raises(Exception, match=complaint):
            copy.restore(image, via)
        assert copy.wait_exit() == 1
        assert "start QEMU as it was" in copy.stderr


def test_probe_tells_without_disturbing(make_vm, halited, image):
    lazy = {"can-save": True, "lazy": True, "lazy-restore": True}
    assert make_vm(**IDLE).start("-S").qmp("halite-probe") == {**lazy, "daemon": False}

    vm = make_vm(halite={"daemon": halited.socket}, **IDLE).boot()
    assert vm.qmp("halite-probe") == {**lazy, "daemon": True}
    assert events(vm, "STOP") == events(vm, "HALITE_SAVE") == []
    with HeldSave(vm, image) as save:
        assert vm.qmp("halite-probe") == {**lazy, "daemon": True}
        save.finish()
    copy = make_vm(halite=HELD_RESTORE, **IDLE).restore(image)
    assert copy.qmp("halite-probe") == {**lazy, "daemon": False}
    assert copy.query()["restore"]["status"] == "active"


def test_properties_shape_the_image(make_vm, halite, image):
    sizes = {"memory-block-size": "16K", "locality-block-size": "256K"}
    vm = make_vm(halite={"codec": "zstd", "level": 3, **sizes}, **IDLE).boot()
    vm.save(image, trace_ms=20)

    survey = inspect(halite, image)
    assert (survey["memory_block_bytes"], survey["locality_block_bytes"]) == (16384, 262144)
    assert vm.qmp("qom-get", path="/objects/halite0", property="level") == 3
    runs_on(make_vm(**IDLE).restore(image))


def test_the_restore_property_picks_the_mode(make_vm, vm, image):
    vm.save(image)
    eager = make_vm(halite={"restore": "eager"}, **IDLE).restore(image)
    info = eager.query()["restore"]
    assert (info["status"], info["mode"]) == ("completed", "eager")
    assert "restore=eager" in info["reason"]
    runs_on(eager)

    lazy = make_vm(halite={"restore": "lazy"}, **IDLE)
    assert lazy.restore(image).query()["restore"]["mode"] == "lazy"
    with pytest.raises(Exception, match="restore=lazy cannot be met.*pipe"):
        make_vm(halite={"restore": "lazy"}, **IDLE).restore(image, "pipe")


def test_the_object_can_come_and_go_but_not_change(make_vm, image):
    vm = make_vm(halite=None, **IDLE).boot()

    def add(name="halite0", **properties):
        vm.qmp("object-add", qom_type="halite", id=name, daemon="", **properties)

    for properties, complaint in [
        ({"codec": "gzip"}, "codec"),
        ({"codec": "zlib", "level": 99}, "no level 99"),
        ({"memory_block_size": 12288}, "power of two"),
        ({"locality_block_size": 1 << 30}, "from 4 KiB to 4 MiB"),
        ({"restore": "later"}, "restore"),
    ]:
        with pytest.raises(QmpError, match=complaint):
            add(**properties)
    add()
    with pytest.raises(QmpError, match="only one"):
        add("another")
    with pytest.raises(QmpError, match="cannot be changed"):
        vm.qmp("qom-set", path="/objects/halite0", property="codec", value="lz4")
    vm.save(image)
    vm.qmp("object-del", id="halite0")
    with pytest.raises(QmpError, match="-object halite"):
        vm.begin_save(image)
    runs_on(vm)
