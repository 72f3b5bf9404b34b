# SPDX-License-Identifier: LGPL-2.1-or-later
"""An upgrade leaves old QEMUs and an old halited running, and each works with the other's new."""

import subprocess

import pytest
from specimen import GUEST, HELD_OPEN, WORKING_PAGES, assert_runs_on, restore_info

from workloads import clones, host
from workloads.halited import Halited

RELEASE = "8205515"


def released(program, *build_options):
    """Builds a program of the release, in the cache."""
    tree = host.CACHE / f"release-{RELEASE}"
    path = tree / "build/bin" / program
    if not path.exists():
        archive = subprocess.run(["git", "archive", RELEASE], cwd=host.ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs commit {RELEASE} in git's history")
        tree.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
        subprocess.run([tree / "scripts/build", *build_options], check=True)
    return path


def assert_serves(halited, make_vm, accel, image, **qemu):
    def new(**properties):
        properties = {"daemon": halited.socket, "daemon_timeout_ms": 60_000, **properties}
        return make_vm(accel=accel, halite=properties, **qemu, **GUEST)

    with new().boot() as source:
        source.save(image)

    # Every command of the protocol: it records, is told to stop, and is hurried by a writer.
    vm = new(**HELD_OPEN, record_ms=100).restore(image)
    vm.guest.touch(WORKING_PAGES)
    host.wait_for(lambda: not restore_info(vm)["recording"], "recording to end")
    assert restore_info(vm)["leased"]
    assert new().restore(image).wait_restore()["engine"] == "daemon"
    image.write_bytes(b"")
    info = vm.wait_restore()
    assert (info["engine"], info["installed-blocks"]) == ("daemon", info["blocks"])
    assert info["faults"]
    assert_runs_on(vm)


def test_released_halited_serves_this_qemu(make_vm, best_accel, tmp_path):
    with Halited(program=released("halited", "--no-qemu")) as halited:
        assert_serves(halited, make_vm, best_accel, tmp_path / "image")
        # It has no templates, so a clone is restored as any guest is.
        options = {"halite": {"daemon": halited.socket, "daemon_timeout_ms": 60_000}, **GUEST}
        make_vm(**options).boot().save(tmp_path / "template")
        clone = clones.start(make_vm(**options), tmp_path / "template")
        assert "restart it" in clone.wait_restore()["reason"]
        assert_runs_on(clone)


@pytest.mark.slow
def test_this_halited_serves_a_released_qemu(halited, make_vm, best_accel, tmp_path):
    qemu = released(host.HALITE_QEMU.name)
    assert_serves(halited, make_vm, best_accel, tmp_path / "image", qemu=qemu)
