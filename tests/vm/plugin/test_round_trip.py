# SPDX-License-Identifier: LGPL-2.1-or-later
"""A guest that rewrites its memory through a lazy save comes back byte for byte."""

import pytest
from steps import HELD_RESTORE, SMALL, inspect, restores_to, runs_on, save_while_rewriting

from workloads import host, usage
from workloads.held_save import HeldSave
from workloads.vm import numa_args

ROUTES = {
    "daemon": ("fd", "lazy", "daemon"),
    "no-daemon": ("file", "lazy", "qemu"),
    "pipe": ("pipe", "eager", "qemu"),
}


@pytest.fixture
def every_route(make_vm, halited):
    """Restores an image by each route, and compares memory with a digest."""

    def check(image, digest, **machine):
        for route, (via, mode, engine) in ROUTES.items():
            daemon = halited.socket if route == "daemon" else ""
            with make_vm(halite={"daemon": daemon, "record-ms": 0}, **machine) as copy:
                info = restores_to(copy, image, digest, via)
                assert (info["mode"], info["engine"]) == (mode, engine), route

    return check


@pytest.mark.parametrize("codec", ["auto", "none", "lz4", "zlib", "zstd"])
def test_each_codec_by_each_route(make_vm, every_route, halite, accel, codec, tmp_path):
    source = make_vm(accel=accel, halite={"codec": codec}, **SMALL).boot()
    digest = save_while_rewriting(source, tmp_path / "image")
    source.stop()
    assert source.digest() != digest

    if codec != "auto":
        survey = inspect(halite, tmp_path / "image")
        assert survey["codecs"][codec]["memory_bytes"] >= SMALL["fill_mib"] * host.MIB
    every_route(tmp_path / "image", digest, accel=accel, **SMALL)


def test_ram_above_4_gib_and_in_several_blocks(make_vm, every_route, halite, accel, tmp_path):
    machine = {
        "accel": accel,
        "machine": "pc-q35-7.2,max-ram-below-4g=32M",
        "memory_mib": 64,
        "args": numa_args(16, 24, 24),
    }
    source = make_vm(**machine).boot()
    digest = save_while_rewriting(source, tmp_path / "image")

    blocks = inspect(halite, tmp_path / "image", "--blocks")["blocks"]
    filled = source.guest.layout()
    stored = [page for block in blocks for page in block["pages"] if page["address"] in filled]
    assert len(stored) == len(filled)
    assert {page["ram_block"] for page in stored} == {"node0", "node1", "node2"}
    assert {page["ram_block"] for page in stored if page["address"] >> 32} == {"node1", "node2"}
    every_route(tmp_path / "image", digest, **machine)


def test_a_ram_block_larger_than_4_gib(make_vm, accel, tmp_path):
    machine = {"accel": accel, "memory_mib": 5 * 1024, "fill_mib": 32}
    source = make_vm(**machine).boot()
    chunks = sorted({address & -2 * host.MIB for address in source.guest.layout()})
    assert chunks[-1] > 5 << 30
    source.stop()
    instant = [source.read_memory(chunk, 2 * host.MIB) for chunk in chunks]
    with HeldSave(source, tmp_path / "image") as save:
        source.cont()
        source.guest.touch(4096)
        save.finish()
    runs_on(source)

    copy = make_vm(**machine).restore(tmp_path / "image", run=False)
    assert [copy.read_memory(chunk, 2 * host.MIB) for chunk in chunks] == instant
    copy.cont()
    runs_on(copy)


@pytest.mark.parametrize("trace_ms", [0, 100])
def test_a_guest_that_never_stops_working(make_vm, accel, halited, trace_ms, tmp_path):
    source = make_vm(accel=accel, **SMALL).boot()
    source.save(tmp_path / "image", trace_ms)
    runs_on(source)

    copy = make_vm(accel=accel, halite={"daemon": halited.socket, "record-ms": 50}, **SMALL)
    copy.restore(tmp_path / "image").guest.wait_progress()
    copy.wait_restore()
    runs_on(copy)


@pytest.mark.parametrize("engine", ["daemon", "qemu"])
def test_a_save_during_a_lazy_restore(make_vm, accel, halited, engine, tmp_path):
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    machine = {"accel": accel, **SMALL}
    digest = save_while_rewriting(make_vm(**machine).boot(), first)
    held = {"daemon": halited.socket if engine == "daemon" else "", **HELD_RESTORE}

    # Until the guest has run, the first digest holds, and nothing has to fault memory in for it.
    paused = make_vm(halite=held, **machine).restore(first, run=False)
    info = paused.query()["restore"]
    assert (info["status"], info["engine"]) == ("active", engine)
    assert info["installed-blocks"] < info["blocks"] / 2
    with HeldSave(paused, second) as save:
        paused.cont()
        paused.guest.touch(2048)
        assert save.finish()["mode"] == "lazy"
    runs_on(paused)
    restores_to(make_vm(halite={"record-ms": 0}, **machine), second, digest)

    running = make_vm(halite=held, **machine).restore(first)
    assert running.query()["restore"]["status"] == "active"
    running.save(third, trace_ms=20)
    assert running.query()["restore"]["status"] == "completed"
    runs_on(running)
    runs_on(make_vm(**machine).restore(third))


@pytest.mark.parametrize("via", ["file", "fd", "pipe"])
def test_migrate_of_a_stopped_guest(make_vm, halite, accel, via, tmp_path):
    source = make_vm(accel=accel, **SMALL).boot()
    source.stop()
    digest = source.digest()
    source.qmp.events.clear()
    source.migrate(tmp_path / "image", via)

    assert source.status() == "postmigrate"
    assert "RESUME" not in [event["event"] for event in source.qmp.events]
    assert source.query()["save"]["kind"] == "migrate"
    halite("verify", tmp_path / "image")
    source.cont()
    runs_on(source)
    restores_to(make_vm(accel=accel, halite={"record-ms": 0}, **SMALL), tmp_path / "image", digest)


@pytest.mark.parametrize("how", ["save", "trace", "migrate", "restore", "eager"])
def test_untouched_memory_stays_unpopulated(make_vm, how, tmp_path):
    machine = {"memory_mib": 1024, "fill_mib": 16, "idle": True}
    vm = make_vm(**machine).boot()
    before = len(usage.resident_pages(vm))
    if how == "trace":
        vm.qmp("halite-trace", trace_ms=20)
    elif how == "migrate":
        vm.stop()
        vm.migrate(tmp_path / "image")
    else:
        vm.save(tmp_path / "image", trace_ms=20)
    if how in ("restore", "eager"):
        vm = make_vm(**machine).restore(tmp_path / "image", "fd" if how == "restore" else "pipe")
    usage.settle(vm)

    assert 16 * 256 <= len(usage.resident_pages(vm)) <= before + 1024


def test_huge_pages_come_back(make_vm, accel, halited, tmp_path):
    def huge_bytes(vm):
        usage.settle(vm)
        return usage.memory_bytes(vm.pid, "AnonHugePages")

    machine = {"accel": accel, "memory_mib": 128, "fill_mib": 64, "idle": True}
    source = make_vm(**machine).boot()
    before = huge_bytes(source)
    if before < 64 * host.MIB or not usage.can_collapse():
        pytest.skip("needs transparent huge pages and MADV_COLLAPSE")

    with HeldSave(source, tmp_path / "image") as save:
        source.guest.touch(8192)
        save.finish()
    assert huge_bytes(source) >= before - 8 * host.MIB

    copy = make_vm(halite={"daemon": halited.socket, "record-ms": 0}, **machine)
    assert huge_bytes(copy.restore(tmp_path / "image")) >= 64 * host.MIB
    runs_on(copy)
