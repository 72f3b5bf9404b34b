# SPDX-License-Identifier: LGPL-2.1-or-later
"""push and pull between two hosts: libvirtds that share nothing but the directory."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from transfer_steps import (
    catalogue_of,
    files_in,
    flat,
    guest_of,
    pull,
    push,
    take,
    until_it_survives,
)
from virsh_steps import damage, read_disk, write_disk

from workloads import host
from workloads.domains import Domain, disk_xml
from workloads.synthetic import Workload

MIB = 1 << 20


def test_checkpoints_run_on_a_host_with_other_paths(virt, far, new_domain, best_accel, tmp_path):
    domain = new_domain(name="db é&<1>")
    data, iso = domain.directory / "data.raw", domain.directory / "install.iso"
    data.write_bytes(os.urandom(12 * MIB))
    iso.write_bytes(iso_bytes := os.urandom(MIB))
    devices = disk_xml(data, form="raw") + disk_xml(domain.new_disk("empty"), "vdb")
    devices += disk_xml(iso, "vdc", "raw", "<readonly/>")
    domain.define(best_accel, Workload(fill_mib=16, idle=True), devices=devices).enable().start()
    states, sent = {}, []
    for byte, name in enumerate(("first", "second"), 1):
        write_disk(domain, byte)
        states[name] = domain.guest.touch(100), flat(virt, domain.disk())
        sent.append(push(virt, take(domain, name, "--description", "why"), tmp_path))
    assert sent[0] > 13 * MIB and sent[1] < 4 * MIB + sent[0] / 10
    assert push(virt, f"{domain.name}@second", tmp_path) == 0
    assert all(path.stat().st_mode & 0o777 == 0o600 for path in files_in(tmp_path))
    virt.halite("delete", f"{domain.name}@first")
    domain.remove()

    first, second = pull(far, tmp_path)
    assert (second["parent"], second["description"]) == ("first", "why")
    assert second["fetched_bytes"] < 4 * MIB + first["fetched_bytes"] / 10
    assert [entry["is_new"] for entry in pull(far, tmp_path, domain.name)] == [False, False]
    assert not far.virsh("list", "--all")
    there = Domain(far, domain.name)
    for name in ("second", "first"):
        far.halite("restore", "--force", f"{domain.name}@{name}")
        assert (guest_of(far).check(), flat(far, there.disk())) == states[name]
    assert flat(far, there.disk("vdc")) == iso_bytes
    assert str(virt.directory) not in there.virsh("dumpxml") + there.definition()

    # It is now a domain like any other, which can come back.
    write_disk(there, 7)
    far.halite("push", take(there, "third"), tmp_path)
    far.halite("delete", f"{domain.name}@first")
    far.halite("verify", f"{domain.name}@second", f"{domain.name}@third")
    there.virsh("destroy")
    assert read_disk(there.start()) == 7
    assert [entry["is_new"] for entry in pull(virt, tmp_path, f"{domain.name}@third")] == [True]
    virt.halite("restore", f"{domain.name}@third")
    assert (guest_of(virt).check(), read_disk(domain)) == (states["first"][0], 7)


@pytest.mark.slow
@pytest.mark.parametrize("state", ["paused", "shut off"])
def test_uefi_variables_and_tpm_state_travel(virt, far, new_domain, tmp_path, state):
    def tpm_state(libvirtd):
        return libvirtd.inside(f"/var/lib/libvirt/swtpm/{uuid}/tpm2/tpm2-00.permall").read_bytes()

    template = Path("/usr/share/OVMF/OVMF_VARS_4M.fd")
    if not template.exists() or not shutil.which("swtpm_setup"):
        pytest.skip("needs OVMF and swtpm")
    domain = new_domain(Domain)
    variables = template.read_bytes()[:-4] + b"mine"
    (domain.directory / "variables").write_bytes(variables)
    virt.define(
        f"<domain type='qemu'><name>{domain.name}</name><memory unit='MiB'>64</memory>"
        "<features><acpi/></features><os><type arch='x86_64' machine='q35'>hvm</type>"
        "<loader readonly='yes' type='pflash'>/usr/share/OVMF/OVMF_CODE_4M.fd</loader>"
        f"<nvram>{domain.directory}/variables</nvram></os><devices>"
        "<serial type='pty'/><graphics type='vnc'/><interface type='user'/>"
        "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"
        "<rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>"
        "<disk device='cdrom'><target dev='sda' bus='sata'/></disk>"
        "<tpm model='tpm-crb'><backend type='emulator' version='2.0'/></tpm></devices></domain>"
    )
    uuid = domain.virsh("domuuid")
    domain.enable().virsh("start", "--paused")
    if state == "shut off":
        domain.virsh("destroy")
    virt.halite("push", label := take(domain, "x"), tmp_path)
    tpm = tpm_state(virt)
    domain.remove()

    far.halite("pull", tmp_path)
    far.halite("restore", "--keep-clock", label)
    assert far.virsh("domstate", domain.name) == state
    far.run("virsh", "destroy", domain.name, check=False)
    assert far.inside(f"/var/lib/libvirt/qemu/nvram/{uuid}_VARS.fd").read_bytes() == variables
    assert tpm_state(far) == tpm
    far.virsh("start", "--paused", domain.name)


def test_verify_and_inspect_take_a_name_and_cover_the_disks(virt, shut_off, refused, tmp_path):
    base = shut_off.disk()
    take(shut_off, "a")
    top = shut_off.disk()
    host.run("qemu-io", "-c", "write 1M 4k", top)
    label = take(shut_off, "b")
    about = json.loads(virt.halite("inspect", "--json", label))
    (disk,) = about["checkpoint"]["disks"]
    assert (about["domain"], about["checkpoint"]["parent"]) == (shut_off.name, "a")
    assert [layer["path"] for layer in disk["layers"]] == [str(top), str(base)]
    text = virt.halite("inspect", label)
    assert about["checkpoint"]["created"] in text and f"on {base}" in text
    refused("inspect", "--blocks", label, says="no memory")

    host.run("tar", "-P", "--remove-files", "-cf", tmp_path / "tar", base, top)
    host.run("tar", "-P", "-xf", tmp_path / "tar")
    virt.halite("restore", label)
    assert virt.halite("verify", label) == f"{label}: OK, disk vda\n"

    # Decay leaves the time as it was.
    times = base.stat()
    damage(base)
    os.utime(base, ns=(times.st_atime_ns, times.st_mtime_ns))
    done = virt.run("halite", "verify", "--json", label, check=False)
    (result,) = json.loads(done.stdout)["results"]
    assert (done.returncode, result["intact"]) == (1, False) and "other data" in result["error"]
    virt.halite("verify", "--no-disks", label)
    refused("restore", label, says="other data")
    refused("push", label, tmp_path, says="written or damaged")
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.slow
def test_push_is_whole_or_absent_and_goes_on_where_it_was(virt, shut_off, refused):
    label, small = take(shut_off, "a"), shut_off.directory / "small"
    refused("push", label, small / "not/mounted", says="cannot make the directory")
    refused("push", label, "nfs://localhost/path", says="mount it")
    virt.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=9M", "tmpfs", small)
    try:
        virt.run("fallocate", "-l", "3M", small / "other")
        # On one processor, so that the chunks do not run out of room together.
        done = virt.run(
            "taskset",
            "-c",
            min(os.sched_getaffinity(0)),
            "halite",
            "push",
            label,
            small,
            check=False,
        )
        assert done.returncode == 1 and "No space left" in done.stderr
        refused("pull", small, says="has no checkpoints")
        virt.run("rm", small / "other")
        assert 4 * MIB < push(virt, label, f"file://{small}") < 5 * MIB

        virt.halite("delete", label)
        take(shut_off, "a")
        refused("push", label, small, says="--force replaces it")
        refused("pull", small, says="there is a checkpoint 'a' already")
        refused("pull", small, "other", says=f"its checkpoints are {label}")
    finally:
        virt.run("umount", small)


@pytest.mark.slow
def test_pull_of_a_damaged_copy_leaves_nothing(virt, far, shut_off, tmp_path):
    label = take(shut_off, "a")
    virt.halite("push", label, tmp_path)
    for path in (path for path in files_in(tmp_path) if not path.name.startswith("halite-")):
        whole = path.read_bytes()
        for harm in (damage, Path.unlink):
            harm(path)
            done = far.run("halite", "pull", tmp_path, check=False)
            assert done.returncode == 1 and "push" in done.stderr, path
            left = files_in(catalogue_of(far))
            assert not [file for file in left if file.parent.name != "media"], path
            shutil.rmtree(catalogue_of(far) / "media", ignore_errors=True)
        path.write_bytes(whole)
    damage(next(tmp_path.glob("chunks/*/*")))
    virt.halite("push", "--force", label, tmp_path)
    far.halite("pull", tmp_path, "--disk-dir", far.directory)
    far.halite("restore", label)
    disk = Domain(far, shut_off.name).disk()
    assert disk.parent == far.directory and flat(far, disk) == flat(virt, shut_off.disk())


@pytest.fixture
def with_memory(with_disk):
    """The label of a checkpoint, what its guest says of its memory, and the byte on its disk."""
    domain = with_disk(workload=Workload(fill_mib=4, idle=True), memory_mib=32)
    write_disk(domain, 9)
    accesses = domain.guest.touch(100)
    return take(domain, "a"), accesses, 9


def check_arrival(far, label, accesses, byte):
    far.halite("restore", label)
    there = Domain(far, label.split("@")[0])
    assert (guest_of(far).check(), read_disk(there)) == (accesses, byte)
    there.virsh("destroy")


@pytest.mark.slow
def test_killed_at_any_step_neither_leaves_half(virt, far, with_memory, tmp_path):
    label, copy = with_memory[0], tmp_path / "copy"
    for _ in until_it_survives(virt, "push", label, copy):
        had_appeared = any(copy.glob("checkpoints/*.json"))
        assert push(virt, label, copy) == 0 or not had_appeared
        shutil.rmtree(copy)

    def folders():
        files = files_in(catalogue_of(far))
        return sorted(path.parent.name for path in files if path.parent.name != "media")

    seen = []
    for _ in until_it_survives(far, "pull", copy):
        far.halite("pull", copy)
        far.halite("verify", label)
        seen.append(folders())
        shutil.rmtree(catalogue_of(far))
    far.halite("verify", label)
    assert seen == [folders()] * len(seen)
    check_arrival(far, *with_memory)


@pytest.mark.slow
def test_two_at_once_both_succeed(virt, far, with_memory, tmp_path):
    for libvirtd, arguments in ((virt, ("push", with_memory[0])), (far, ("pull",))):
        commands = [libvirtd.spawn("halite", *arguments, tmp_path) for _ in range(2)]
        said = [command.communicate()[0] for command in commands]
        assert [command.returncode for command in commands] == [0, 0], said
    assert sorted("here already" in text for text in said) == [False, True]
    check_arrival(far, *with_memory)


@pytest.mark.slow
def test_pull_onto_a_full_disk_leaves_nothing(virt, far, with_memory, tmp_path):
    virt.halite("push", with_memory[0], tmp_path)
    root = catalogue_of(far)
    far.run("mount", "--mkdir", "-t", "tmpfs", "-o", "mode=711", "tmpfs", root)
    for size_kib in (4 << power for power in itertools.count()):
        far.run("mount", "-o", f"remount,size={size_kib}k", root)
        done = far.run("halite", "pull", tmp_path, check=False)
        if done.returncode == 0:
            break
        assert "No space left" in done.stderr
        assert not far.run("find", root, "-type", "f", "!", "-path", "*/media/*").stdout
    assert size_kib > 512
    far.halite("verify", with_memory[0])


def test_a_directory_is_listed_restored_from_and_pruned(virt, far, shut_off, refused, tmp_path):
    for name in "abc":
        host.run(
            "qemu-io",
            "-f",
            "raw" if name == "a" else "qcow2",
            "-c",
            f"write -P {ord(name)} 0 1",
            shut_off.disk(),
        )
        virt.halite("push", take(shut_off, name), tmp_path)
    (domain,) = json.loads(virt.halite("list", "--json", tmp_path))["domains"]
    assert [entry["parent"] for entry in domain["checkpoints"]] == [None, "a", "b"]
    refused("restore", tmp_path, says="name one checkpoint")
    (tmp_path / "objects/notes.txt").write_text("someone else's")
    pruned = json.loads(virt.halite("prune", "--json", "--keep-last=1", tmp_path))
    assert len(pruned["deleted"]) == 2 and 8 * MIB < pruned["freed_bytes"] < 9 * MIB
    far.halite("restore", tmp_path)
    assert read_disk(Domain(far, shut_off.name)) == ord("c")
    virt.halite("delete", tmp_path / f"{shut_off.name}@c")
    assert files_in(tmp_path) == [tmp_path / "objects/notes.txt"]
