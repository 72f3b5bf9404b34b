# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite restore --as, and checkpoints of disks alone."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from accelerators import debian_accel
from transfer_steps import guest_of, kill, push, take
from virsh_steps import read_disk, write_disk

from workloads import host
from workloads.domains import DebianDomain, Domain, disk_xml, wait_for_boot
from workloads.synthetic import Control

NIC = "<interface type='user'><model type='virtio'/><rom enabled='no'/></interface>"
AGENT = "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"
ONLY_DISKS = ("--disks-only", "--no-quiesce")


def guest_in(domain):
    return Control(
        Path(ElementTree.fromstring(domain.definition()).find(".//serial/source").get("path"))
    )


def state_of(domain):
    return domain.virsh("domid"), domain.virsh("dumpxml"), read_disk(domain), domain.guest.check()


@pytest.mark.parametrize("options", [(), ONLY_DISKS], ids=["memory", "disks"])
def test_a_separate_domain_leaves_the_original_alone(virt, with_disk, new_domain, refused, options):
    domain = with_disk(devices=lambda _: NIC)
    write_disk(domain, 1)
    accesses = domain.guest.touch(100)
    label = take(domain, "a", *options)
    write_disk(domain, 2)
    domain.guest.touch(100)
    before, copy = state_of(domain), new_domain(Domain)

    refused("restore", "--as", domain.name, label, says="another name")
    refused("restore", "--as", "../x", label, says="cannot name a domain")
    refused("restore", "--as", "x", "--force", label, says="replaces no guest", status=2)
    report = json.loads(virt.halite("restore", "--json", "--as", copy.name, label))
    assert report["uuid"] == copy.virsh("domuuid") != domain.virsh("domuuid")
    wait_for_boot(guest_in(copy))
    assert (guest_in(copy).check() == accesses) == (not options)
    assert read_disk(copy) == 1
    for xml in (copy.virsh("dumpxml"), copy.definition()):
        assert "<link state='down'/>" in xml
    write_disk(copy, 3)
    assert state_of(domain) == before
    virt.halite("verify", label)


def test_disks_alone_are_listed_pushed_pruned_and_booted(virt, far, with_disk, refused):
    domain = with_disk()
    remote, same_qemu = domain.directory / "remote", domain.virsh("domid")
    before = domain.disk()
    refused("checkpoint", domain.name, "--disks-only", says="qemu-guest-agent is not running")
    assert domain.disk() == before
    take(domain, "whole")
    for name in "ab":
        write_disk(domain, ord(name))
        take(domain, name, *ONLY_DISKS)
    accesses = domain.guest.touch(100)
    take(domain, "later")
    assert domain.virsh("domid") == same_qemu
    push(virt, domain.name, remote)
    for place in (domain.name, f"{remote}/{domain.name}"):
        virt.halite("prune", "--keep-last=1", f"{place}@[ab]")
    for place in (domain.name, remote):
        (listed,) = json.loads(virt.halite("list", "--json", place))["domains"]
        assert [each["state"] for each in listed["checkpoints"]] == ["running", "disks", "running"]
    virt.halite("verify", f"{domain.name}@b", f"{domain.name}@later", remote)

    write_disk(domain, 9)
    virt.halite("restore", "--force", f"{domain.name}@b")
    far.halite("restore", f"{remote}/{domain.name}@b")
    for each, guest in ((domain, domain.guest), (Domain(far, domain.name), guest_of(far))):
        assert each.virsh("domstate", "--reason") == "running (booted)"
        wait_for_boot(guest)
        assert read_disk(each) == ord("b") and guest.check() != accesses


@pytest.mark.slow
def test_disks_that_are_not_in_the_definition_or_the_checkpoint(virt, with_disk, new_domain):
    domain = with_disk(devices=lambda each: disk_xml(each.new_disk("other"), "vdb"))
    write_disk(domain, 1)
    domain.virsh("undefine")
    label, copy = take(domain, "a", *ONLY_DISKS, "--skip-disk=vdb"), new_domain(Domain)
    push(virt, label, domain.directory / "remote")
    done = virt.run("halite", "restore", "--as", copy.name, f"{domain.directory}/remote/{label}")
    assert "disk vdb is left off" in done.stderr and "vdb" not in copy.virsh("domblklist")
    assert (copy.state(), read_disk(copy)) == ("running", 1)


@pytest.mark.slow
def test_the_agent_quiesces_the_disks_and_the_guest_is_always_thawed(virt, new_domain, refused):
    domain = new_domain(DebianDomain).define(debian_accel(), devices=AGENT).enable().start()
    guest = domain.guest
    guest.run("modprobe virtio_console; until ls /dev/vport*p1; do sleep 1; done")
    # The hook holds a freeze back for as long as /run/hold is there.
    guest.run(
        "printf '#!/bin/sh\\necho $1 >>/run/calls\\n"
        "while [ -e /run/hold ]; do sleep 0.2; done\\n' >/hook; chmod +x /hook\n"
        "qemu-ga --daemonize --statedir /run --path /dev/vport*p1 --fsfreeze-hook=/hook"
    )
    host.wait_for(lambda: "state='connected'" in domain.virsh("dumpxml"), "the agent", interval=0.2)

    def is_frozen():
        asked = domain.virsh("qemu-agent-command", '{"execute": "guest-fsfreeze-status"}')
        return json.loads(asked)["return"] == "frozen"

    def begin():
        guest.run("rm -f /run/calls; touch /run/hold")
        command = virt.spawn("halite", "checkpoint", "--disks-only", domain.name)
        guest.run("until [ -s /run/calls ]; do sleep 0.2; done")
        return command

    # It is only in the guest's page cache.
    guest.run("echo not-yet-written >/note")
    report = json.loads(domain.halite("checkpoint", "--json", "--disks-only", "--name=a"))
    assert guest.run("cat /run/calls").split() == ["freeze", "thaw"] and not is_frozen()
    virt.run("qemu-img", "convert", "-U", report["disks"][0]["frozen"], domain.directory / "flat")
    assert host.run("/sbin/debugfs", "-R", "cat /note", domain.directory / "flat").endswith(
        "not-yet-written\n"
    )

    kill(begin())
    guest.run("rm /run/hold; until grep thaw /run/calls; do sleep 0.2; done")
    assert not is_frozen()
    domain.halite("prune")

    command = begin()
    kill(command)
    virt.kill("libvirtd")
    guest.run("rm /run/hold")
    virt.start_libvirtd()
    host.wait_for(lambda: "state='connected'" in domain.virsh("dumpxml"), "the agent", interval=0.2)
    assert is_frozen()
    domain.halite("prune")
    assert not is_frozen()

    # A command that lives through a restart of libvirtd thaws the guest itself.
    with begin() as command:
        virt.kill("libvirtd")
        guest.run("rm /run/hold")
        virt.start_libvirtd()
        said = command.communicate()[0]
    assert command.returncode == 1 and "may still be frozen" not in said and not is_frozen()

    domain.virsh("domfsfreeze")
    refused("checkpoint", domain.name, "--disks-only", says="another program has frozen")
    assert is_frozen()
    domain.virsh("domfsthaw")

    # A schedule takes what it can get, and says so.
    domain.halite("schedule", "--every=52w", "--disks-only")
    domain.halite("schedule", "--run")
    domain.virsh("suspend")
    refused("schedule", domain.name, "--run", says="taken without quiescing")
    assert "not quiesced" in domain.halite("list")
    domain.halite("schedule", "--remove")
