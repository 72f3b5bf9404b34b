# SPDX-License-Identifier: LGPL-2.1-or-later
"""A delete changes nothing that anything else lies on, and works in all ordinary states."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from history_model import Model
from virsh_steps import read_disk, write_disk

from workloads import host
from workloads.domains import SyntheticDomain


@pytest.fixture
def model(new_domain, best_accel):
    return Model(new_domain(), best_accel, targets=["vda"])


@pytest.fixture
def elsewhere(new_domain):
    return new_domain().directory


def frozen(model, name):
    return Path(model.entry(name)["disks"][0]["layers"][0])


def overlay_on(layer, directory):
    overlay = directory / f"on-{layer.name}"
    host.run("qemu-img", "create", "-u", "-f", "qcow2", "-b", layer, "-F", "qcow2", overlay, "4M")
    return overlay


def reads_or_fails(model, overlay):
    flat = model.virt.directory / "flat"
    done = model.virt.run("qemu-img", "convert", "-U", overlay, flat, check=False)
    return None if done.returncode else flat.read_bytes()


@pytest.mark.parametrize("name", ["a", "b"], ids=["first-disk", "overlay"])
def test_a_saved_ephemeral_clone_keeps_its_disk(virt, model, elsewhere, name):
    model.start().take("a", "b")
    options = ("--ephemeral", "--json", f"--overlay-dir={elsewhere}")
    (made,) = json.loads(
        virt.halite("clone", "--allow-duplicate-identity", *options, model.at(name), "saved")
    )["clones"]
    clone = SyntheticDomain(virt, "saved")
    overlay, then = clone.disk(), model.checkpoints[name]
    clone.virsh("save", elsewhere / "clone.sav")
    assert str(overlay) in made["files"]

    assert f"backing file of {overlay}" in model.delete("a", "b")
    model.check_domain()
    virt.virsh("restore", elsewhere / "clone.sav")
    assert model.reads(clone.disk()) == then.disks["vda"]
    clone.remove()
    overlay.unlink()
    model.halite("prune", model.domain.name)
    model.delete_all()


def test_a_saved_clones_overlay_counts_while_its_file_system_is_not_mounted(
    virt, model, new_domain, elsewhere
):
    model.start().take("a")
    store = new_domain().directory
    virt.run("mount", "--bind", store, elsewhere)
    virt.halite(
        "clone",
        "--allow-duplicate-identity",
        "--ephemeral",
        f"--overlay-dir={elsewhere}",
        model.at("a"),
        "away",
    )
    virt.virsh("save", "away", store / "clone.sav")
    host.wait_for(lambda: not list(virt.directory.glob("catalogue/clones/*")), "the watcher")
    virt.run("umount", elsewhere)
    then = model.checkpoints["a"]
    assert "is not mounted" in model.delete("a")
    (overlay,) = store.glob("*.qcow2")
    assert model.reads(overlay) == then.disks["vda"]


@pytest.mark.parametrize("is_active", [True, False], ids=["active", "inactive"])
def test_an_overlay_in_a_pool_keeps_its_backing_file(virt, model, elsewhere, is_active):
    virt.virsh("pool-define-as", elsewhere.name, "dir", "--target", elsewhere)
    if is_active:
        virt.virsh("pool-start", elsewhere.name)
    model.take("a", "b")
    overlays = {name: overlay_on(frozen(model, name), elsewhere) for name in "ab"}
    then = dict(model.checkpoints)
    assert "is the backing file of" in model.delete("a", "b")
    for name, overlay in overlays.items():
        assert model.reads(overlay) == then[name].disks["vda"]
        overlay.unlink()
    model.halite("prune", model.domain.name)
    model.delete_all()


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "shut-off"])
def test_an_unseen_overlay_on_a_clones_layer_never_reads_other_data(
    virt, model, new_domain, elsewhere, is_running
):
    model.start().take("template")
    clone = new_domain()
    virt.halite("clone", "--allow-duplicate-identity", model.at("template"), clone.name)
    write_disk(clone, 1)
    layer = clone.disk()
    clone.halite("checkpoint", "--name=c", "--trace-ms=0")
    overlay = overlay_on(layer, elsewhere)
    then = model.reads(overlay)
    write_disk(clone, 2)
    if not is_running:
        clone.virsh("destroy")
    virt.halite("delete", f"{clone.name}@c")
    assert reads_or_fails(model, overlay) in (None, then)
    assert read_disk(clone) == 2
    assert not (virt.directory / "catalogue" / clone.virsh("domuuid")).exists()


def test_an_unseen_overlay_on_a_pulled_disk_never_reads_other_data(model, far, elsewhere):
    model.take("a").push("a")
    far.halite("restore", f"{model.remote}/{model.at('a')}")
    listing = json.loads(far.halite("list", "--json"))["domains"][0]
    overlay = overlay_on(Path(listing["checkpoints"][0]["disks"][0]["layers"][0]), elsewhere)
    there = SyntheticDomain(far, model.domain.name)
    host.run("qemu-io", "-c", "write -P 9 0 4M", there.disk())
    far.halite("delete", model.at("a"))
    assert reads_or_fails(model, overlay) in (None, model.checkpoints["a"].disks["vda"])
    assert read_disk(there) == 9


def test_an_unseen_overlay_never_reads_other_data_after_a_commit_that_failed(
    virt, model, elsewhere
):
    model.take("a", "b")
    overlay, then = overlay_on(frozen(model, "b"), elsewhere), model.checkpoints["b"]
    model.write("vda", (9, 0, 4 << 20))
    failing = virt.bin / "qemu-img"
    failing.write_text('#!/bin/sh\n/usr/bin/qemu-img "$@" && [ "$1" != commit ]\n')
    failing.chmod(0o755)
    try:
        assert virt.run("halite", "delete", model.at("a"), model.at("b"), check=False).returncode
    finally:
        failing.unlink()
    assert reads_or_fails(model, overlay) in (None, then.disks["vda"])
    model.check_domain()


@pytest.mark.parametrize("how", ["restored", "cloned"])
def test_a_guest_that_has_never_been_resumed(virt, model, new_domain, how):
    model.start().take(*"abc")
    if how == "cloned":
        domain = new_domain()
        virt.halite("clone", "--paused", model.at("c"), domain.name)
        domain.halite("checkpoint", "--name=own")
        virt.halite("restore", "--force", f"{domain.name}@own")
        model.halite("delete", f"{domain.name}@own")
        assert domain.state() == "paused"
        assert model.reads(domain.disk()) == model.checkpoints["c"].disks["vda"]
        return
    for name in "bca":
        model.halite("restore", "--force", "--paused", model.at("c" if name != "a" else name))
        model.go_to("c" if name != "a" else name)
        model.delete(name)
        assert model.domain.state() == "paused"
    model.domain.virsh("resume")
    model.delete_all()


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "shut-off"])
def test_a_volume_is_a_volume_again_after_the_last_delete(virt, new_domain, best_accel, is_running):
    domain = new_domain()
    pool = domain.directory.name
    virt.virsh("pool-create-as", pool, "dir", "--target", domain.directory)
    virt.virsh("vol-create-as", pool, "root", "4M", "--format=qcow2")
    devices = (
        f"<disk type='volume'><driver name='qemu' type='qcow2'/><source pool='{pool}' "
        "volume='root'/><target dev='vda' bus='virtio'/></disk>"
    )
    domain.define(best_accel, devices=devices).enable()

    def source():
        disk = ElementTree.fromstring(domain.definition()).find("devices/disk")
        return disk.get("type"), disk.find("source").attrib

    before = source()
    if is_running:
        domain.start()
    for name in "ab":
        domain.halite("checkpoint", f"--name={name}", "--trace-ms=0")
    virt.halite("restore", "--force", f"{domain.name}@b")
    for name in "ab":
        virt.halite("delete", f"{domain.name}@{name}")
    assert source() == before
    assert not list(domain.directory.glob("*.halite-*"))
    if not is_running:
        domain.start()


@pytest.mark.parametrize("moved", ["all", "first"])
def test_overlays_that_a_move_has_stranded_are_named(virt, model, elsewhere, moved):
    model.take("a")
    (top, _), (first, _) = model.chains()["vda"]
    old = model.domain.definition()
    new_first = first.rename(elsewhere / first.name)
    new_top = top.rename(elsewhere / top.name) if moved == "all" else top
    host.run("qemu-img", "rebase", "-u", "-b", new_first, "-F", "qcow2", new_top)
    virt.define(old.replace(str(top), str(new_top)).replace(str(first), str(new_first)))
    assert f"{new_top} is not merged, because {first} has been moved" in model.delete("a")
    model.check_domain()

    new_first.rename(first)
    new_top.rename(top)
    host.run("qemu-img", "rebase", "-u", "-b", first, "-F", "qcow2", top)
    virt.define(old)
    model.halite("prune", model.domain.name)
    model.delete_all()


def test_a_merge_keeps_the_zeros_of_a_disk_that_has_shrunk_and_grown(model):
    model.write("vda", (1, 0, 4 << 20))
    model.checkpoint("a")
    for name, size in (("b", 1 << 20), ("c", 4 << 20)):
        host.run("qemu-img", "resize", "--shrink", model.domain.disk(), str(size))
        model.disks["vda"] = model.disks["vda"][:size].ljust(size, b"\0")
        model.checkpoint(name)
    model.delete("b")
    model.check_checkpoints()
    model.check_domain()


@pytest.mark.parametrize("options", ["cluster_size=4k", "cluster_size=2M", "extended_l2=on"])
def test_merges_are_exact_for_other_clusters(virt, model, options):
    host.run("qemu-img", "create", "-f", "qcow2", "-o", options, model.domain.disk(), "4M")
    model.write("vda", (1, 0, 3 << 20))
    model.take(*"abcd").delete("b", "d")
    model.check_checkpoints()
    model.check_domain()
    model.start().delete_all()
