# SPDX-License-Identifier: LGPL-2.1-or-later
"""Clones a cloud image and checks that each guest is its own, for tests/vm/ and tests/host/."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from workloads import cloud, host, network
from workloads.domains import CloudDomain

CLONES = 5
STEPS = {"entropy", "hostname", "machine-id", "ssh-keys", "mac", "lease"}
_FACTS = (
    "cat /proc/sys/kernel/hostname /etc/machine-id /sys/class/net/eth0/address;"
    " grep ^127.0.1.1 /etc/hosts; cat /proc/sys/kernel/random/uuid"
)


@dataclass(frozen=True)
class Identity:
    """What lasts through a reboot."""

    host_name: str
    machine_id: str
    mac: str
    hosts_line: str
    host_keys: frozenset[str]


def _examine(guest: CloudDomain, address: str) -> tuple[Identity, str]:
    """Also returns random bytes. The keys are those that sshd presents."""
    host_name, machine_id, mac, hosts_line, random = guest.ssh(_FACTS, address).splitlines()
    scan = guest.libvirtd.run("ssh-keyscan", "-T", 300, "-t", "ed25519,ecdsa", address).stdout
    keys = frozenset(line.split()[2] for line in scan.splitlines() if not line.startswith("#"))
    assert len(keys) == 2, scan
    assert (host_name, mac) == (hosts_line.split()[-1], guest.mac()), (host_name, hosts_line, mac)
    return Identity(host_name, machine_id, mac, hosts_line, keys), random


def _check_distinct(guests: Sequence[CloudDomain], addresses: Sequence[str]) -> list[Identity]:
    found = [_examine(guest, address) for guest, address in zip(guests, addresses, strict=True)]
    identities = [identity for identity, _ in found]
    for values in (
        addresses,
        [random for _, random in found],
        [identity.host_name for identity in identities],
        [identity.machine_id for identity in identities],
        [key for identity in identities for key in identity.host_keys],
    ):
        assert len(set(values)) == len(values), values
    return identities


def _address(guest: CloudDomain) -> str:
    address = guest.address()
    assert address, f"{guest.name} has no lease"
    return address


def _leases_of(guest: CloudDomain) -> set[tuple[str, str | None]]:
    mac = guest.mac()
    return {
        (lease["ip-address"], lease.get("client-id"))
        for lease in network.leases(guest.libvirtd)
        if lease.get("mac-address") == mac
    }


def _reboot(guests: Sequence[CloudDomain]) -> None:
    """Every other one loses power, and gets a new QEMU. cloud-init runs before sshd starts."""
    for number, guest in enumerate(guests):
        if number % 2:
            guest.virsh("destroy")
            guest.virsh("start")
        else:
            guest.ssh("touch /run/not-rebooted; systemctl --no-block reboot")
    for guest in guests:
        guest.wait_ssh("test ! -e /run/not-rebooted")


def check_with_agent(template: CloudDomain) -> None:
    """`template` has booted. It is rebooted, and its clones are removed."""
    virt = template.libvirtd
    template.halite("checkpoint", "--name=agent")
    leases = _leases_of(template)
    clones = [CloudDomain(virt, f"{template.name}-{n + 1}") for n in range(CLONES)]
    with ExitStack() as stack:
        for clone in clones:
            stack.callback(clone.remove)
        names = [clone.name for clone in clones]
        command = ("halite", "clone", "--json", f"{template.name}@agent", *names)
        made = json.loads(virt.run(*command, timeout_s=cloud.BOOT_TIMEOUT_S).stdout)["clones"]
        for entry in made:
            # A busy host may be too slow to set the clock to within half a second.
            assert set(entry["renewed"]) >= STEPS and set(entry["failed_steps"]) <= {"clock"}, entry

        guests = [template, *clones]
        addresses = [_address(template), *(entry["addresses"][0] for entry in made)]
        before = _check_distinct(guests, addresses)
        assert [identity.host_name for identity in before[1:]] == names
        assert addresses == [_address(guest) for guest in guests]
        assert _leases_of(template) >= leases

        _reboot(guests)
        assert _check_distinct(guests, [_address(guest) for guest in guests]) == before
        assert _leases_of(template) >= leases


def check_without_agent(template: CloudDomain) -> None:
    """Stops the agent of a template that runs."""
    virt = template.libvirtd
    template.ssh("systemctl mask --runtime --now qemu-guest-agent")
    host.wait_for(lambda: "state='disconnected'" in template.virsh("dumpxml"), "the agent to stop")
    template.halite("checkpoint", "--name=no-agent", "--trace-ms=0")
    before = virt.virsh("list", "--all", "--name"), virt.run("ls", template.directory).stdout
    command = ("halite", "clone", f"--count={CLONES}", f"{template.name}@no-agent")
    done = virt.run(*command, check=False)
    assert done.returncode == 1 and "would share its keys" in done.stderr, done.stderr
    assert "install and start qemu-guest-agent" in done.stderr, done.stderr
    assert before == (
        virt.virsh("list", "--all", "--name"),
        virt.run("ls", template.directory).stdout,
    )
