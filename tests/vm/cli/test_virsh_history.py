# SPDX-License-Identifier: LGPL-2.1-or-later
"""The catalogue: checkpoint, list, restore, delete and prune, by name."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from history_model import Model

from workloads import host
from workloads.domains import disk_xml


@pytest.fixture
def model(new_domain, best_accel):
    return Model(new_domain(), best_accel)


def test_everyday_cycle(model, refused):
    name = model.start().domain.name
    model.work()
    model.checkpoint("é<'1>", "--description=two\nlines \x1b[2J")
    model.take("second")
    refused("checkpoint", name, "--name=second", says="already")
    refused("checkpoint", name, "--name=a b", says="without spaces")
    refused("restore", model.at("second"), says="--force")
    refused("delete", model.at("second"), model.at("absent"), says="no checkpoint 'absent'")
    model.restore("é<'1>")
    model.take("third")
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
    model.start().take(*"abcd")
    if not is_running:
        model.stop()
    for name, depth in (("b", 4), ("d", 3), ("a", 3)):
        model.delete(name)
        assert [len(chain) for chain in model.chains().values()] == [depth, depth]
        model.check_domain()
        model.check_checkpoints()
        model.work()
    model.check_all_by_restoring()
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

    def push():
        # A disk that was left out would be this host's.
        if whole := [name for name, then in model.checkpoints.items() if len(then.disks) == 2]:
            model.push(model.random.choice(whole))

    weights = {checkpoint: 24, restore: 10, delete: 8, push: 4, prune: 1, power: 3, rename: 2}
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


@pytest.mark.slow
def test_random_history(new_domain, best_accel, make_libvirtd):
    seed = int(os.environ.get("HALITE_SEED", 1))
    model = Model(new_domain(), best_accel, seed).start()
    random_history(model, 300)
    with make_libvirtd() as far:
        model.check_pushed(far)


@pytest.mark.slow
def test_a_hundred_checkpoints_in_a_row(virt, save_format, model):
    model.start().take(*(f"c{number}" for number in range(100)))
    virt.start_libvirtd({"save_image_format": save_format})
    model.check_domain()
    model.check_checkpoints()
    for name in ("c0", "c20", "c21", "c50", "c99"):
        model.restore(name)
    model.prune(30)
    model.check_checkpoints()
    model.delete_all()


@pytest.mark.parametrize(
    "is_running", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["running", "shut-off"]
)
def test_a_long_chain_is_shortened(model, is_running):
    top = model.domain.disk()
    for number in range(21):
        below, top = top, top.with_name(f"layer{number}")
        host.run("qemu-img", "create", "-f", "qcow2", "-b", below, "-F", "qcow2", top)
        host.run("qemu-io", "-c", f"write -P {number + 1} {number}k 1k", top)
        model.disks["vda"][number << 10 : number + 1 << 10] = bytes([number + 1]) * 1024
    model.virt.define(model.domain.definition().replace("system.qcow2", top.name))
    before = model.files()
    (model.start() if is_running else model).take("a")
    model.check_domain()
    model.restore("a")
    model.delete("a")
    model.check_domain()
    assert model.files() >= before


def test_renamed_and_undefined_domains_keep_their_checkpoints(virt, model, refused):
    model.start().take("a")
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


@pytest.mark.slow
def test_a_disk_that_is_left_out_keeps_its_data(model, refused):
    model.start().work()
    refused("checkpoint", model.domain.name, "--skip-disk=vdz", says="no disk 'vdz'")
    model.checkpoint("a", skipped=["vdb"])
    assert len(model.chains()["vdb"]) == 1
    model.take("b")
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


@pytest.mark.slow
def test_a_merge_does_not_hide_that_a_frozen_layer_was_written(model, refused):
    model.take(*"abc")
    middle = model.listing()["checkpoints"][1]["disks"][0]["layers"][0]
    host.run("qemu-io", "-c", "write -P 7 3M 1k", middle)
    refused("restore", model.at("c"), says="since the checkpoint")
    model.delete("b")
    refused("restore", model.at("c"), says="since the checkpoint")
    model.restore("a")


@pytest.mark.slow
def test_a_disk_that_has_grown(model):
    model.start().take("a", "b")
    model.domain.virsh("blockresize", "vda", "6M")
    model.disks["vda"] += bytes(2 << 20)
    model.take("c", "d")
    model.delete("b", "c")
    model.check_checkpoints()
    model.stop()
    model.delete_all()


@pytest.mark.slow
def test_a_checkpoint_stores_only_the_memory_that_has_changed(model):
    def image(name):
        report = json.loads(model.halite("inspect", "--json", model.entry(name)["file"]))
        return report["image_bytes"], len(report["ancestors"])

    model.start().take("first", "second")
    whole, _ = image("first")
    # Without the guest's check, which would put all of memory in the order, to be stored again.
    model.halite("restore", "--force", model.at("first"))
    model.go_to("first")
    model.checkpoint("restored")
    model.stop()
    model.take("off").start().checkpoint("restarted")
    for name in ("second", "restored", "restarted"):
        size, ancestors = image(name)
        assert size < whole / 2 and ancestors, name

    flat = model.virt.directory / "flat.sav"
    model.halite("convert", "--force", model.at("second"), flat)
    assert not json.loads(model.halite("inspect", "--json", flat))["ancestors"]
    model.halite("adopt", "--name=flat", flat)
    model.checkpoints["flat"] = model.checkpoints["second"]
    model.restore("flat")
    model.delete("flat")
    flat.unlink()

    # What the others borrow outlives it.
    fd_server = Path(model.entry("first")["file"])
    model.delete("first")
    assert fd_server.exists()
    model.check_checkpoints()
    model.check_all_by_restoring()
    model.delete_all()


def test_memory_that_only_deleted_checkpoints_needed_is_freed(model):
    def stored():
        return sum(path.stat().st_size for path in (model.catalogue / "memory").iterdir())

    model.start().checkpoint("old")
    whole = stored()
    model.accesses = model.domain.guest.touch(300)
    model.checkpoint("new")
    assert stored() > 1.3 * whole
    model.delete("old")
    assert stored() < 1.15 * whole
    model.restore("new")


@pytest.mark.slow
def test_a_damaged_parent_is_not_built_on(virt, model, refused):
    model.start().take("a")
    Path(model.entry("a")["file"]).write_bytes(b"")
    done = virt.run("halite", "checkpoint", model.domain.name, "--name=b", "--trace-ms=0")
    assert "all of memory is stored" in done.stderr
    model.checkpoints["b"] = model.instant()
    refused("restore", "--force", model.at("a"), says="not a libvirt save file")
    model.delete("a")
    model.restore("b")


@pytest.mark.slow
def test_disks_that_went_through_tar_are_accepted(virt, model):
    model.take("a", "b")
    virt.run("sh", "-ec", 'cd "$0"; tar cf ../all.tar *; rm *; tar xf ../all.tar', model.directory)
    model.restore("b")
    model.delete("a")
    model.restore("b")
    model.delete_all()


def test_what_another_domain_uses_is_never_deleted_or_written(virt, model, new_domain):
    """The other domain's disk has a name like those that virt-clone derives from ours."""
    model.take(*"abc")
    shared = Path(model.entry("b")["disks"][0]["layers"][0])
    other = new_domain()
    overlay = other.directory / shared.name
    alike = shared.with_stem(f"{shared.stem}-clone")
    host.run("qemu-img", "create", "-f", "qcow2", "-b", shared, "-F", "qcow2", overlay)
    host.run("qemu-img", "create", "-f", "qcow2", alike, "1M")
    other.define("tcg", devices=disk_xml(overlay) + disk_xml(alike, "vdb"))
    theirs = [alike, *map(Path, model.entry("b")["disks"][0]["layers"])]
    before = [(path.stat().st_mtime_ns, path.read_bytes()) for path in theirs]

    assert f"the domain '{other.name}' uses it" in model.start().delete(*"abc")
    model.check_domain()
    assert [(path.stat().st_mtime_ns, path.read_bytes()) for path in theirs] == before

    other.remove()
    model.halite("prune", model.domain.name)
    alike.unlink()
    model.delete_all()


@pytest.mark.slow
def test_layers_that_some_other_qemu_has_open_stay_as_they_are(virt, model):
    top = model.take(*"abc").chains()["vda"][0][0]
    before = model.entry("c")["disks"][0]["layers"]
    with subprocess.Popen(
        ["qemu-io", "-r", top], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as io:
        io.stdout.read(1)
        assert "a QEMU has" in model.delete("b")
    assert model.entry("c")["disks"][0]["layers"] == before
    model.halite("prune", model.domain.name)
    assert len(model.entry("c")["disks"][0]["layers"]) == 2
    model.check_checkpoints()


@pytest.mark.slow
def test_a_transient_domain_says_so_when_it_comes_back(model):
    model.start().domain.virsh("undefine")
    model.take(*"abc")
    model.halite("delete", model.at("b"))
    model.stop()
    assert "is transient" in model.restore("c")


@pytest.mark.slow
def test_internal_snapshots_and_checkpoints_do_not_break_each_other(model, refused):
    model.take("a", "b")
    model.domain.virsh("snapshot-create-as", "inside")
    snapshot = model.instant()
    model.work()
    refused("checkpoint", model.domain.name, says="internal snapshot 'inside'")
    refused("checkpoint", model.domain.name, "file", says="internal snapshot 'inside'")
    refused("restore", model.at("a"), says="internal snapshot 'inside'")
    assert "the snapshot 'inside'" in model.delete("b")
    model.domain.virsh("snapshot-revert", "inside")
    model.disks = {target: bytearray(data) for target, data in snapshot.disks.items()}
    model.check_domain()
    model.domain.virsh("snapshot-delete", "inside")
    model.restore("a")
    model.delete_all()


@pytest.mark.slow
def test_a_saved_domain_keeps_the_disks_that_its_save_names(virt, model, refused):
    model.start().take("a", "b")
    saved = virt.directory / "plain.sav"
    model.domain.virsh("save", saved)
    refused("checkpoint", model.domain.name, says="saved to a file")
    refused("restore", model.at("a"), says="saved to a file")
    assert "has been saved" in model.delete("b")
    virt.virsh("restore", saved)
    model.check_domain()
    model.delete_all()


@pytest.mark.slow
def test_checkpoint_files_keep_their_disks_until_they_are_adopted(virt, model, refused):
    kept, moved = (virt.directory / f"{name}.sav" for name in ("kept", "moved"))
    model.start().take("a")
    for path in (kept, moved):
        model.halite("checkpoint", model.domain.name, path, "--trace-ms=0")
        model.checkpoints[path.stem] = model.instant()
        model.work()
    model.take("b").delete("a", "b")
    model.halite("adopt", kept, "--name=kept")
    refused("adopt", model.entry("kept")["file"], says="in the catalogue already")
    model.halite("adopt", moved, "--name=moved", "--move")
    assert not moved.exists() and model.entry("moved")["parent"] == "kept"
    model.check_all_by_restoring()

    instant = model.checkpoints["kept"]
    model.delete("kept")
    model.halite("adopt", kept, "--name=again", "--move")
    model.checkpoints["again"] = instant
    model.restore("again")
    model.delete_all()


@pytest.mark.slow
def test_a_catalogue_that_has_lost_its_record_is_left_alone(model, refused):
    model.start().take("a")
    record = model.catalogue / "catalogue.json"
    text = record.read_text()
    record.write_text(text[: len(text) // 2])
    refused("prune", model.domain.name, says="cut short")
    record.unlink()
    refused("prune", model.domain.name, says="put that back")
    record.write_text(text)
    model.restore("a")
