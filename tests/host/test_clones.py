# SPDX-License-Identifier: LGPL-2.1-or-later
"""Clones under KVM and AppArmor, where QEMU may open neither its template nor another's disk."""

import json

import pytest
from host_steps import assert_restored_lazily

from workloads import clones, host
from workloads.realhost.guest import Guest
from workloads.realhost.machine import TIMEOUT_S

DEVICES = (
    "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"
    "<interface type='bridge'><source bridge='clones'/><model type='virtio'/></interface>"
)
NAMES = ("twin-1", "twin-2")


@pytest.fixture
def template(machine, new_guest):
    guest = new_guest("warm").define()
    xml = guest.virsh("dumpxml").replace("</devices>", f"{DEVICES}</devices>")
    guest.redefine(xml.replace("</uuid>", "</uuid><genid/>"))
    guest.halite("enable")
    guest.run("ip link add clones up type bridge; ip address add 192.0.2.2/24 dev clones")
    catalogue = f"/var/lib/halite/{guest.virsh('domuuid')}"
    yield guest
    guest.run(f"ip link delete clones; rm -rf {catalogue}")


def test_clones_on_one_bridge(machine, new_guest, template):
    twins = [new_guest(name) for name in NAMES]
    template.start().shell(f"mount -t sysfs sys /sys\n{clones.DHCP_CLIENT}")
    host.wait_for(
        lambda: "state='connected'" in template.virsh("dumpxml"), "the agent", TIMEOUT_S, interval=2
    )
    digest = template.digest()
    template.halite("checkpoint", "--name=warm")
    template.shell(clones.DHCP_SERVER)

    made = json.loads(template.run("halite clone --json --count 2 warm@warm twin"))["clones"]
    assert [(c["name"], c["shared"], c["notes"]) for c in made] == [(n, True, []) for n in NAMES]
    facts = [twin.shell(clones.IDENTITY).splitlines() for twin in twins]
    assert all(ours != theirs for ours, theirs in zip(*facts, strict=True))
    assert len({entry["addresses"][0] for entry in made}) == 2
    for twin, entry in zip(twins, made, strict=True):
        template.shell(f"busybox ping -c 1 -W 60 {entry['addresses'][0]}")
        assert "(enforce)" in machine.run(f"cat /proc/{twin.pid()}/attr/current")
        assert_restored_lazily(twin, digest)
        # The noise alone is 8 MiB, and has only been read.
        assert twin.status()["memory"]["shared-bytes"] > 8 * host.MIB

    changed = twins[0].scribble()
    save = json.loads(twins[0].halite("checkpoint", "--json", "--name=own", "--trace-ms=0"))["save"]
    assert save["mode"] == "lazy" and save["borrowed-bytes"] > 8 * host.MIB
    assert (twins[0].digest(), twins[1].digest()) == (changed, digest)

    (brief,) = json.loads(template.run("halite clone --json --ephemeral twin-1@own brief"))["clones"]
    assert Guest(machine, "brief").digest() == changed
    template.run("virsh destroy brief")
    (overlay,) = (path for path in brief["files"] if path.endswith(".qcow2"))
    host.wait_for(lambda: machine.succeeds(f"! test -e {overlay}"), "its overlay to go", TIMEOUT_S)
    template.run(f"rm -rf /var/lib/halite/{made[0]['uuid']}")
