# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite restore does no harm: what it checks first, what it puts back, and what it sets right."""

import json
import os
import pwd
import re
import shutil
import time
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
from accelerators import debian_accel
from virsh_steps import checkpoint, damage, footprint, read_disk, write_disk

from workloads import host, preload
from workloads.domains import DebianDomain, Domain, SyntheticDomain, disk_xml
from workloads.synthetic import Workload

AGENT = "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"


def test_running_guest_is_kept_if_the_host_lacks_what_the_checkpoint_needs(
    virt, new_domain, best_accel, refused
):
    domain = new_domain()
    media, logs = domain.directory / "media", domain.directory / "logs"
    virt.run("install", "-d", "-m", "777", media, logs)
    iso, initrd, base = media / "install.iso", media / "initrd", media / "base.img"
    for path in (iso, initrd, base):
        path.write_bytes(bytes(4096))
    read_only = domain.directory / "read-only.qcow2"
    host.run("qemu-img", "create", "-f", "qcow2", "-b", base, "-F", "raw", read_only)
    virt.run("ip", "link", "add", "lan", "type", "bridge")
    domain.define(
        best_accel,
        devices=disk_xml(domain.new_disk("disk.qcow2"))
        + disk_xml(read_only, "vdb", extra="<readonly/>")
        + f"<disk device='cdrom'><source file='{iso}'/><target dev='sda' bus='sata'/></disk>"
        + f"<channel type='file'><source path='{logs}/out'/><target type='virtio'/></channel>"
        + "<interface type='bridge'><source bridge='lan'/><model type='virtio'/></interface>",
    )
    virt.define(domain.definition().replace("<cmdline>", f"<initrd>{initrd}</initrd><cmdline>"))
    path = domain.directory / "checkpoint"
    checkpoint(domain.enable().start(), path)
    before = footprint(domain)

    def check_refused(words):
        refused("restore", "--force", path, says=words)
        assert footprint(domain)[:-1] == before[:-1]

    for needed in (iso, initrd, base, logs, virt.bin / "qemu-system-x86_64-halite"):
        away = needed.rename(domain.directory / "away")
        try:
            check_refused(f"{needed}: No such file")
        finally:
            away.rename(needed)
    media.chmod(0o700)
    check_refused(f"{media} is closed to QEMU's user")
    media.chmod(0o755)
    virt.run("ip", "link", "delete", "lan")
    check_refused("the host has no 'lan'")
    assert footprint(domain) == before

    virt.run("ip", "link", "add", "lan", "type", "bridge")
    virt.halite("restore", "--force", path)
    domain.guest.check()


def test_running_guest_is_kept_if_the_domain_was_renamed(virt, with_disk, refused):
    domain = with_disk()
    path, old_name = domain.directory / "checkpoint", domain.name
    checkpoint(domain, path)
    domain.virsh("destroy")
    domain.virsh("domrename", "renamed")
    domain.name = "renamed"
    before = footprint(domain.start())
    refused("restore", "--force", path, says="virsh domrename")
    assert footprint(domain) == before
    domain.virsh("destroy")
    refused("restore", path, says="virsh domrename")
    domain.virsh("domrename", old_name)
    domain.name = old_name
    virt.halite("restore", path)
    domain.guest.check()


def test_running_guest_is_kept_if_any_byte_of_the_image_is_wrong(virt, with_disk, refused):
    domain = with_disk()
    path = domain.directory / "checkpoint"
    checkpoint(domain, path)
    damage(path)
    before = footprint(domain)
    refused("restore", "--force", path, says="checksum")
    assert footprint(domain) == before
    domain.guest.check()
    virt.halite("restore", "--force", "--no-verify", "--paused", path)
    host.wait_for(lambda: domain.status()["restore"]["lost-blocks"], "the damage to be found")


def devices_of(xml):
    devices = ElementTree.fromstring(xml).find("devices")
    disks = {
        disk.find("target").get("dev"): disk.find("source").get("file")
        for disk in devices.findall("disk")
    }
    return disks, [mac.get("address") for mac in devices.findall("interface/mac")]


def test_next_boot_has_the_devices_of_the_restored_guest(virt, with_disk):
    def nic(number):
        mac = f"<mac address='52:54:00:00:00:0{number}'/>"
        return f"<interface type='user'>{mac}<model type='virtio'/></interface>"

    def others(domain):
        read_only = disk_xml(domain.new_disk("read-only"), "vdc", extra="<readonly/>")
        return disk_xml(domain.new_disk("second"), "vdb") + read_only + nic(1)

    domain = with_disk(devices=others)
    path, later = domain.directory / "checkpoint", domain.new_disk("later")
    checkpoint(domain, path)
    domain.virsh("destroy")
    for target in ("vdb", "vdc"):
        domain.virsh("detach-disk", target, "--config")
    domain.virsh("detach-interface", "user", "--config")
    # These take the slots that have come free.
    for device in (disk_xml(later, "vdd"), nic(2)):
        virt.run("virsh", "attach-device", domain.name, "/dev/stdin", "--config", stdin=device)
    domain.virsh("desc", "--config", "--title", "edited since")

    said = virt.halite("restore", path)
    assert f"vdd ({later}) is not in the checkpoint" in said and later.exists()
    restored = devices_of(domain.virsh("dumpxml"))
    assert list(restored[0]) == ["vda", "vdb", "vdc"]
    domain.virsh("destroy")
    assert devices_of(domain.start().virsh("dumpxml")) == restored
    assert domain.virsh("desc", "--title") == "edited since"


class Firmware:
    """A paused UEFI machine with a TPM, and a checkpoint from before both had other contents."""

    def __init__(self, domain):
        virt = domain.libvirtd
        self.domain, self.path = domain, domain.directory / "checkpoint"
        self.variables = domain.directory / "variables"
        template = Path("/usr/share/OVMF/OVMF_VARS_4M.fd")
        if not template.exists() or not shutil.which("swtpm_setup"):
            pytest.skip("needs OVMF and swtpm")
        self.first_variables = template.read_bytes()
        self.variables.write_bytes(self.first_variables)
        virt.define(
            f"<domain type='qemu'><name>{domain.name}</name><memory unit='MiB'>64</memory>"
            "<features><acpi/></features><os><type arch='x86_64' machine='q35'>hvm</type>"
            "<loader readonly='yes' type='pflash'>/usr/share/OVMF/OVMF_CODE_4M.fd</loader>"
            f"<nvram>{self.variables}</nvram></os><devices>{disk_xml(domain.new_disk('disk'))}"
            "<tpm model='tpm-crb'><backend type='emulator' version='2.0'/></tpm></devices></domain>"
        )
        self.tpm = virt.inside(f"/var/lib/libvirt/swtpm/{domain.virsh('domuuid')}")
        domain.enable().virsh("start", "--paused")
        checkpoint(domain, self.path)
        self.first_tpm = self.tpm_state()
        domain.virsh("destroy")
        # libvirt makes a new TPM, with seeds of its own.
        shutil.rmtree(self.tpm)
        self.variables.write_bytes(self.first_variables[:-5] + b"later")
        domain.virsh("start", "--paused")
        write_disk(domain, 2)
        assert self.tpm_state() != self.first_tpm

    def tpm_state(self):
        return (self.tpm / "tpm2/tpm2-00.permall").read_bytes()


@pytest.fixture
def firmware(new_domain):
    return Firmware(new_domain(Domain))


def test_paused_restore_takes_the_firmware_back_with_the_disks(virt, firmware):
    domain, later_tpm = firmware.domain, firmware.tpm_state()
    virt.halite("restore", "--force", "--paused", firmware.path)
    domain.virsh("destroy")
    assert read_disk(domain) == 0
    assert firmware.variables.read_bytes() == firmware.first_variables
    assert firmware.tpm_state() == firmware.first_tpm != later_tpm


def test_checkpoint_of_a_shut_off_domain_has_its_firmware(virt, firmware):
    domain = firmware.domain
    domain.virsh("destroy")
    then = firmware.variables.read_bytes(), firmware.tpm_state()
    domain.halite("checkpoint", "--name=off")
    shutil.rmtree(firmware.tpm)
    firmware.variables.write_bytes(firmware.first_variables)
    virt.halite("restore", f"{domain.name}@off")
    assert (firmware.variables.read_bytes(), firmware.tpm_state()) == then
    domain.virsh("start", "--paused")
    assert read_disk(domain) == 2


def test_restore_follows_no_link_that_qemus_user_has_planted(virt, firmware, refused):
    victim = firmware.domain.directory / "victim"
    victim.write_text("root's")
    firmware.variables.unlink()
    firmware.variables.symlink_to(victim)
    os.lchown(firmware.variables, pwd.getpwnam(virt.qemu_user).pw_uid, -1)
    refused("restore", "--force", "--paused", firmware.path, says="another user's symbolic link")
    assert (victim.read_text(), firmware.domain.state()) == ("root's", "paused")


@pytest.fixture
def start_fails_late(virt, save_format):
    """arm(domain, n) has a hook of libvirt's refuse n starts, after QEMU has loaded the image."""
    hook = virt.inside("/etc/libvirt/hooks/qemu")

    def arm(domain, count):
        tally = virt.directory / f"{domain.name}.starts"
        hook.parent.mkdir(exist_ok=True)
        hook.write_text(
            f'#!/bin/sh\n[ "$1 $2" = "{domain.name} started" ] || exit 0\necho >>{tally}\n'
            f'[ "$(wc -l <{tally})" -gt {count} ] || {{ echo not today >&2; exit 1; }}\n'
        )
        hook.chmod(0o755)
        virt.start_libvirtd({"save_image_format": save_format})

    yield arm
    hook.unlink(missing_ok=True)
    virt.start_libvirtd({"save_image_format": save_format})


@pytest.mark.parametrize("transient", [False, True], ids=["persistent", "transient"])
def test_restore_that_fails_even_so_brings_the_guest_back(
    firmware, start_fails_late, refused, transient
):
    def kept():
        files = sorted(domain.directory.iterdir())
        return files, domain.disk(), firmware.variables.read_bytes(), firmware.tpm_state()

    domain = firmware.domain
    before, definition = kept(), domain.definition()
    if transient:
        domain.virsh("undefine", "--keep-nvram", "--keep-tpm")
    start_fails_late(domain, 1)
    refused("restore", "--force", firmware.path, says="has been resumed")
    assert (domain.state(), kept(), read_disk(domain)) == ("paused", before, 2)
    assert re.search(r"Managed save: +no", domain.virsh("dominfo"))
    assert ("Persistent:     no" in domain.virsh("dominfo")) == transient
    assert transient or domain.definition() == definition


@pytest.mark.parametrize("failures", [1, 2])
def test_the_guest_keeps_its_memory_when_a_restore_fails_late(
    with_disk, start_fails_late, refused, failures
):
    domain = with_disk()
    domain.halite("checkpoint", "--name=c", "--trace-ms=0")
    write_disk(domain, 2)
    accesses = domain.guest.touch(100)
    start_fails_late(domain, failures)
    words = "has been resumed" if failures == 1 else "'virsh start' resumes it"
    refused("restore", "--force", f"{domain.name}@c", says=words)
    if failures == 2:
        domain.virsh("start")
    assert (domain.guest.check(), read_disk(domain)) == (accesses, 2)
    assert domain.disk(inactive=True) == domain.disk()


def with_arguments(domain, *arguments):
    added = "".join(f"<qemu:arg value='{argument}'/>" for argument in arguments)
    end = "</qemu:commandline>"
    domain.libvirtd.define(domain.definition().replace(end, added + end))
    return domain


@pytest.mark.parametrize("options", [[], ["--no-verify"]])
def test_running_guest_is_kept_if_qemus_arguments_name_a_file_that_has_gone(
    virt, new_domain, best_accel, refused, options
):
    """That guest needs the file too, so it could not be brought back."""
    domain = new_domain()
    config = domain.directory / "config.ign"
    config.write_text("{}")
    domain.define(best_accel, devices=disk_xml(domain.new_disk("disk"))).enable()
    with_arguments(domain, "-fw_cfg", f"name=opt/com.coreos/config,file={config}").start()
    domain.halite("checkpoint", "--name=c", "--trace-ms=0")
    accesses = domain.guest.touch(100)
    config.unlink()
    before = footprint(domain)
    refused("restore", "--force", *options, f"{domain.name}@c", says=str(config))
    assert (footprint(domain), domain.guest.check()) == (before, accesses)
    assert virt.virsh("list", "--all", "--name").split() == [domain.name]


def test_running_guest_is_kept_if_a_checkpoint_without_memory_would_not_boot(
    with_disk, start_fails_late, refused
):
    domain = with_disk()
    domain.virsh("destroy")
    domain.halite("checkpoint", "--name=c")
    config = domain.directory / "config.ign"
    config.write_text("{}")
    with_arguments(domain, "-fw_cfg", f"name=opt/config,file={config}").start()
    write_disk(domain, 2)
    accesses = domain.guest.touch(100)
    away = config.rename(config.with_name("away"))
    refused("restore", "--force", "--running", f"{domain.name}@c", says=str(config))
    away.rename(config)
    start_fails_late(domain, 1)
    refused("restore", "--force", "--running", f"{domain.name}@c", says="has been resumed")
    assert (domain.guest.check(), read_disk(domain)) == (accesses, 2)

    domain.libvirtd.halite("restore", "--force", "--running", f"{domain.name}@c")
    assert (domain.state(), read_disk(domain)) == ("running", 0)
    assert re.search(r"Persistent: +yes.*Managed save: +no", domain.virsh("dominfo"), re.DOTALL)


def test_a_medium_that_only_a_boot_needs_does_not_fail_the_test_start(virt, with_disk):
    def cdrom(domain):
        (domain.directory / "iso").write_bytes(bytes(4096))
        source = f"<source file='{domain.directory}/iso' startupPolicy='requisite'/>"
        return f"<disk device='cdrom'>{source}<target dev='sda' bus='sata'/></disk>"

    domain = with_disk(devices=cdrom)
    domain.halite("checkpoint", "--name=c", "--trace-ms=0")
    (domain.directory / "iso").unlink()
    virt.halite("restore", "--force", f"{domain.name}@c")
    domain.guest.check()


def test_a_forced_restore_is_not_taken_for_a_save(virt, new_domain, best_accel):
    domain = new_domain()
    domain.define(best_accel, devices=disk_xml(domain.new_disk("disk")))
    domain.halite("checkpoint", "--name=c")
    virt.halite("restore", "--force", f"{domain.start().name}@c")
    domain.halite("checkpoint", "--name=d")


def killed_restore(virt, step, *arguments):
    killer = preload.prefix(Path(__file__).with_name("kill-at-step.c"), STEP=step)
    assert "killed after" in virt.run(*killer, "halite", "restore", *arguments, check=False).stderr


def test_a_kill_in_the_save_leaves_a_guest_that_boots_from_its_own_disks(virt, with_disk):
    domain = with_disk()
    domain.halite("checkpoint", "--name=c", "--trace-ms=0")
    write_disk(domain, 2)
    accesses = domain.guest.touch(100)
    killed_restore(virt, "virDomainManagedSave", "--force", f"{domain.name}@c")
    assert domain.start().guest.check() == accesses
    domain.virsh("destroy")
    assert read_disk(domain.start()) == 2


def test_writes_of_both_guests_outlive_a_kill_between_them(virt, with_disk):
    domain = with_disk()
    domain.halite("checkpoint", "--name=c", "--trace-ms=0")
    write_disk(domain, 2)
    killed_restore(virt, "virDomainRestoreFlags", "--force", f"{domain.name}@c")
    write_disk(domain, 3)
    restored = domain.disk()
    domain.virsh("destroy")
    assert read_disk(domain.start()) == 2
    assert f"latest data in {restored}" in domain.halite("prune")
    host.run("qemu-io", "-r", "-c", "read -P 3 0 64k", restored)


def test_the_next_command_finishes_a_killed_restore_of_a_file(virt, with_disk):
    domain = with_disk()
    checkpoint(domain, path := domain.directory / "checkpoint")
    killed_restore(virt, "virDomainRestoreFlags", "--force", path)
    domain.halite("checkpoint", "--name=c", "--trace-ms=0")
    assert re.search(r"Managed save: +no", domain.virsh("dominfo"))


def test_the_next_command_leaves_a_managed_save_of_the_users_alone(virt, with_disk):
    domain = with_disk()
    domain.halite("checkpoint", "--name=c", "--trace-ms=0")
    killed_restore(virt, "virDomainCreateXML", "--force", f"{domain.name}@c")
    domain.virsh("managedsave")
    domain.halite("prune")
    assert re.search(r"shut off.*Managed save: +yes", domain.virsh("dominfo"), re.DOTALL)


@pytest.mark.parametrize("is_older", [False, True], ids=["intent", "older-intent"])
def test_undoing_a_killed_restore_puts_the_firmware_back(virt, firmware, is_older):
    domain = firmware.domain
    virt.halite("adopt", "--name=c", firmware.path)
    domain.virsh("destroy")
    later = firmware.variables.read_bytes(), firmware.tpm_state()
    killed_restore(virt, "virDomainRestoreFlags", "--paused", f"{domain.name}@c")
    if is_older:
        path = Path(virt.env["HALITE_CATALOGUE"], domain.virsh("domuuid"), "catalogue.json")
        record = json.loads(path.read_text())
        del record["intent"]["defines"], record["intent"]["machine"]
        path.write_text(json.dumps(record))
    domain.virsh("destroy")
    domain.halite("prune")
    assert (read_disk(domain), firmware.variables.read_bytes(), firmware.tpm_state()) == (2, *later)


def test_what_the_running_guest_holds_does_not_fail_the_test_start(virt, new_domain, best_accel):
    domain = new_domain()
    log = domain.directory / "log"
    devices = (
        disk_xml(domain.new_disk("disk"))
        + disk_xml(domain.new_disk("skipped"), "vdb")
        + "<graphics type='vnc' port='5999' listen='127.0.0.1'/><video><model type='none'/></video>"
        + f"<channel type='file'><source path='{log}'/><target type='virtio'/></channel>"
    )
    domain.define(best_accel, devices=devices).enable()
    for arguments in ([], ["-netdev", "user,id=n,restrict=on,hostfwd=tcp:127.0.0.1:2222-:22"]):
        accesses = with_arguments(domain, *arguments).start().guest.touch(100)
        name = f"c{len(arguments)}"
        domain.halite("checkpoint", f"--name={name}", "--skip-disk=vdb", "--trace-ms=0")
        domain.guest.touch(100)
        virt.halite("restore", "--force", f"{domain.name}@{name}")
        assert domain.guest.check() == accesses
        domain.virsh("destroy")


def test_a_guest_that_cannot_be_saved_is_not_given_up(virt, with_disk, refused):
    """Nor does the test start, which comes first, touch its sockets and logs."""
    domain = with_disk()
    domain.virsh("destroy")
    qmp, log = domain.directory / "qmp", domain.directory / "log"
    arguments = ("-qmp", f"unix:{qmp},server=on,wait=off", "-chardev", f"file,path={log},id=log")
    with_arguments(domain, *arguments).start().halite("checkpoint", "--name=c", "--trace-ms=0")
    log.write_text("so far")
    accesses, before = domain.guest.touch(100), footprint(domain)
    saves = "/var/lib/libvirt/qemu/save"
    virt.run("mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", saves)
    try:
        refused("restore", "--force", f"{domain.name}@c", says="virsh destroy")
    finally:
        virt.run("umount", saves)
    assert log.read_text() == "so far"
    assert (footprint(domain), domain.guest.check()) == (before, accesses)


@pytest.mark.parametrize("is_file", [True, False], ids=["file", "catalogue"])
def test_without_force_the_firmware_that_a_restore_overwrites_is_kept(virt, firmware, is_file):
    domain = firmware.domain
    if not is_file:
        virt.halite("adopt", "--name=c", firmware.path)
    domain.virsh("destroy")
    later = firmware.variables.read_bytes(), firmware.tpm_state()
    source = firmware.path if is_file else f"{domain.name}@c"
    kept = json.loads(virt.halite("restore", "--paused", "--json", source))["kept"]
    domain.virsh("destroy")
    assert (read_disk(domain), firmware.tpm_state()) == (0, firmware.first_tpm)
    virt.halite("restore", "--force", f"{domain.name}@{kept}")
    assert (read_disk(domain), firmware.variables.read_bytes(), firmware.tpm_state()) == (2, *later)


def test_transient_domain_that_is_replaced_stays_transient(virt, with_disk):
    domain = with_disk()
    domain.virsh("undefine")
    checkpoint(domain, domain.directory / "checkpoint")
    virt.halite("restore", "--force", domain.directory / "checkpoint")
    assert re.search(r"Persistent: +no", domain.virsh("dominfo"))
    domain.guest.check()


def test_restore_says_when_it_cannot_set_the_clock(virt, with_disk):
    domain = with_disk(devices=lambda _: AGENT)
    path = domain.directory / "checkpoint"
    checkpoint(domain, path)
    assert "no guest agent is running" in virt.run("halite", "restore", "--force", path).stderr
    assert not virt.run("halite", "restore", "--force", "--keep-clock", path).stderr


@pytest.mark.slow
def test_restore_sets_the_clock_through_the_guest_agent(virt, new_domain):
    domain = new_domain(DebianDomain).define(debian_accel(), devices=AGENT).enable().start()
    guest, path = domain.guest, domain.directory / "saved"
    guest.run("modprobe virtio_console; until ls /dev/vport*p1; do sleep 1; done")
    guest.run("qemu-ga --daemonize --statedir /run --path /dev/vport*p1")
    host.wait_for(lambda: "state='connected'" in domain.virsh("dumpxml"), "the agent", interval=0.2)

    def is_behind():
        return time.time() > int(guest.run("date +%s")) + 2

    # As if it had been parked for an hour.
    guest.run("date --set='1 hour ago'")
    checkpoint(domain, domain.directory / "checkpoint")
    domain.virsh("save", path)
    for file in (path, domain.directory / "checkpoint"):
        assert "clock has been set" in virt.halite("restore", "--force", file)
        assert not is_behind()
    virt.halite("restore", "--force", "--keep-clock", domain.directory / "checkpoint")
    assert is_behind()
    assert "paused" in virt.run("halite", "restore", "--force", "--paused", file).stderr


def test_commands_work_in_a_session(make_libvirtd, best_accel):
    with make_libvirtd() as virt:
        virt.use_session("nobody")
        domain = SyntheticDomain(virt)
        disk, path = domain.directory / "disk.qcow2", domain.directory / "saved"
        virt.run("qemu-img", "create", "-f", "qcow2", disk, "16M")
        workload = Workload(fill_mib=32, idle=True)
        domain.define(best_accel, workload, devices=disk_xml(disk)).enable().start()
        assert "qemu:///session" in domain.halite("doctor")
        accesses = domain.guest.touch(1000)
        domain.halite("save", path, "--trace-ms=100")
        virt.halite("restore", path)
        write_disk(domain, 1)
        assert checkpoint(domain, path, "--force")["save"]["mode"] == "lazy"
        write_disk(domain, 2)
        virt.halite("restore", "--force", path)
        assert domain.status()["restore"]["mode"] == "lazy"
        assert (read_disk(domain), domain.guest.check()) == (1, accesses)

        # A session keeps its managed saves and its logs elsewhere.
        domain.virsh("managedsave")
        assert "a Halite image" in domain.halite("doctor")
        (saved,) = virt.directory.glob("home/.config/libvirt/qemu/save/*.save")
        damage(saved)
        domain.virsh("start")
        with pytest.raises((OSError, EOFError)):
            domain.guest.check()
        host.wait_for(lambda: domain.state() == "shut off", "QEMU to exit")
        assert "checksum" in virt.run("halite", "status", check=False).stdout
        domain.halite("disable")
