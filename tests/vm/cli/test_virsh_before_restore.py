# SPDX-License-Identifier: LGPL-2.1-or-later
"""A restore loses nothing unasked, and with --force only for a state that is known to be whole."""

import json
import os
import re
from pathlib import Path

import pytest
from history_model import Model
from virsh_steps import damage

from workloads import host
from workloads.domains import disk_xml


@pytest.fixture
def model(new_domain, best_accel):
    return Model(new_domain(), best_accel)


def restore(model, source, name, *options):
    """Returns the name of the checkpoint that the restore has kept, if any."""
    model.accesses = None
    before = model.instant()
    result = json.loads(model.halite("restore", "--json", source, *options))
    model.go_to(name)
    model.check_domain()
    if kept := result["kept"]:
        assert re.fullmatch(r"before-restore-\d{4}-\d\d-\d\dT\d\d-\d\d-\d\dZ(-\d+)?", kept)
        assert any(kept in note for note in result["notes"])
        model.checkpoints[kept] = before
    return kept


@pytest.mark.parametrize("how", ["shut-off", "undefined", "transient", "url"])
def test_later_writes_become_a_checkpoint(model, how):
    model.start()
    if how == "transient":
        model.domain.virsh("undefine")
    model.take("c").stop()
    if how == "undefined":
        model.domain.virsh("undefine")
    if how == "url":
        model.push("c")
    source = f"{model.remote}/{model.at('c')}" if how == "url" else model.at("c")
    kept = restore(model, source, "c")
    assert model.entry(kept)["parent"] == "c"
    model.check_checkpoints()
    assert "disk vda," in model.halite("verify", model.at(kept))
    model.stop()
    model.restore(kept)
    model.start().check_domain()
    model.delete_all()


def test_nothing_is_kept_where_nothing_was_written(model):
    model.take("a").checkpoint("b")
    assert not restore(model, model.at("a"), "a")
    assert not restore(model, model.at("b"), "b")
    model.check_checkpoints()


def test_writes_of_a_deleted_checkpoint_that_the_domain_stands_on_are_kept(model):
    model.take("a").checkpoint("b")
    model.delete("b")
    model.restore(restore(model, model.at("a"), "a"))


def test_a_disk_that_is_left_out_is_not_frozen_and_one_that_leaves_is(virt, model):
    model.work()
    model.checkpoint("a", skipped=["vdb"])
    later = model.domain.new_disk("later")
    attached = disk_xml(later, "vdc")
    virt.run("virsh", "attach-device", model.domain.name, "/dev/stdin", "--config", stdin=attached)
    model.checkpoint("b")
    host.run("qemu-io", "-c", "write -P 9 0 1k", model.domain.disk("vdc"))
    kept = restore(model, model.at("a"), "a")
    assert model.entry(kept)["left_out"] == ["vdb"]
    model.halite("restore", model.at(kept))
    assert model.reads(model.domain.disk("vdc"))[:1024] == bytes([9]) * 1024


def test_a_disk_of_the_users_that_the_domain_was_given_since_is_kept(model):
    model.take("a")
    other = model.directory / "other.raw"
    model.disks["vda"] = bytearray(b"x" * (1 << 20))
    other.write_bytes(model.disks["vda"])
    vda = re.search(r"<disk .*?</disk>", model.domain.definition(), re.DOTALL)[0]
    model.virt.define(model.domain.definition().replace(vda, disk_xml(other, form="raw")))
    kept = restore(model, model.at("a"), "a")
    model.restore(kept)
    model.restore("a")
    model.delete(kept)
    assert other.read_bytes() == b"x" * (1 << 20)


def test_writes_to_a_disk_that_is_now_read_only_stay(model):
    model.take("c")
    top, written = model.domain.disk(), bytes(model.disks["vda"])
    model.virt.define(model.domain.definition().replace("</disk>", "<readonly/></disk>", 1))
    assert f"{top} is kept" in model.halite("restore", model.at("c"))
    assert model.reads(top) == written


def test_force_reads_all_of_a_large_disk_before_it_discards(new_domain, refused):
    domain = new_domain()
    disk = domain.directory / "disk"
    disk.write_bytes(b"x" * (256 << 20))
    domain.define("tcg", devices=disk_xml(disk, form="raw")).halite("checkpoint", "--name=c")
    host.run("qemu-io", "-c", "write -P 2 200M 64k", domain.disk())
    status = disk.stat()
    with disk.open("r+b") as file:
        file.seek(200 << 20)
        file.write(b"y")
    os.utime(disk, ns=(status.st_atime_ns, status.st_mtime_ns))
    refused("restore", "--force", f"{domain.name}@c", says="damaged")
    host.run("qemu-io", "-r", "-c", "read -P 2 200M 64k", domain.disk())


def test_force_says_what_it_discards(model):
    said = model.start().take("c").restore("c")
    assert "Discarded the memory" in said
    assert re.search(r"vda: discarded what the guest had written since 'c' \(\d", said)
    model.check_checkpoints()


@pytest.mark.parametrize("options", [[], ["--force"], ["--force", "--no-verify"]])
def test_a_damaged_image_does_not_cost_the_old_disks(virt, model, refused, options):
    model.start().take("c").stop()
    image = Path(model.entry("c")["file"])
    status = image.stat()
    damage(image)
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    if options == ["--force"]:
        refused("restore", "--force", model.at("c"), says="checksum")
        model.check_domain()
        return
    kept = json.loads(virt.halite("restore", "--json", "--paused", model.at("c"), *options))["kept"]
    model.checkpoints[kept] = model.instant()
    model.stop()
    model.restore(kept)


@pytest.mark.parametrize("is_saved", [False, True])
def test_writes_after_a_checkpoint_file_outlive_an_undefine(virt, model, refused, is_saved):
    model.start().take("c")
    model.domain.halite("checkpoint", virt.directory / f"{model.domain.name}.sav", "--trace-ms=0")
    model.work()
    model.domain.virsh(*(("save", virt.directory / "plain.sav") if is_saved else ("destroy",)))
    model.domain.virsh("undefine")
    if is_saved:
        refused("restore", model.at("c"), says="saved to a file")
        return
    kept = restore(model, model.at("c"), "c")
    model.stop()
    model.restore(kept)


def test_a_restore_that_fails_keeps_no_checkpoint_and_freezes_nothing(model, refused):
    model.start().take("c").stop()
    with open(model.entry("c")["file"], "r+b") as file:
        header = file.read(1 << 16)
        file.seek(0)
        file.write(header.replace(b"halite,id=halite", b"halitx,id=halite"))
    refused("restore", model.at("c"), says="cannot restore")
    model.work()
    model.check_domain()
    model.check_checkpoints()
