# SPDX-License-Identifier: LGPL-2.1-or-later
"""The files that a restore needs, beside a checkpoint's memory and the images that it froze."""

import json
import os
import shutil
from pathlib import Path

import pytest
from history_model import Model
from transfer_steps import catalogue_of, take
from virsh_steps import checkpoint, damage, examine, footprint, read_disk, write_disk

from workloads import host
from workloads.domains import Domain, disk_xml

QEMU_NAMESPACE = "xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'"


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def cdrom(path):
    return f"<disk device='cdrom'><source file='{path}'/><target dev='sda' bus='sata'/></disk>"


def replace(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


def test_cloud_init_image_that_is_deleted_after_the_boot_is_kept(
    virt, new_domain, best_accel, refused
):
    domain, seed = new_domain(), os.urandom(64 << 10)
    iso = domain.directory / "seed.iso"
    iso.write_bytes(seed)
    domain.define(best_accel, devices=cdrom(iso)).enable().start()
    # As virt-install leaves it.
    domain.virsh("change-media", "sda", "--eject", "--config")
    iso.unlink()
    report = examine(domain)
    assert report["can-checkpoint"] and str(iso) in report["problems"]
    for command in ("checkpoint", "save"):
        refused(command, domain.name, domain.directory / "file", says="virsh change-media")

    first, second = take(domain, "first"), take(domain, "second")
    copies = list(catalogue_of(virt).glob("*/files/*/medium-*"))
    assert len(copies) == 2 and copies[0].samefile(copies[1])
    virt.halite("restore", "--force", first)
    third = take(domain, "third")
    virt.halite("delete", first, second)
    fourth = take(domain, "fourth")
    virt.halite("delete", third)
    virt.halite("verify", fourth)
    virt.halite("restore", "--force", fourth)
    assert domain.disk("sda").read_bytes() == seed and not examine(domain)["problems"]

    virt.halite("delete", fourth)
    assert not list(catalogue_of(virt).glob("*/files/*/medium-*"))
    domain.virsh("destroy")
    domain.start()


def test_a_kept_copy_that_the_next_boot_needs_is_not_deleted(virt, new_domain, best_accel, refused):
    domain = new_domain()
    seed = domain.directory / "seed.img"
    seed.write_bytes(bytes(4096))
    devices = disk_xml(seed, form="raw", extra="<readonly/>")
    domain.define(best_accel, devices=devices).enable().start()
    seed.unlink()
    label = take(domain, "a")
    domain.virsh("destroy")
    virt.halite("restore", label)
    refused("delete", label, says="next boot needs")
    domain.virsh("destroy")
    domain.start()


def test_read_only_disk_is_judged_by_its_contents(virt, new_domain, best_accel, refused):
    domain, data = new_domain(), b"halite".ljust(2048, b"\0")
    iso = domain.directory / "iso"
    iso.write_bytes(data)
    os.utime(iso, (1, 1))
    label = take(domain.define(best_accel, devices=cdrom(iso)).enable().start(), "a")
    (record,) = catalogue_of(virt).glob(f"{domain.virsh('domuuid')}/files/*/read-only.json")
    golden = (host.ROOT / "tests/golden/v1-read-only.json").read_text()
    assert json.loads(record.read_text()) == json.loads(golden.replace("/srv/seed.iso", str(iso)))
    replace(iso, data)
    virt.halite("verify", label)
    replace(iso, bytes(2048))
    refused("verify", label, says=f"{iso} has been written")
    refused("restore", "--force", label, says="--trust-disks")
    virt.halite("restore", "--force", "--trust-disks", label)


def test_replaced_image_beneath_a_read_only_disk_is_kept(virt, new_domain, best_accel):
    domain = new_domain()
    base, top = domain.directory / "base", domain.directory / "top"
    base.write_bytes(b"\1" * host.MIB)
    host.run("qemu-img", "create", "-f", "qcow2", "-b", base, "-F", "raw", top)
    domain.define(best_accel, devices=disk_xml(top, extra="<readonly/>")).enable().start()
    replace(base, b"\2" * host.MIB)
    virt.halite("restore", "--force", take(domain, "a"))
    (copy,) = catalogue_of(virt).glob(f"{domain.virsh('domuuid')}/files/*/medium-*")
    assert str(copy) in domain.virsh("dumpxml") and copy.read_bytes() == b"\1" * host.MIB


@pytest.mark.parametrize("harm", ["deleted", "replaced", slow("beneath")])
def test_disk_that_is_lost_under_the_guest_is_refused_with_the_way_out(
    virt, with_disk, refused, harm
):
    domain = with_disk("raw")
    disk = domain.disk()
    write_disk(domain, 1)
    if harm == "beneath":
        take(domain, "a")
        replace(disk, disk.read_bytes())
        take(domain, "same-bytes")
    if harm == "deleted":
        disk.unlink()
    else:
        replace(disk, bytes(16 * host.MIB))
    before = footprint(domain)
    refused("checkpoint", domain.name, says="virsh blockcopy")
    assert footprint(domain) == before and not examine(domain)["can-checkpoint"]

    saved = domain.directory / "saved"
    disk.touch()
    domain.virsh("blockcopy", "vda", saved, "--transient-job", "--pivot")
    virt.halite("restore", "--force", take(domain, "b"))
    assert read_disk(domain) == 1


@pytest.mark.parametrize("kind", [slow("kernel"), slow("fw_cfg"), "command-line", "cdrom"])
def test_missing_file_is_named_by_verify_and_doctor(virt, new_domain, best_accel, refused, kind):
    domain = new_domain()
    needed = domain.directory / ("a,b" if kind == "command-line" else "needed")
    needed.write_bytes(bytes(2048))
    path, option = (
        domain.directory / "checkpoint",
        "name=opt/x,file=" + str(needed).replace(",", ",,"),
    )
    extra = {
        "fw_cfg": f"<sysinfo type='fwcfg'><entry name='opt/x' file='{needed}'/></sysinfo>",
        "command-line": f"<qemu:commandline {QEMU_NAMESPACE}><qemu:arg value='-fw_cfg'/>"
        f"<qemu:arg value='{option}'/></qemu:commandline>",
    }
    domain.define(best_accel, extra=extra.get(kind, ""), devices=cdrom(needed) * (kind == "cdrom"))
    if kind == "kernel":
        kernel = domain.definition().split("<kernel>")[1].split("<")[0]
        shutil.copy(virt.inside(kernel), needed)
        virt.define(domain.definition().replace(kernel, str(needed)))
    label = take(domain.enable().start(), "a")
    checkpoint(domain, path)
    away = needed.rename(domain.directory / "away")

    refused("checkpoint", domain.name, says=str(needed))
    for operand in (label, path):
        refused("verify", operand, says=str(needed))
    virt.halite("verify", "--no-disks", label, path)
    assert f"{label}: the checkpoint" in examine(domain)["problems"]
    away.rename(needed)
    virt.halite("verify", label, path)
    assert not examine(domain)["problems"]


def with_data_file(domain, name):
    """Large enough that a restore reads only a part, unless a stamp has changed."""
    image, data = domain.directory / "image", domain.directory / "data"
    options = f"data_file={name or data}"
    host.run(
        "env", "-C", domain.directory, "qemu-img", "create", "-fqcow2", "-o", options, image, "80M"
    )
    host.run("env", "-C", domain.directory, "qemu-io", "-c", "write -P 1 0 80M", image)
    data.chmod(0o666)
    return image, data


@pytest.mark.parametrize("is_beneath", [slow(False), True], ids=["top", "beneath"])
def test_external_data_file_is_part_of_the_disk(virt, new_domain, best_accel, refused, is_beneath):
    domain = new_domain()
    top, data = with_data_file(domain, None)
    if is_beneath:
        host.run("qemu-img", "create", "-f", "qcow2", "-b", top, "-F", "qcow2", f"{top}2")
        top = Path(f"{top}2")
    domain.define(best_accel, devices=disk_xml(top)).enable().start()
    path = domain.directory / "checkpoint"
    sources = take(domain, "a"), take(domain, "b", "--no-digest"), path
    checkpoint(domain, path)
    virt.halite("restore", "--force", sources[0])
    assert read_disk(domain) == 1

    with open(data, "r+b") as file:
        os.pwrite(file.fileno(), b"\2", 70 * host.MIB)
    for source in reversed(sources):
        refused("restore", "--force", source, says="has been written")
    data.unlink()
    refused("verify", sources[0], says=str(data))
    refused("checkpoint", domain.name, says=f"{data} has been deleted")


@pytest.mark.slow
def test_disk_with_a_data_file_gets_its_writes_back_at_the_last_delete(
    virt, new_domain, best_accel
):
    domain = new_domain()
    image, data = with_data_file(domain, None)
    domain.define(best_accel, devices=disk_xml(image)).enable().start()
    labels = [take(domain, name) for name in "ab"]
    virt.halite("restore", "--force", labels[1])
    write_disk(domain, 2)
    virt.halite("delete", *labels)
    domain.virsh("destroy")
    assert domain.start().disk() == image and data.read_bytes()[0] == 2


def test_disk_with_files_that_cannot_be_followed_is_refused(new_domain, refused):
    domain = new_domain()
    relative, _ = with_data_file(domain, "data")
    split, top = domain.directory / "split.vmdk", domain.directory / "top"
    host.run("qemu-img", "create", "-f", "vmdk", "-o", "subformat=monolithicFlat", split, "1M")
    host.run("qemu-img", "create", "-f", "qcow2", "-b", split, "-F", "vmdk", top)
    for image, remedy in ((relative, "qemu-img amend"), (top, "qemu-img convert")):
        before = footprint(domain.define("tcg", devices=disk_xml(image)))
        refused("checkpoint", domain.name, says=remedy)
        assert footprint(domain) == before
        domain.virsh("undefine")


def test_overlays_are_made_like_the_disk_beneath(virt, new_domain):
    def traits():
        info = json.loads(host.run("qemu-img", "info", "--output=json", domain.disk()))
        details = info["format-specific"]["data"]
        return info["cluster-size"], details["extended-l2"], details["compression-type"]

    domain = new_domain()
    options = "cluster_size=128k,extended_l2=on,compression_type=zstd"
    host.run("qemu-img", "create", "-f", "qcow2", "-o", options, domain.directory / "disk", "16M")
    domain.define("tcg", devices=disk_xml(domain.directory / "disk"))
    labels = [take(domain, name) for name in "abc"]
    assert traits() == (128 << 10, True, "zstd")
    for command, label in (("restore", labels[1]), ("delete", labels[1])):
        virt.halite(command, label)
        assert traits() == (128 << 10, True, "zstd")


def test_memory_file_in_the_catalogue_stands_for_its_checkpoint(virt, new_domain, best_accel):
    model = Model(new_domain(), best_accel).start().take(*"abc")
    model.delete("a", "b")
    entry, converted = model.entry("c"), model.directory.with_suffix(".converted")
    path = Path(entry["file"])
    files = sorted(path.parent.iterdir())
    assert len(files) > 1
    model.halite("verify", *files)
    assert model.halite("verify", path).endswith("disk vda, disk vdb\n")
    disks = json.loads(model.halite("inspect", "--json", path))["checkpoint"]["disks"]
    assert [layer["path"] for layer in disks[0]["layers"]] == entry["disks"][0]["layers"]
    assert model.at("c") in model.halite("push", path, model.remote)

    copy = shutil.copytree(model.catalogue, virt.directory / "backup" / model.catalogue.name)
    assert model.halite("verify", copy / "memory" / path.name).endswith("disk vda, disk vdb\n")
    partial_image = copy / "memory" / max(set(files) - {path}, key=os.path.getsize).name
    damage(partial_image)
    assert virt.run("halite", "verify", partial_image, check=False).returncode == 1

    assert model.at("c") in model.halite("restore", "--force", path)
    clone = Domain(virt, f"{model.domain.name}-clone")
    try:
        virt.halite("clone", "--allow-duplicate-identity", path, clone.name)
        assert model.reads(clone.disk()) == model.checkpoints["c"].disks["vda"]
    finally:
        clone.remove()

    model.halite("convert", path, converted)
    assert model.halite("verify", converted).endswith("disk vda, disk vdb\n")
    model.halite("restore", "--force", converted)
    model.go_to("c")
    model.check_domain()
