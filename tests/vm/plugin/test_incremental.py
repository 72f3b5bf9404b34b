# SPDX-License-Identifier: LGPL-2.1-or-later
"""Images that store only what differs from their ancestors, saved and restored by QEMU."""

import os
import signal

import pytest
from steps import HELD_RESTORE, SMALL, restores_to, runs_on

from workloads import host, lineage
from workloads.qmp import QmpError

GUEST = {**SMALL, "idle": True}


@pytest.fixture
def history(make_vm, tmp_path):
    """The last of four images, between which the guest wrote, and the digest of its memory."""
    parent = None
    with make_vm(**GUEST).boot() as vm:
        for number in range(4):
            vm.guest.touch(200)
            vm.stop()
            digest, image = vm.digest(), tmp_path / f"image-{number}"
            lineage.begin_save(vm, image, parent, trace_ms=100)
            vm.cont()
            vm.guest.touch(20)
            assert ("borrowed-bytes" in vm.wait_save()) == bool(parent)
            parent = image
        runs_on(vm)
    assert image.stat().st_size < (tmp_path / "image-0").stat().st_size / 3
    return image, digest


def test_each_route_is_exact(make_vm, history, halited, halite, tmp_path):
    image, digest = history
    for options, expected in (
        ({"daemon": halited.socket}, ("lazy", "daemon")),
        ({"verify": True}, ("lazy", "qemu")),
        ({"restore": "eager"}, ("eager", "qemu")),
    ):
        with lineage.serving(image), make_vm(halite=options, **GUEST) as copy:
            info = restores_to(copy, image, digest)
            assert (info["mode"], info["engine"]) == expected

    halite("verify", image)
    (flat := tmp_path / "elsewhere" / "flat").parent.mkdir()
    halite("convert", image, flat)
    restores_to(make_vm(**GUEST), flat, digest, via="pipe")


def test_a_restored_guest_that_has_not_run_adds_no_memory(make_vm, history, tmp_path):
    image, digest = history
    with lineage.serving(image):
        vm = make_vm(halite=HELD_RESTORE, **GUEST).restore(image, run=False)
    lineage.save(vm, again := tmp_path / "again", image)
    assert again.stat().st_size < (tmp_path / "image-0").stat().st_size / 20
    with lineage.serving(again):
        restores_to(make_vm(**GUEST), again, digest)


def test_qemu_takes_over_when_the_files_and_the_worker_are_gone(make_vm, history, halited):
    image, digest = history
    with lineage.serving(image):
        vm = make_vm(halite={**HELD_RESTORE, "daemon": halited.socket}, **GUEST)
        vm.restore(image, run=False)
    for path in image.parent.glob("image-*"):
        path.unlink()
    os.kill(vm.query()["restore"]["worker-pid"], signal.SIGKILL)
    assert vm.digest() == digest
    assert vm.query()["restore"]["engine"] == "qemu"


def test_without_its_ancestors_the_remedy_is_named(make_vm, history, halite, tmp_path):
    image, _ = history
    for options, via in (({}, "fd"), ({"restore": "eager"}, "fd"), ({}, "pipe")):
        with pytest.raises(Exception, match=r"incremental.*'halite convert'"):
            make_vm(halite=options, **GUEST).restore(image, via)

    missing = lineage.image_id(tmp_path / "image-0").hex()
    (tmp_path / "image-0").unlink()
    with lineage.serving(image), pytest.raises(Exception, match=f"{missing} is missing"):
        make_vm(**GUEST).restore(image)
    for command in (["verify", image], ["convert", image, tmp_path / "flat"]):
        assert missing in halite(*command, check=False).stderr
    assert not (tmp_path / "flat").exists()


def test_a_bad_parent_fails_the_save_and_not_the_guest(make_vm, tmp_path):
    vm = make_vm(**GUEST).boot()
    with pytest.raises(QmpError, match="needs 'hashes'"):
        vm.qmp("halite-save", uri=f"file:{tmp_path / 'image'}", parent="parent")
    (tmp_path / "text").write_bytes(b"x" * host.MIB)
    lineage.begin_save(vm, tmp_path / "image", tmp_path / "text")
    assert "the parent: not a Halite image" in vm.wait_save(check=False)["cause"]
    assert not (tmp_path / "image").exists()
    runs_on(vm)
