# SPDX-License-Identifier: LGPL-2.1-or-later
"""Fixtures for the tests that inject faults."""

import contextlib
import functools
import json
import os
import random
import shutil

import faulty_disk
import pytest
from specimen import FOREVER_MS, GUEST, WORKING_PAGES, Block, Specimen, Target, restore_info

from workloads import host
from workloads.synthetic import SyntheticVM, Workload
from workloads.vm import Config


@pytest.fixture
def rng(request):
    """Seeded by the test's name. Set HALITE_SEED to try other points."""
    return random.Random(request.node.name + os.environ.get("HALITE_SEED", ""))


@pytest.fixture
def tmp_path(tmp_path):
    """Removed at once, since these tests write many images."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def find_cold_blocks(blocks, owners):
    def pages(block):
        return [owners.get(page["address"]) for page in block["pages"]]

    others = [block["offset"] for block in blocks if not all(pages(block))]
    return [
        Block(block["number"], range(block["offset"], block["offset"] + block["stored_bytes"]))
        for block in blocks
        if all(owner and owner.page >= WORKING_PAGES for owner in pages(block))
        and all(abs(block["offset"] - other) > host.MIB for other in others)
    ]


@pytest.fixture(scope="session")
def specimens(tmp_path_factory, halite, halite_qemu):
    """specimens(accel) is the Specimen for an accelerator."""

    @functools.cache
    def make(accel):
        path = tmp_path_factory.mktemp("specimen") / "image"
        workload = dict(GUEST)
        config = Config(accel=accel, memory_mib=workload.pop("memory_mib"))
        with SyntheticVM(config, Workload(**workload)) as vm:
            owners = vm.boot().guest.layout()
            vm.save(path)
        blocks = json.loads(halite("inspect", "--json", "--blocks", path).stdout)["blocks"]
        return Specimen(accel, path, find_cold_blocks(blocks, owners))

    return make


@pytest.fixture
def specimen(request, specimens):
    """Under each accelerator if the test also takes `accel`, and otherwise under the best."""
    name = "accel" if "accel" in request.fixturenames else "best_accel"
    return specimens(request.getfixturevalue(name))


@pytest.fixture
def new_vm(make_vm, specimen):
    """new_vm(**properties of the halite object) gives a machine that fits the specimen."""

    def make(prefix=(), **properties):
        properties = {"record_ms": 0, "daemon_timeout_ms": FOREVER_MS, **properties}
        return make_vm(accel=specimen.accel, halite=properties, prefix=prefix, **GUEST)

    return make


@pytest.fixture(params=["qemu", "daemon"])
def engine(request):
    """The properties that put the restore engine in each of its places."""
    return {
        "daemon": request.getfixturevalue("halited").socket if request.param == "daemon" else ""
    }


@pytest.fixture
def assert_holds(new_vm):
    """assert_holds(image, vm): the image restores to exactly what the paused `vm` is."""

    def check(image, vm, **properties):
        with new_vm(**properties).restore(image, run=False) as copy:
            assert copy.digest() == vm.digest()
            copy.cont()
            copy.guest.check()
            return restore_info(copy)

    return check


@pytest.fixture
def target():
    """target(pid) gives a Target, which the test's end kills, frozen or orphaned as it may be."""
    with contextlib.ExitStack() as stack:
        yield lambda pid: stack.enter_context(contextlib.closing(Target(pid)))


@pytest.fixture
def disk(make_vm):
    """A FaultyDisk. It goes before the guests do, since a stalled request cannot be killed."""
    if problem := faulty_disk.missing():
        pytest.skip(f"needs {problem}")
    with faulty_disk.FaultyDisk() as mounted:
        yield mounted.mount()


@pytest.fixture
def image(specimen, tmp_path):
    """A copy of the specimen, which the test may change."""
    return shutil.copy(specimen.path, tmp_path / "image")


@pytest.fixture
def image_on_disk(disk, specimen):
    shutil.copy(specimen.path, disk.backing / "image")
    return disk.path / "image"
