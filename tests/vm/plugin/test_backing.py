# SPDX-License-Identifier: LGPL-2.1-or-later
"""Once Halite is done, the host backs RAM as before: huge pages, KSM and preallocation."""

import contextlib
import os

import preload
import pytest
from steps import FOREVER_MS, can_move_pages

from workloads import host, usage, without
from workloads.held_save import HeldSave
from workloads.vm import VM, Config

MEMORY_MIB, STRIPED_MIB = 64, 32


@pytest.fixture
def new_vm(tmp_path):
    """Machines that never run. Every other page of a stretch of their RAM is zero."""
    stripes = tmp_path / "stripes"
    stripes.write_bytes((b"x" * 4096 + bytes(4096)) * (STRIPED_MIB * 128))
    loader = ["-device", f"loader,file={stripes},addr={16 * host.MIB},force-raw=on"]
    with contextlib.ExitStack() as stack:

        def new(*args, **fields):
            fields = {"halite": {"record-ms": 0}, **fields}
            config = Config(memory_mib=MEMORY_MIB, args=[*loader, *args], **fields)
            return stack.enter_context(VM(config))

        yield new


def ram_bytes(vm, field):
    mappings = usage.mappings_in(vm.pid, usage.ram_address(vm), MEMORY_MIB * host.MIB)
    return sum(1024 * int(mapping[field].split()[0]) for mapping in mappings)


def interrupt(vm, how, image):
    if how == "save":
        vm.save(image)
    elif how == "migrate":
        vm.migrate(image)
    elif how == "trace":
        vm.qmp("halite-trace", trace_ms=0)
        vm.wait_save()
    else:
        vm.begin_save(image, FOREVER_MS)
        vm.qmp("halite-cancel")
        vm.wait_save(check=False)


@pytest.mark.parametrize("how", ["save", "trace", "cancel", "migrate", "plug"])
def test_a_save_neither_waits_for_huge_pages_nor_ends_their_return(new_vm, how, tmp_path):
    image, gate = tmp_path / "image", tmp_path / "gate"
    source = new_vm().start("-S")
    if ram_bytes(source, "AnonHugePages") < STRIPED_MIB * host.MIB or not usage.can_collapse():
        pytest.skip("needs transparent huge pages and MADV_COLLAPSE")
    source.save(image)
    gate.touch()
    small_pages = {"record-ms": 0, "x-huge-fill": False}
    vm = new_vm(prefix=preload.prefix("hold-collapse", GATE=gate), halite=small_pages)
    vm.restore(image, run=False)
    host.wait_for(lambda: gate.stat().st_size, "the first request for a huge page")

    if how == "plug":
        # The larger block comes first, so every page gets another number.
        vm.qmp("object-add", qom_type="memory-backend-ram", id="more", size=128 * host.MIB)
        vm.qmp("device_add", driver="ivshmem-plain", memdev="more", master="on")
    interrupt(vm, "save" if how == "plug" else how, tmp_path / "again")
    assert vm.query()["collapsing"]
    gate.unlink()
    usage.settle(vm)
    assert ram_bytes(vm, "AnonHugePages") >= STRIPED_MIB * host.MIB


@pytest.mark.parametrize("through", ["daemon", "qemu"])
def test_a_restore_brings_huge_pages_without_collapsing(new_vm, halited, through, tmp_path):
    image, gate = tmp_path / "image", tmp_path / "gate"
    source = new_vm().start("-S")
    if ram_bytes(source, "AnonHugePages") < STRIPED_MIB * host.MIB or not can_move_pages():
        pytest.skip("needs transparent huge pages and Linux 6.8")
    source.save(image)
    gate.touch()
    options = {"record-ms": 0, "daemon": halited.socket if through == "daemon" else ""}
    vm = new_vm(prefix=preload.prefix("hold-collapse", GATE=gate), halite=options)
    assert vm.restore(image, run=False).wait_restore()["engine"] == through
    assert ram_bytes(vm, "AnonHugePages") >= STRIPED_MIB * host.MIB
    gate.unlink()
    assert vm.digest() == source.digest()


PREALLOC = ["-object", f"memory-backend-ram,id=ram,size={MEMORY_MIB}M,prealloc=on"]
PREALLOC += ["-machine", "memory-backend=ram"]


@pytest.mark.parametrize("how", ["save", "trace", "cancel", "migrate"])
def test_a_save_keeps_ram_preallocated(new_vm, how, tmp_path):
    # Without MADV_COLLAPSE, which would fill the holes in passing.
    vm = new_vm(*PREALLOC, prefix=without.prefix("recent-calls")).start("-S")
    interrupt(vm, how, tmp_path / "image")
    assert ram_bytes(vm, "Anonymous") == MEMORY_MIB * host.MIB


@pytest.mark.parametrize("args", [PREALLOC, ["-mem-prealloc"]], ids=["backend", "option"])
@pytest.mark.parametrize("how", ["daemon", "qemu", "eager", "then-saved"])
def test_a_restore_leaves_ram_preallocated(new_vm, halited, args, how, tmp_path):
    source = new_vm(*args).start("-S")
    source.save(tmp_path / "image")
    options = {"record-ms": 0, "daemon": halited.socket if how == "daemon" else ""}
    vm = new_vm(*args, halite={**options, "x-fill": how != "then-saved"})
    vm.restore(tmp_path / "image", "pipe" if how == "eager" else "fd", run=False)
    if how == "then-saved":
        vm.save(tmp_path / "again")
    usage.settle(vm)

    assert vm.query()["restore"]["mode"] == ("eager" if how == "eager" else "lazy")
    assert ram_bytes(vm, "Anonymous") == MEMORY_MIB * host.MIB
    assert vm.digest() == source.digest()


def mergeable_bytes(vm):
    mappings = usage.mappings_in(vm.pid, 0, 1 << 64)
    return sum(1024 * int(m["Size"].split()[0]) for m in mappings if "mg" in m["VmFlags"].split())


@pytest.mark.parametrize("merge", ["on", "off"])
def test_ksm_is_offered_ram_as_before_and_never_the_frozen_copy(new_vm, merge, tmp_path):
    if not os.path.exists("/sys/kernel/mm/ksm"):
        pytest.skip("needs a kernel with KSM")
    vm = new_vm("-machine", f"mem-merge={merge}").start("-S")
    before = mergeable_bytes(vm)
    assert (before >= MEMORY_MIB * host.MIB) == (merge == "on")
    with HeldSave(vm, tmp_path / "image") as save:
        assert mergeable_bytes(vm) == before
        assert save.finish()["mode"] == "lazy"
    assert mergeable_bytes(vm) == before
