# SPDX-License-Identifier: LGPL-2.1-or-later
"""RAM that is bound to one of the host's NUMA nodes stays there, and keeps QEMU's settings."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest
from steps import HELD_RESTORE, SMALL, runs_on

from workloads import host, usage
from workloads.halited import Halited
from workloads.held_save import HeldSave

NODES = Path("/sys/devices/system/node")
CGROUPS = Path("/sys/fs/cgroup")


def nodes():
    listed = (NODES / "has_memory").read_text().strip() if NODES.exists() else ""
    spans = [[int(end) for end in span.split("-")] for span in listed.split(",") if span]
    return [node for span in spans for node in range(span[0], span[-1] + 1)]


def backend(node):
    ram = f"memory-backend-ram,id=ram,size=32M,policy=bind,host-nodes={node},dump=off"
    return {"args": ["-object", ram, "-machine", "memory-backend=ram"]}


def placement(vm):
    """For each mapping of guest RAM, its line of numa_maps without the address."""
    start = usage.ram_address(vm)
    lines = [line.split() for line in Path(f"/proc/{vm.pid}/numa_maps").read_text().splitlines()]
    return [rest for at, *rest in lines if 0 <= int(at, 16) - start < 32 * host.MIB]


def nodes_used(vm):
    return {int(node) for node in re.findall(r"\bN(\d+)=", str(placement(vm)))}


def settings(vm):
    mappings = usage.mappings_in(vm.pid, usage.ram_address(vm), 32 * host.MIB)
    flags = {frozenset(mapping["VmFlags"].split()) for mapping in mappings}
    return {policy for policy, *_ in placement(vm)}, flags


def lives(make_vm, daemon, image, **machine):
    """Yields a guest after each thing that gives it other pages."""

    def new(**options):
        return make_vm(halite={"record-ms": 0, **options}, idle=True, **SMALL, **machine)

    source = new().boot()
    yield source
    with HeldSave(source, image) as save:
        source.guest.touch(512)
        assert save.finish()["mode"] == "lazy"
    usage.settle(source)
    yield source
    for socket in (daemon.socket, ""):
        vm = new(daemon=socket).restore(image)
        runs_on(vm)
        usage.settle(vm)
        info = vm.query()["restore"]
        assert info["mode"] == "lazy" and ("worker-pid" in info) == bool(socket)
        yield vm


@pytest.mark.parametrize("bound", [True, False])
def test_ram_keeps_its_policy_and_its_flags(make_vm, halited, bound, tmp_path):
    if not nodes():
        pytest.skip("needs a kernel with NUMA")
    node = nodes()[-1]
    machine = backend(node) if bound else {}
    first, *later = map(settings, lives(make_vm, halited, tmp_path / "image", **machine))
    assert first[0] == {f"bind:{node}" if bound else "default"}
    assert later == [first] * 3


@contextlib.contextmanager
def cpuset(node):
    """A prefix that confines QEMU's memory as libvirt's `restrictive` mode does."""
    controllers = CGROUPS / "cgroup.subtree_control"
    if os.geteuid() or not controllers.exists() or "cpuset" not in controllers.read_text():
        pytest.skip("needs root, and cgroup v2 with the cpuset controller on")
    group = CGROUPS / f"halite-test-{os.getpid()}"
    group.mkdir()
    try:
        (group / "cpuset.mems").write_text(str(node))
        yield ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            (CGROUPS / "cgroup.procs").write_text(pid)
        group.rmdir()


@pytest.mark.parametrize("by", ["backend", "process", "cpuset"])
def test_ram_stays_on_its_node(make_vm, by, tmp_path):
    """halited, which places the pages of a restore, prefers another node."""
    if len(nodes()) < 2:
        pytest.skip("needs two NUMA nodes")
    if not shutil.which("numactl"):
        pytest.skip("needs numactl")
    other, node = nodes()[:2]
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Halited(prefix=["numactl", f"--preferred={other}"]))
        if by == "backend":
            machine = {"prefix": ["numactl", f"--preferred={other}"], **backend(node)}
        elif by == "process":
            machine = {"prefix": ["numactl", f"--membind={node}"]}
        else:
            machine = {"prefix": stack.enter_context(cpuset(node))}
        for vm in lives(make_vm, daemon, tmp_path / "image", **machine):
            assert nodes_used(vm) == {node}

        # In mid-restore too: regaining huge pages can move stray pages back, and so hide them.
        options = {"daemon": daemon.socket, **HELD_RESTORE}
        vm = make_vm(halite=options, idle=True, **SMALL, **machine).restore(tmp_path / "image")
        vm.guest.touch(64)
        assert vm.query()["restore"]["engine"] == "daemon"
        assert nodes_used(vm) == {node}
