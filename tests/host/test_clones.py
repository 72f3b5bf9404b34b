# SPDX-License-Identifier: LGPL-2.1-or-later
"""Clones under KVM and AppArmor, where QEMU may open neither its template nor another's disk."""

import json
import re
from functools import partial

import pytest
from host_steps import assert_restored_lazily, chain

from workloads import clones, host
from workloads.domains import with_properties
from workloads.realhost.machine import TIMEOUT_S

DEVICES = (
    "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"
    "<interface type='bridge'><source bridge='clones'/><model type='virtio'/></interface>"
)
NAMES = ("twin-1", "twin-2")
# An emulated host may be too slow to set the clock.
STEPS = {"entropy", "hostname", "machine-id", "mac", "lease", "hook"}


@pytest.fixture
def template(machine, new_guest):
    guest = new_guest("warm").define()
    xml = guest.virsh("dumpxml").replace("</devices>", f"{DEVICES}</devices>")
    guest.redefine(xml.replace("</uuid>", "</uuid><genid/>"))
    guest.halite("enable")
    guest.redefine(with_properties(guest.virsh("dumpxml"), "daemon-timeout-ms=60000"))
    guest.run("ip link show clones || ip link add clones up type bridge")
    catalogue = f"/var/lib/halite/{guest.virsh('domuuid')}"
    yield guest
    guest.run(f"ip link delete clones; rm -rf {catalogue}")


def find_agent(clone):
    clone.agent = re.search(r"path='([^']*\.agent)'", clone.virsh("dumpxml"))[1]


def test_clones_on_one_bridge(machine, new_guest, template):
    *twins, brief = (new_guest(name) for name in (*NAMES, "brief"))
    template.start().shell(f"busybox mount -t sysfs sys /sys\n{clones.DHCP_CLIENT}")
    host.wait_for(
        lambda: "state='connected'" in template.virsh("dumpxml"), "the agent", TIMEOUT_S, interval=2
    )
    digest = template.digest()
    template.halite("checkpoint", "--name=warm")
    template.shell(clones.DHCP_SERVER)

    made = json.loads(template.run("halite clone --json --count 2 warm@warm twin"))["clones"]
    for twin, entry in zip(twins, made, strict=True):
        assert entry["shared"] and set(entry["renewed"]) >= STEPS, json.dumps(entry)
        find_agent(twin)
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

    report = json.loads(template.run("halite clone --json --ephemeral twin-1@own brief"))
    find_agent(brief)
    assert brief.digest() == changed
    brief.virsh("destroy")
    (overlay,) = (path for path in report["clones"][0]["files"] if path.endswith(".qcow2"))
    host.wait_for(lambda: machine.succeeds(f"! test -e {overlay}"), "its overlay to go", TIMEOUT_S)
    template.run(f"rm -rf /var/lib/halite/{made[0]['uuid']}")


def test_saved_clone_is_small_and_shared_again_after_a_reboot(machine, new_guest):
    # The reboot would save it too.
    machine.run("virsh destroy web || true")
    template, clone = new_guest("warm").define(), new_guest("sleeper")
    template.halite("enable")
    template.redefine(with_properties(template.virsh("dumpxml"), "daemon-timeout-ms=60000"))
    template.start().digest()
    template.halite("checkpoint", "--name=warm", "--trace-ms=0")
    catalogue = f"/var/lib/halite/{template.virsh('domuuid')}"
    template.virsh("destroy")
    machine.run("halite clone --paused warm@warm sleeper; virsh resume sleeper")
    find_agent(clone)
    digest = clone.digest()

    clone.virsh("managedsave")
    report = json.loads(
        machine.run("halite inspect --json /var/lib/libvirt/qemu/save/sleeper.save")
    )
    assert report["ancestors"]
    clone.virsh("start")
    machine.run(
        "printf 'ON_SHUTDOWN=suspend\\nON_BOOT=start\\n' >/etc/default/libvirt-guests\n"
        "systemctl is-active libvirt-guests"
    )
    machine.reboot()
    assert "(enforce)" in machine.run(f"cat /proc/{clone.pid()}/attr/current")
    assert clone.digest() == digest
    assert clone.status()["memory"]["shared-bytes"] > 8 * host.MIB
    machine.run(f"virsh destroy sleeper; rm -rf {catalogue}")


def test_a_fork_goes_with_its_last_clone(machine, new_guest, template):
    fork = new_guest("fork")
    length = len(chain(template.start()))
    for _ in range(2):
        digest = template.scribble()
        said = template.run("halite clone --json --live --paused --ephemeral warm fork")
        assert json.loads(said)["clones"][0]["shared"]
        changed = template.scribble()
        fork.virsh("resume")
        find_agent(fork)
        assert "(enforce)" in machine.run(f"cat /proc/{fork.pid()}/attr/current")
        assert (fork.digest(), template.digest()) == (digest, changed)
        fork.virsh("destroy")
        is_gone = partial(machine.succeeds, 'test -z "$(ls /var/lib/halite/deleted)"')
        host.wait_for(is_gone, "the service to remove the checkpoint", TIMEOUT_S, interval=2)
        # Before libvirt 12.1, AppArmor keeps one overlay from being committed.
        assert len(chain(template)) <= length + 1 and template.digest() == changed
