# SPDX-License-Identifier: LGPL-2.1-or-later
"""The catalogue: checkpoint, list, restore, delete and prune, by name."""

import json
import os
import re

import pytest
from history_model import Model

from workloads import host


@pytest.fixture
def model(new_domain, best_accel):
    return Model(new_domain(), best_accel)


def take(model, *names):
    for name in names:
        model.work()
        model.checkpoint(name)
    model.work()


def test_everyday_cycle(model, refused):
    name = model.start().domain.name
    model.work()
    model.checkpoint("é<'1>", "--description=two\nlines \x1b[2J")
    take(model, "second")
    refused("checkpoint", name, "--name=second", says="already")
    refused("checkpoint", name, "--name=a b", says="without spaces")
    refused("restore", model.at("second"), says="--force")
    refused("delete", model.at("second"), model.at("absent"), says="no checkpoint 'absent'")
    model.restore("é<'1>")
    take(model, "third")
    model.check_checkpoints()

    listing = model.listing()
    assert listing["current"] == "third"
    assert [entry["parent"] for entry in listing["checkpoints"]] == [None, "é<'1>", "é<'1>"]
    lines = model.halite("list").splitlines()
    assert [line[:11].rstrip() for line in lines[2:]] == ["  é<'1>", "  |- second", "* third"]
    assert lines[2].endswith(r"two\x0alines \x1b[2J")

    promised = listing["checkpoints"][1]["frees_bytes"]
    assert json.loads(model.halite("delete", "--json", "--dry-run", model.at("second")))["deleted"]
    result = json.loads(model.halite("delete", "--json", model.at("second")))
    assert result["freed_bytes"] == pytest.approx(promised, abs=16 << 10) and promised > 256 << 10
    del model.checkpoints["second"]
    model.check_checkpoints()
    model.delete_all()


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "shut-off"])
def test_deleting_merges_layers_and_keeps_the_others_exact(model, is_running):
    take(model.start(), *"abcd")
    if not is_running:
        model.stop()
    for name, depth in (("b", 4), ("d", 3), ("a", 3)):
        model.delete(name)
        assert [len(chain) for chain in model.chains().values()] == [depth, depth]
        model.check_domain()
        model.check_checkpoints()
        model.work()
    model.restore("c")
    if not is_running:
        model.stop()
    model.delete_all()


def random_history(model, steps):
    names = (f"c{number}" for number in range(steps))

    def power():
        model.stop() if model.is_running else model.start()

    def rename():
        if model.is_running:
            model.stop()
        model.rename(f"{model.domain.directory.name} {model.random.randrange(10**6)}")

    def checkpoint():
        model.checkpoint(next(names), skipped=model.random.choice([(), (), (), ["vdb"]]))

    def restore():
        model.restore(model.random.choice(list(model.checkpoints)))

    def delete():
        model.delete(model.random.choice(list(model.checkpoints)))

    def prune():
        model.prune(model.random.randint(1, len(model.checkpoints)))

    weights = {checkpoint: 24, restore: 10, delete: 8, prune: 1, power: 3, rename: 2}
    for step in range(steps):
        (action,) = model.random.choices(list(weights), list(weights.values()))
        action = action if model.checkpoints else checkpoint
        print(step, action.__name__, "running" if model.is_running else "shut off")
        model.work()
        action()
        if action in (delete, prune):
            model.check_domain()
            model.check_checkpoints()
    model.check_all_by_restoring()
    model.check_checkpoints()
    model.delete_all()


@pytest.mark.parametrize("steps", [14, pytest.param(300, marks=pytest.mark.slow)])
def test_random_history(new_domain, best_accel, steps):
    seed = int(os.environ.get("HALITE_SEED", 1))
    random_history(Model(new_domain(), best_accel, seed).start(), steps)


@pytest.mark.slow
def test_a_hundred_checkpoints_in_a_row(virt, save_format, model):
    take(model.start(), *(f"c{number}" for number in range(100)))
    virt.start_libvirtd({"save_image_format": save_format})
    model.check_domain()
    model.check_checkpoints()
    for name in ("c0", "c20", "c21", "c50", "c99"):
        model.restore(name)
    model.prune(30)
    model.check_checkpoints()
    model.delete_all()


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "shut-off"])
def test_a_long_chain_is_shortened(model, is_running):
    top = model.domain.disk()
    for number in range(21):
        below, top = top, top.with_name(f"layer{number}")
        host.run("qemu-img", "create", "-f", "qcow2", "-b", below, "-F", "qcow2", top)
        host.run("qemu-io", "-c", f"write -P {number + 1} {number}k 1k", top)
        model.disks["vda"][number << 10 : number + 1 << 10] = bytes([number + 1]) * 1024
    model.virt.define(model.domain.definition().replace("system.qcow2", top.name))
    before = model.files()
    take(model.start() if is_running else model, "a")
    model.check_domain()
    model.restore("a")
    model.delete("a")
    model.check_domain()
    assert model.files() >= before


def test_renamed_and_undefined_domains_keep_their_checkpoints(virt, model, refused):
    take(model.start(), "a")
    model.stop()
    old = model.at("a")
    model.rename("new <&> name")
    refused("restore", old, says="no domain")
    model.restore("a")
    model.stop()
    model.domain.virsh("undefine")
    assert model.listing()["state"] == "undefined"
    assert "has been defined" in model.restore("a")
    model.check_checkpoints()
    model.delete_all()


def test_a_disk_that_is_left_out_keeps_its_data(model, refused):
    model.start().work()
    refused("checkpoint", model.domain.name, "--skip-disk=vdz", says="no disk 'vdz'")
    model.checkpoint("a", skipped=["vdb"])
    assert len(model.chains()["vdb"]) == 1
    take(model, "b")
    model.restore("a")
    model.work()
    model.check_checkpoints()

    # Nothing says where that disk is now, and where it was is frozen.
    definition = model.domain.definition()
    model.stop()
    model.domain.virsh("undefine")
    refused("restore", model.at("a"), says="frozen since")
    model.virt.define(definition)
    model.restore("b")
    model.delete_all()


def test_prune_by_pattern_spares_other_names(model):
    name = model.domain.name
    model.checkpoint("mine")
    names = [json.loads(model.halite("checkpoint", name, "--json"))["name"] for _ in range(3)]
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\dZ", name) for name in names)
    assert "No checkpoint" in model.halite("prune", name)
    for options, left in ((["--dry-run"], names), ([], names[2:])):
        said = model.halite("prune", f"{name}@*T*Z*", "--keep-last=1", "--json", *options)
        assert json.loads(said)["deleted"] == names[:2]
        assert [entry["name"] for entry in model.listing()["checkpoints"]] == ["mine", *left]


def test_a_merge_does_not_hide_that_a_frozen_layer_was_written(model, refused):
    take(model, *"abc")
    middle = model.listing()["checkpoints"][1]["disks"][0]["layers"][0]
    host.run("qemu-io", "-c", "write -P 7 3M 1k", middle)
    refused("restore", model.at("c"), says="since the checkpoint")
    model.delete("b")
    refused("restore", model.at("c"), says="since the checkpoint")
    model.restore("a")


def test_a_disk_that_has_grown(model):
    take(model.start(), "a", "b")
    model.domain.virsh("blockresize", "vda", "6M")
    model.disks["vda"] += bytes(2 << 20)
    take(model, "c", "d")
    model.delete("b", "c")
    model.check_checkpoints()
    model.stop()
    model.delete_all()
