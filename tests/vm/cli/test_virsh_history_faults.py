# SPDX-License-Identifier: LGPL-2.1-or-later
"""Commands on the catalogue that are killed, find the disk full, or run at the same time."""

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path

import pytest
from history_model import Model

from workloads import libvirtd, preload

KILLER = Path(__file__).with_name("kill-at-step.c")
# The checkpoints that there are, and the command. Each takes another way through a chain.
SCENES = {
    "checkpoint": ("a", ["checkpoint", "{}", "--name=new", "--trace-ms=0"]),
    "restore": ("ab", ["restore", "--force", "{}@a"]),
    "delete-middle": ("abc", ["delete", "{}@b"]),
    "delete-newest": ("ab", ["delete", "{}@b"]),
    "delete-only": ("a", ["delete", "{}@a"]),
}
every_scene = pytest.mark.parametrize("scene", SCENES)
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
    if scene == "restore" and listing["state"] == "shut off":
        model.accesses = None  # As --force allows.


def play(model, scene, is_running, disturb):
    """disturb(*command) runs the scene's command. Whatever it did, the next one must clear up."""
    names, command = SCENES[scene]
    if is_running and not model.is_running:
        model.start()
    model.take(*names)
    outcome = disturb("halite", *(word.format(model.domain.name) for word in command))
    model.virt.halite("prune", model.domain.name)
    take_in(model, scene)
    model.check_domain()
    if scene == "restore":
        remove_doubtful_layers(model)
    model.check_checkpoints()
    if model.checkpoints:
        model.restore(list(model.checkpoints)[-1])
    model.delete_all()
    return outcome


def remove_doubtful_layers(model):
    """Killed as it powered the guest off, a restore keeps that guest's last writes."""
    for line in model.halite("prune", model.domain.name).splitlines():
        if "has the last writes" in line:
            Path(line.split(" stays,")[0]).unlink(missing_ok=True)
    model.halite("prune", model.domain.name)


def kill_at(model, scene, is_running, step):
    def disturb(*command):
        done = model.virt.run(*preload.prefix(KILLER, STEP=step), *command, check=False)
        print(step, done.stderr)
        assert done.returncode == 0 or "killed after" in done.stderr
        return "killed after" in done.stderr

    return play(model, scene, is_running, disturb)


@pytest.mark.parametrize(("scene", "step"), [("checkpoint", 12), ("delete-middle", 12)])
def test_killed_half_way(model, scene, step):
    assert kill_at(model, scene, True, step)


@pytest.mark.slow
@on_and_off
@every_scene
def test_killed_at_every_step(model, scene, is_running):
    last = next(step for step in itertools.count(1) if not kill_at(model, scene, is_running, step))
    assert last > 8


@pytest.mark.slow
@every_scene
def test_killed_while_libvirt_is_at_work(model, scene):
    """Each kill comes later than the last, until the command is over first."""

    def kill_after(delay_s):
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
    assert next(delay for delay in delays_s if play(model, scene, True, kill_after(delay)) == 0)


@pytest.fixture
def cramped(virt, new_domain, best_accel):
    """A model whose disks and catalogue share a small file system."""
    small = virt.directory / "catalogue"
    virt.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=48M,mode=755", "tmpfs", small)
    virt.run("install", "-d", "-o", virt.qemu_user, small / "disks")
    yield Model(new_domain(), best_accel, directory=small / "disks")
    virt.run("umount", "--lazy", small)


def with_room(model, scene, is_running, room_kib):
    def disturb(*command):
        filler = model.virt.inside(model.directory.with_name("filler"))
        free = os.statvfs(filler.parent)
        filler.write_bytes(bytes(max(free.f_bavail * free.f_frsize - (room_kib << 10), 0)))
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
