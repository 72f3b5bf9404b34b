# SPDX-License-Identifier: LGPL-2.1-or-later
"""Checkpoints that go with their last clone: forks, and templates that are replaced or deleted."""

import json
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from transfer_steps import catalogue_of, pull, push, take, until_it_survives
from virsh_steps import footprint, read_disk, write_disk

from workloads import host, synthetic
from workloads.domains import Domain, disk_xml


class Clone:
    def __init__(self, virt, entry):
        self.virt, self.name = virt, entry["name"]
        self.serial, self.overlay = map(Path, entry["files"])

    def virsh(self, command, *argv):
        return self.virt.virsh(command, self.name, *argv)

    def disk(self):
        """A fork of it, and the merge after that, may have put it on another file."""
        return Path(self.virsh("domblklist").split()[1])

    def check(self, byte):
        """Returns the guest's count of accesses."""
        if self.virsh("domstate") == "paused":
            self.virsh("resume")
        (guest := synthetic.Control(self.serial)).check()
        assert read_disk(self) == byte
        return guest.ping()


@pytest.fixture
def parent(virt, with_disk):
    domain = with_disk()
    write_disk(domain, 1)
    yield domain
    for name in virt.virsh("list", "--all", "--name").split():
        if name != domain.name:
            virt.run("virsh", f"destroy {name}; undefine {name}", check=False)
    try:
        host.wait_for(lambda: not virt.processes("halite-serve"), "the service to end")
    finally:
        print(virt.run("sh", "-c", "cat /run/halite-serve/*/log", check=False).stdout)


def clones(virt, *arguments):
    report = json.loads(virt.halite("clone", "--json", "--paused", *arguments))
    assert all(entry["shared"] for entry in report["clones"])
    return [Clone(virt, entry) for entry in report["clones"]]


def listed(domain):
    """Each checkpoint's clones, by its name; that of a deleted one is cut after the ~."""
    (entry,) = json.loads(domain.halite("list", "--json"))["domains"]
    assert all(c["deleted"] == ("~" in c["name"]) for c in entry["checkpoints"])
    assert "~" not in (entry["current"] or "")
    return [
        ("".join(c["name"].partition("~")[:2]), [clone["name"] for clone in c["clones"]])
        for c in entry["checkpoints"]
    ]


def await_removal(virt):
    directory = catalogue_of(virt) / "deleted"
    host.wait_for(lambda: not any(directory.glob("*.json")), "the deleted checkpoints to go")


def depth(domain):
    return domain.virsh("dumpxml").count("<backingStore type") + 1


def test_a_fork_goes_on_from_the_parent_and_leaves_nothing(virt, parent, refused):
    parent.guest.touch(64)
    accesses, before = parent.guest.ping(), footprint(parent)
    refused("clone", "--live", "--paused", parent.name, "a", parent.name, says="exists")
    refused("clone", "--live", f"{parent.name}@x", "a", says="name alone")
    refused("clone", "--live", "./file", "a", says="takes a running domain", status=2)
    refused("clone", parent.name, "a", says="use --live")
    assert footprint(parent) == before

    first, second = clones(virt, "--live", "--ephemeral", "--count=2", parent.name, "f")
    write_disk(parent, 2)
    parent.guest.touch(64)
    assert first.check(1) == second.check(1) == accesses != parent.guest.ping()
    write_disk(first, 3)
    assert [read_disk(each) for each in (parent, first, second)] == [2, 3, 1]
    assert listed(parent) == [("live~", ["f-1", "f-2"])]
    assert "goes with its last clone" in (text := virt.halite("list"))
    assert "f-2    running   ephemeral   live~" in text
    assert f"is a clone of {parent.name}@live~" in virt.halite("list", "f-1")

    # libvirt forgets this one, which is still a clone.
    second.virsh("save", saved := virt.directory / "f-2.sav")
    first.virsh("destroy")
    parent.halite("prune", "--keep-last=1")
    assert listed(parent) == [("live~", [])]
    virt.virsh("restore", saved)
    assert second.check(1) == accesses

    # As after a reboot.
    virt.kill("halite-serve")
    second.virsh("destroy")
    second.overlay.unlink()
    virt.run("rm", "-r", "/run/halite-serve")
    virt.halite("status")
    await_removal(virt)
    assert (parent.disk(), read_disk(parent)) == (before[2], 2)
    assert [path.name for path in parent.directory.glob("*.qcow2")] == []
    assert not (catalogue_of(virt) / parent.virsh("domuuid")).exists()
    parent.guest.check()
    parent.virsh("destroy")
    refused("clone", "--live", parent.name, "a", says="is not running")


@pytest.mark.parametrize(
    ("end", "count"),
    [("first", 1), *(pytest.param(end, 2, marks=pytest.mark.slow) for end in ("first", "last"))],
)
def test_an_ephemeral_clone_that_is_forked_goes_with_its_last_fork(virt, parent, end, count):
    before = footprint(parent)
    (middle,) = clones(virt, "--live", "--ephemeral", parent.name, "middle")
    forks, own = [], catalogue_of(virt) / middle.virsh("domuuid")
    middle.virsh("resume")
    for byte in range(2, 2 + count):
        write_disk(middle, byte)
        forks += clones(virt, "--live", "--ephemeral", "middle", f"f{byte}")
    if end == "first":
        middle.virsh("destroy")
    for byte, fork in enumerate(forks, 2):
        parent.halite("prune")
        assert fork.check(byte) and middle.overlay.exists()
        fork.virsh("destroy")
    if end == "last":
        host.wait_for(lambda: not own.exists(), "the forks' checkpoints to go")
        assert depth(middle) == 2 and middle.check(3)
        middle.virsh("destroy")
    await_removal(virt)
    assert footprint(parent)[2:] == before[2:] and not own.exists()
    assert not any(catalogue_of(virt).glob("clones/*"))


@pytest.mark.slow
@pytest.mark.parametrize("need", ["saved", "disks-only", "checkpointed fork", "attached"])
def test_a_forked_ephemeral_clone_leaves_what_is_still_needed(virt, parent, need):
    (middle,) = clones(virt, "--ephemeral", take(parent, "warm"), "middle")
    middle.virsh("resume")
    write_disk(middle, 2)
    if need == "attached":
        extra = parent.new_disk("extra.qcow2")
        middle.virsh("attach-disk", extra, "vdb", "--subdriver=qcow2", "--targetbus=virtio")
    virt.halite("clone", "--paused", "--live", "--ephemeral", "middle", "f")
    write_disk(middle, 3)
    tops = [Path(line.split()[1]) for line in middle.virsh("domblklist").splitlines()]
    saved = virt.directory / "clone.sav"
    if need == "saved":
        middle.virsh("save", saved)
        virt.inside("/var/log/libvirt/qemu/middle.log").unlink()
    else:
        if need == "disks-only":
            virt.halite("checkpoint", "middle", "--name=own", "--disks-only", "--no-quiesce")
        middle.virsh("destroy")
    if need == "checkpointed fork":
        virt.virsh("resume", "f")
        virt.halite("checkpoint", "f", "--name=own", "--trace-ms=0")
    virt.virsh("destroy", "f")
    if need == "checkpointed fork":
        # It might have had a small managed save by now, so all beneath its overlays stays.
        virt.halite("prune", parent.name)
        virt.halite("restore", "f@own")
        fork = Domain(virt, "f")
        assert read_disk(fork) == 2
        last = fork.disk()
        fork.virsh("destroy")
        virt.halite("delete", "f@own")
        virt.run("virsh", "undefine", "f", check=False)
        for path in {last, *last.parent.glob("f-*.qcow2")}:
            path.unlink()
        virt.halite("list")
    host.wait_for(lambda: not any(catalogue_of(virt).glob("clones/*")), "the clones to be settled")
    await_removal(virt)

    if need == "attached":
        assert not middle.overlay.exists() and not tops[0].exists()
        assert extra.exists() and tops[1].exists()
    elif need == "checkpointed fork":
        assert not tops[0].exists() and not middle.overlay.exists()
    else:
        assert read_disk(SimpleNamespace(disk=lambda: tops[0])) == 3


def test_a_restore_keeps_the_writes_that_only_a_fork_has_frozen(virt, parent):
    early = take(parent, "early")
    write_disk(parent, 2)
    (fork,) = clones(virt, "--live", "--ephemeral", parent.name, "f")
    parent.virsh("destroy")
    kept = json.loads(virt.halite("restore", "--json", early))["kept"]
    assert fork.check(2) and read_disk(parent) == 1
    fork.virsh("destroy")
    await_removal(virt)
    parent.virsh("destroy")
    virt.halite("restore", f"{parent.name}@{kept}")
    assert read_disk(parent) == 2


def test_a_template_is_replaced_renamed_and_deleted_under_its_clones(virt, parent, refused):
    warm, remote = take(parent, "warm"), virt.directory / f"{parent.name}-remote"
    (old,) = clones(virt, "--ephemeral", warm, "old")
    write_disk(parent, 2)
    refused("checkpoint", parent.name, "--name=warm", "--force", says="--replace")
    take(parent, "warm", "--replace")
    (new,) = clones(virt, "--ephemeral", warm, "new")
    assert listed(parent) == [("warm~", ["old"]), ("warm", ["new"])]
    assert old.check(1) and new.check(2)
    former = json.loads(virt.halite("status", "--json", "old"))["domains"][0]["template"]
    assert former.startswith(f"{warm}~")
    refused("restore", "--force", former, says="kept only for its clones")
    pushed = json.loads(virt.halite("push", "--json", parent.name, remote))["checkpoints"]
    assert [entry["name"] for entry in pushed] == ["warm"]

    write_disk(parent, 3)
    tested = take(parent, "tested")
    refused("rename", tested, "warm", says="--force to replace it")
    refused("rename", "--force", tested, former, says="already")
    refused("rename", tested, "a b", says="without spaces")
    refused("rename", parent.name, "b", says="virsh domrename")
    virt.halite("rename", warm, f"{parent.name}@stable")
    virt.halite("rename", tested, "warm")
    assert f"clone of {parent.name}@stable:" in virt.halite("status", "new")
    refused("push", warm, remote, says="--force replaces it")

    refused("delete", f"{parent.name}@stable", says="--force")
    assert "until its last clone" in virt.halite("delete", "--force", f"{parent.name}@stable")
    assert listed(parent) == [("warm~", ["old"]), ("stable~", ["new"]), ("warm", [])]
    old.virsh("destroy")
    host.wait_for(lambda: len(listed(parent)) == 2, "the first template to go")

    # A pull brings back what the clone has kept, under the remote's name for it.
    refused("pull", remote, says="'warm' already")
    virt.halite("rename", warm, "third")
    pull(virt, remote)
    assert listed(parent) == [("warm", ["new"]), ("third", [])]
    virt.halite("rename", warm, "kept")
    assert push(virt, parent.name, remote) and f"{parent.name}@kept" in virt.halite("list", remote)
    virt.halite("rename", f"{parent.name}@kept", "warm")
    virt.halite("rename", "--force", f"{parent.name}@third", "warm")
    refused("push", parent.name, remote, says="--force replaces it")
    assert new.check(2)
    new.virsh("destroy")
    await_removal(virt)
    assert listed(parent) == [("warm", [])] and depth(parent) == 3
    virt.halite("restore", "--force", warm)
    parent.guest.check()
    assert read_disk(parent) == 3

    # Without clones, the old one goes at once.
    take(parent, "warm", "--replace")
    assert listed(parent) == [("warm", [])] and depth(parent) == 3
    assert not any((catalogue_of(virt) / "deleted").iterdir())
    parent.virsh("destroy")
    refused("checkpoint", parent.name, "--name=warm", "--replace", says="would lack the memory")


def test_an_item_of_version_1_is_settled(virt, parent):
    (directory := catalogue_of(virt) / "deleted").mkdir(parents=True, exist_ok=True)
    clones(virt, "--live", "--ephemeral", parent.name, "f")[0].virsh("destroy")
    await_removal(virt)
    (service,) = virt.inside("/run/halite-serve").iterdir()
    text = (host.ROOT / "tests/golden/v1-deleted.json").read_text()
    (directory / f"{uuid.uuid4()}.json").write_text(text.replace("default", service.name))
    virt.halite("list")
    await_removal(virt)


@pytest.mark.slow
def test_a_persistent_fork_keeps_its_checkpoint_until_it_is_undefined(virt, parent):
    (fork,) = clones(virt, "--live", parent.name, "f")
    fork.virsh("destroy")
    parent.halite("prune")
    assert "f      shut off  persistent  live~" in parent.halite("list")
    fork.overlay.unlink()
    fork.virsh("undefine")
    await_removal(virt)
    assert listed(parent) == [] and depth(parent) == 1


@pytest.mark.slow
def test_a_fork_stays_while_another_domain_names_its_files(virt, parent, new_domain):
    (fork,) = clones(virt, "--live", "--ephemeral", parent.name, "f")
    (directory,) = catalogue_of(virt).glob(f"{parent.virsh('domuuid')}/files/*")
    (medium := directory / "medium").write_bytes(bytes(4096))
    other = new_domain().define("tcg", devices=disk_xml(medium, form="raw", extra="<readonly/>"))
    fork.virsh("destroy")
    parent.halite("prune")
    assert medium.exists()
    other.virsh("undefine")
    parent.halite("prune")
    assert listed(parent) == [] and not medium.exists()


@pytest.mark.slow
def test_the_chain_stays_short_while_forks_live_on(virt, parent):
    forks = []
    for byte in range(1, 26):
        write_disk(parent, byte)
        forks += clones(virt, "--live", "--ephemeral", parent.name, f"f{byte}")
        assert depth(parent) <= 22
    assert all(forks[byte - 1].check(byte) for byte in (1, 21, 22, 25))
    memory = catalogue_of(virt) / parent.virsh("domuuid") / "memory"
    sizes = [path.stat().st_size for path in memory.iterdir()]
    assert sum(sizes) < 3 * max(sizes), "each fork stores all of memory"
    virt.virsh("; ".join(f"destroy {fork.name}" for fork in forks))
    await_removal(virt)
    assert (depth(parent), read_disk(parent)) == (1, 25)
    parent.guest.check()


@pytest.mark.slow
def test_a_fork_that_is_killed_at_any_step_leaves_nothing(virt, parent):
    disk = parent.disk()
    for _ in until_it_survives(
        virt, "clone", "--live", "--paused", "--ephemeral", parent.name, "f"
    ):
        virt.run("virsh", "destroy", "f", check=False)
        # Killed between writing the item and calling the service, it has changed nothing yet.
        if not virt.processes("halite-serve"):
            assert (parent.state(), parent.disk()) == ("running", disk)
            virt.halite("list")
        await_removal(virt)
        assert (parent.state(), parent.disk(), read_disk(parent)) == ("running", disk, 1)
        assert listed(parent) == []
    parent.guest.check()


@pytest.mark.slow
def test_a_replacement_that_is_killed_at_any_step_leaves_one_template(virt, parent):
    warm = take(parent, "warm")
    (clone,) = clones(virt, "--ephemeral", warm, "old")
    options = ("--name=warm", "--replace", "--no-digest", "--trace-ms=0")
    for _ in until_it_survives(virt, "checkpoint", parent.name, *options):
        assert [name for name, _ in listed(parent)].count("warm") == 1
        parent.halite("prune")
        assert len(listed(parent)) <= 2 and parent.state() == "running"
    virt.halite("verify", warm)
    assert clone.check(1)
