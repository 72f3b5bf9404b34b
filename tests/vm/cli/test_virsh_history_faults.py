# SPDX-License-Identifier: LGPL-2.1-or-later
"""Commands on the catalogue that are killed, find the disk full, or run at the same time."""

import contextlib
import fcntl
import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from history_model import DISKS, Model

from workloads import host, libvirtd, preload

KILLER = Path(__file__).with_name("kill-at-step.c")
# The checkpoints that there are, and the command. Each takes another way through a chain.
SCENES = {
    "checkpoint": ("a", ["checkpoint", "{}", "--name=new", "--trace-ms=0"]),
    "restore": ("ab", ["restore", "--force", "{}@a"]),
    "restore-keeping": ("ab", ["restore", "{}@a"]),
    "delete-middle": ("abc", ["delete", "{}@b"]),
    "delete-newest": ("ab", ["delete", "{}@b"]),
    "delete-only": ("a", ["delete", "{}@a"]),
}
every_scene = pytest.mark.parametrize("scene", [name for name in SCENES if "keeping" not in name])
on_and_off = pytest.mark.parametrize("is_running", [True, False], ids=["running", "shut-off"])


@pytest.fixture
def model(new_domain, best_accel):
    return Model(new_domain(), best_accel)


def take_in(model, scene):
    """Find out which of the outcomes that are allowed a command has had."""
    listing = model.listing()
    names = [entry["name"] for entry in listing["checkpoints"]]
    if scene == "checkpoint" and "new" in names:
        model.checkpoints["new"] = model.instant()
    if scene.startswith("delete") and (doomed := SCENES[scene][1][-1][-1]) not in names:
        del model.checkpoints[doomed]
    if scene == "restore" and listing["current"] == "a":
        model.go_to("a")
    if scene == "restore-keeping" and listing["current"] == "a":
        model.checkpoints[names[-1]] = model.instant()
        model.go_to("a")


def play(model, scene, is_running, disturb):
    """disturb(*command) runs the scene's command. Whatever it did, the next one must clear up."""
    names, command = SCENES[scene]
    if is_running and not model.is_running:
        model.start()
    model.take(*names)
    outcome = disturb("halite", *(word.format(model.domain.name) for word in command))
    if not scene.startswith("restore"):
        model.check_next_boot()
    # libvirt may still be ending the copy that a killed restore has started on its overlays.
    if "halite-test-start" in model.virt.halite("prune", model.domain.name):
        host.wait_for(lambda: "test-start" not in model.virt.virsh("list"), "the test start to end")
        model.virt.halite("prune", model.domain.name)
    take_in(model, scene)
    model.check_domain()
    model.check_checkpoints()
    if "new" in model.checkpoints:
        model.restore("new")
    model.delete_all()
    return outcome


def kill_at(model, scene, is_running, step):
    def disturb(*command):
        done = model.virt.run(*preload.prefix(KILLER, STEP=step), *command, check=False)
        print(step, done.stderr)
        assert done.returncode == 0 or "killed after" in done.stderr
        return "killed after" in done.stderr

    return play(model, scene, is_running, disturb)


@pytest.mark.parametrize(
    ("scene", "step"),
    [
        ("checkpoint", "virDomainSnapshotCreateXML"),
        ("delete-middle", "virDomainBlockCopy"),
        ("restore", "virDomainManagedSave"),
        ("restore", "virDomainRestoreFlags"),
    ],
)
def test_killed_half_way(model, scene, step):
    assert kill_at(model, scene, True, step)


def kill_after(model, function, *arguments):
    done = model.virt.run(*preload.prefix(KILLER, STEP=function), "halite", *arguments, check=False)
    assert f"killed after {function}" in done.stderr


def test_a_merged_layer_reads_the_same_while_the_definition_lists_the_old_chain(model):
    """What the guest wrote before b, it has put back as it was at a."""
    model.write("vda", (1, 0, 64 << 10))
    model.checkpoint("a")
    model.write("vda", (2, 0, 128 << 10))
    model.checkpoint("b")
    model.write("vda", (1, 0, 64 << 10), (0, 64 << 10, 64 << 10))
    model.checkpoint("c")
    kill_after(model, "rename", "delete", model.at("b"))
    assert len(model.chains()["vda"]) == 4
    model.check_next_boot()


def test_a_killed_restore_is_undone_under_the_domains_new_name(model):
    model.take("a")
    kill_after(model, "virDomainDefineXML", "restore", model.at("a"))
    model.rename("renamed meanwhile")
    model.virt.halite("prune", model.domain.name)
    model.check_domain()
    model.check_checkpoints()


def test_an_interrupt_ends_a_long_merge(virt, model):
    model.take(*"abc")
    slow, began = virt.bin / "qemu-nbd", virt.directory / "began"
    go_on = began.with_name("go-on")
    slow.write_text(
        f"#!/bin/sh\ntouch {began}; until [ -e {go_on} ]; do sleep 0.01; done\n"
        f'exec {shutil.which("qemu-nbd")} "$@"\n'
    )
    slow.chmod(0o755)
    try:
        process = virt.spawn("halite", "delete", model.at("b"))
        host.wait_for(began.exists, "the merge to begin")
        os.kill(libvirtd.child_of(process), signal.SIGTERM)
        go_on.touch()
        assert "interrupted" in process.communicate(timeout=host.TIMEOUT_S)[0]
    finally:
        slow.unlink()
    del model.checkpoints["b"]
    model.check_domain()
    model.check_checkpoints()


@pytest.mark.slow
@on_and_off
@every_scene
def test_killed_at_every_step(new_domain, best_accel, scene, is_running):
    # A delete goes through the disks one by one, so a second would only repeat the steps.
    targets = ["vda"] if scene.startswith("delete") else DISKS
    model = Model(new_domain(), best_accel, targets=targets)
    last = next(step for step in itertools.count(1) if not kill_at(model, scene, is_running, step))
    assert last > 8


@pytest.mark.slow
def test_a_restore_without_force_is_killed_at_every_step(model):
    steps = itertools.count(1)
    assert next(step for step in steps if not kill_at(model, "restore-keeping", False, step)) > 8


@pytest.mark.slow
@every_scene
def test_killed_while_libvirt_is_at_work(model, scene):
    """Each kill comes later than the last, until the command is over first."""

    def kill_in(delay_s):
        def disturb(*command):
            with model.virt.spawn("setsid", *command) as process:
                group = libvirtd.child_of(process)
                time.sleep(delay_s)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)
                print(delay_s, process.communicate()[0])
            return process.returncode

        return disturb

    delays_s = (0.02 * 1.25**power for power in itertools.count())
    assert next(delay for delay in delays_s if play(model, scene, True, kill_in(delay)) == 0)


@pytest.fixture
def cramped(virt, new_domain, best_accel):
    """A model whose disks and catalogue share a small file system."""
    small = virt.directory / "catalogue"
    virt.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=48M,mode=755", "tmpfs", small)
    virt.run("install", "-d", "-o", virt.qemu_user, small / "disks")
    yield Model(new_domain(), best_accel, directory=small / "disks")
    virt.run("umount", "--lazy", small)


def fill(model, room_kib):
    filler = model.virt.inside(model.directory.with_name("filler"))
    free = os.statvfs(filler.parent)
    filler.write_bytes(bytes(max(free.f_bavail * free.f_frsize - (room_kib << 10), 0)))
    return filler


def with_room(model, scene, is_running, room_kib):
    def disturb(*command):
        filler = fill(model, room_kib)
        done = model.virt.run(*command, check=False)
        filler.unlink()
        print(room_kib, done.stderr)
        # Deleting is how to get room, so that much must work.
        assert not scene.startswith("delete") or "Deleted" in done.stdout
        return done.returncode

    return play(model, scene, is_running, disturb)


@pytest.mark.parametrize("scene", ["checkpoint", "delete-middle"])
def test_no_room_at_all(cramped, scene):
    assert with_room(cramped, scene, True, 0) == 1


def test_a_running_guest_is_not_committed_into_a_disk_that_has_no_room_to_grow(cramped, refused):
    cramped.checkpoint("a")
    cramped.start().write("vda", (1, 0, 3 << 20))
    filler = fill(cramped, 1024)
    refused("delete", cramped.at("a"), says="merging needs about 3")
    filler.unlink()
    cramped.halite("prune", cramped.domain.name)
    cramped.checkpoints.clear()
    cramped.delete_all()


@pytest.mark.slow
@on_and_off
@every_scene
def test_the_disk_fills_at_any_point(cramped, scene, is_running):
    rooms_kib = (0, 64, 200, 400, 520, 800, 1200, 4000)
    assert [with_room(cramped, scene, is_running, room) for room in rooms_kib][-1] == 0


def test_commands_at_the_same_time_take_turns(virt, model):
    model.start().take(*"abc")
    name = model.domain.name
    commands = [
        *(["checkpoint", name, f"--name={new}", "--trace-ms=0"] for new in "xy"),
        *(["delete", model.at(old)] for old in "abb"),
    ]
    processes = [virt.spawn("halite", *command) for command in commands]
    said = "".join(process.communicate()[0] for process in processes)
    assert sorted(process.returncode for process in processes) == [0, 0, 0, 0, 1], said
    assert "no checkpoint 'b'" in said

    names = [entry["name"] for entry in model.listing()["checkpoints"]]
    assert sorted(names) == ["c", "x", "y"]
    model.checkpoints = {name: model.checkpoints.get(name) or model.instant() for name in names}
    model.check_domain()
    model.check_checkpoints()
    model.check_all_by_restoring()
    model.delete_all()


def test_a_command_on_the_catalogue_waits_for_one_on_a_checkpoint_file(virt, model):
    """That one has only the domain's lock."""
    with virt.inside(f"/run/halite-{model.catalogue.name.replace('-', '')}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = virt.spawn("halite", "checkpoint", model.domain.name)
        assert "waiting for another command" in process.stdout.readline()
    assert "Checkpointed" in process.communicate()[0]
