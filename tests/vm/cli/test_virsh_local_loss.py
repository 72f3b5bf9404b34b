# SPDX-License-Identifier: LGPL-2.1-or-later
"""A host that has lost or damaged its own files, but not its catalogue, restores a backup."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from transfer_steps import catalogue_of, flat, guest_of, pull, take
from virsh_steps import damage, write_disk

from workloads import host
from workloads.domains import SyntheticDomain, disk_xml
from workloads.synthetic import Workload

SLOW = pytest.mark.slow


@dataclass
class Backups:
    """auto-1 and auto-2, in the catalogue and at `url`, of a domain that is now shut off."""

    domain: SyntheticDomain
    url: str
    states: dict  # by name: the guest's count of accesses, and its disk

    @property
    def base(self):
        return self.domain.directory / "disks/base"

    def memory(self, index):
        (path,) = catalogue_of(self.domain.libvirtd).glob("*/catalogue.json")
        return path.parent / "memory" / json.loads(path.read_text())["checkpoints"][index]["memory"]

    def restore(self, name, *options):
        virt, domain = self.domain.libvirtd, self.domain
        url = f"{self.url}/{domain.name}@{name}"
        result = json.loads(virt.halite("restore", "--json", "--wait", *options, url))
        assert (guest_of(virt).check(), flat(virt, domain.disk())) == self.states[name]
        return result["name"]


def back_up(far, accel, url):
    domain, states = SyntheticDomain(far), {}
    backups = Backups(domain, url, states)
    backups.base.parent.mkdir(0o777)
    (domain.directory / "noise").write_bytes(os.urandom(8 * host.MIB))
    host.run("qemu-img", "convert", "-Oqcow2", domain.directory / "noise", backups.base)
    workload = Workload(fill_mib=16, working_mib=1, idle=True)
    domain.define(accel, workload, memory_mib=32, devices=disk_xml(backups.base)).enable().start()
    for byte, name in enumerate(("auto-1", "auto-2")):
        write_disk(domain, byte)
        states[name] = domain.guest.touch(100), flat(far, domain.disk())
        take(domain, name)
    far.halite("push", domain.name, url)
    write_disk(domain, 9)
    domain.virsh("destroy")
    return backups


@pytest.fixture
def backups(far, best_accel):
    return back_up(far, best_accel, f"{far.directory}/remote")


def damage_silently(backups, path: Path):
    """Only `halite verify` can tell."""
    before = path.stat()
    damage(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    label = f"{backups.domain.name}@auto-2"
    assert backups.domain.libvirtd.run("halite", "verify", label, check=False).returncode


LOSSES = {
    "base-removed": lambda b: b.base.unlink(),
    "base-changed": lambda b: damage(b.base),
    "base-decayed": lambda b: damage_silently(b, b.base),
    "base-emptied": lambda b: b.base.write_bytes(b""),
    "directory-removed": lambda b: shutil.rmtree(b.base.parent),
    "memory-removed": lambda b: b.memory(1).unlink(),
    "ancestor-removed": lambda b: b.memory(0).unlink(),
    "ancestor-decayed": lambda b: damage_silently(b, b.memory(0)),
}


@pytest.mark.parametrize(
    "loss", [pytest.param(name, marks=[SLOW] * (name != "base-removed")) for name in LOSSES]
)
def test_the_backup_restores_and_backups_go_on(far, backups, loss):
    domain = backups.domain
    LOSSES[loss](backups)
    assert backups.restore("auto-2") == "pulled-auto-2"
    assert [entry["is_new"] for entry in pull(far, backups.url, f"{domain.name}@auto-2")] == [False]
    far.halite("verify", f"{domain.name}@pulled-auto-2")

    domain.halite("schedule", "--every=52w", "--trace-ms=0", "--push", backups.url, "--keep-last=1")
    name = json.loads(domain.halite("schedule", "--run", "--json"))["checkpoint"]
    far.halite("verify", f"{domain.name}@{name}", f"{backups.url}/{domain.name}@{name}")
    assert "auto-1" not in domain.halite("list")
    kept = json.loads(domain.halite("list", "--json"))["domains"][0]["checkpoints"]
    far.halite("delete", *(f"{domain.name}@{each['name']}" for each in kept))
    assert flat(far, domain.disk()) == backups.states["auto-2"][1]
    assert loss.startswith(("memory", "ancestor")) or not list(backups.base.parent.glob("base.*"))


@SLOW
@pytest.mark.parametrize("loss", ["base-removed", "base-decayed", "ancestor-decayed"])
def test_the_same_from_a_bucket(far, best_accel, bucket, connect, loss):
    connect(far, bucket)
    backups = back_up(far, best_accel, f"s3://{bucket.name}")
    LOSSES[loss](backups)
    assert backups.restore("auto-2", "--disks=lazy") == "pulled-auto-2"
    pull(far, backups.url)
    far.halite("verify", *(f"{backups.domain.name}@pulled-auto-{n}" for n in (1, 2)))


@SLOW
@pytest.mark.parametrize("loss", ["base-removed", "base-changed", "base-decayed"])
def test_a_backup_that_is_only_at_the_remote_is_not_laid_on_a_damaged_disk(far, backups, loss):
    far.halite("delete", f"{backups.domain.name}@auto-1")
    LOSSES[loss](backups)
    assert backups.restore("auto-1") == "auto-1"
    assert str(backups.base) not in backups.domain.virsh("dumpxml")


@SLOW
@pytest.mark.parametrize("loss", ["ancestor-decayed", "ancestor-removed", "memory-removed"])
def test_the_second_copy_outlasts_the_deletion_of_what_is_damaged(far, backups, loss):
    name = backups.domain.name
    LOSSES[loss](backups)
    pull(far, backups.url, f"{name}@auto-2")
    for old in ("auto-1", "auto-2"):
        far.halite("delete", f"{name}@{old}")
        far.halite("verify", f"{name}@pulled-auto-2")
    far.halite("rename", f"{name}@pulled-auto-2", "auto-2")
    assert not json.loads(far.halite("push", "--json", name, backups.url))["checkpoints"]
    assert backups.restore("auto-2") == "auto-2"


@SLOW
def test_second_copies_share_their_disk_and_take_no_name_that_is_in_use(far, backups):
    take(backups.domain, "pulled-auto-1")
    backups.base.unlink()
    first, second = pull(far, backups.url)
    assert (first["name"], second["name"]) == ("pulled-auto-1-2", "pulled-auto-2")
    stored = sum(path.stat().st_size for path in catalogue_of(far).glob("*/disks/*"))
    assert 8 * host.MIB < stored < 10 * host.MIB


@SLOW
def test_a_pull_replaces_only_what_cannot_be_restored(far, backups):
    assert not any(entry["is_new"] for entry in pull(far, backups.url))
    backups.memory(1).unlink()
    pulled = {entry["name"]: entry["is_new"] for entry in pull(far, backups.url)}
    assert pulled == {"auto-1": False, "pulled-auto-2": True}


@SLOW
@pytest.mark.parametrize("loss", ["base-removed", "base-emptied"])
def test_checkpoints_that_cannot_be_read_hold_back_no_newer_one(far, backups, loss):
    LOSSES[loss](backups)
    backups.restore("auto-2")
    newer = [take(backups.domain, name) for name in ("auto-3", "auto-4")]
    assert far.run("halite", "push", backups.domain.name, "./other", check=False).returncode
    far.halite("verify", *(f"./other/{label}" for label in newer))
