# SPDX-License-Identifier: LGPL-2.1-or-later
"""The catalogue under AppArmor, which lets QEMU write only its top layer and open no ancestor."""

import json

import pytest
from host_steps import assert_restored_lazily, chain


@pytest.fixture
def guest(new_guest):
    guest = new_guest("kept").define()
    guest.halite("enable")
    catalogue = f"/var/lib/halite/{guest.virsh('domuuid')}"
    yield guest
    guest.run(f"rm -rf {catalogue}")


def take(guest, name):
    digest = guest.scribble()
    report = json.loads(guest.halite("checkpoint", "--json", "--trace-ms=0", f"--name={name}"))
    assert report["save"]["mode"] == "lazy", report
    return digest


def names(guest):
    (domain,) = json.loads(guest.halite("list", "--json"))["domains"]
    return [checkpoint["name"] for checkpoint in domain["checkpoints"]]


def assert_no_other_overlay(guest):
    overlays = guest.run(f"find {guest.directory} -name '{guest.name}.halite-*'").split()
    assert sorted(overlays) == sorted(chain(guest)[:-2])


def return_to(guest, name, digest):
    guest.run(f"halite restore --force {guest.name}@{name}")
    assert_restored_lazily(guest, digest)


def delete_while_running(guest, name, depth):
    digest = guest.scribble()
    guest.run(f"halite delete kept@{name}")
    assert len(chain(guest)) == depth
    assert_no_other_overlay(guest)
    assert guest.digest() == digest


def test_deleting_while_the_domain_runs_and_while_it_is_shut_off(guest):
    guest.start()
    original = chain(guest)
    digests = {name: take(guest, name) for name in "abc"}
    # One from the middle moves the guest onto a copy of its overlay, which QEMU must be allowed to
    # reopen for the next checkpoint. If it is not, it keeps that layer locked.
    delete_while_running(guest, "b", 4)
    digests["d"] = take(guest, "d")
    guest.run("halite verify kept@d")
    # The newest is pulled into the guest's overlay.
    take(guest, "e")
    delete_while_running(guest, "e", 5)

    guest.virsh("destroy")
    guest.run("halite delete kept@a kept@c")
    assert len(chain(guest)) == 4
    assert_no_other_overlay(guest)
    # Most of its memory is in what is left of the deleted ones.
    return_to(guest, "d", digests["d"])

    # Before libvirt 12.1 one overlay stays for as long as the guest runs.
    guest.run("halite delete kept@d")
    assert len(chain(guest)) <= 3 and guest.digest() == digests["d"]
    guest.virsh("destroy")
    guest.halite("prune")
    assert_no_other_overlay(guest)
    assert not guest.machine.succeeds(f"test -e /var/lib/halite/{guest.virsh('domuuid')}")
    guest.virsh("start", "--paused")
    assert chain(guest) == original


def test_the_periodic_service_takes_and_prunes_only_its_own(guest):
    unit = "halite-checkpoint@kept"
    guest.halite("checkpoint", "--name=mine")
    guest.run(f"systemctl start {unit}.service")
    assert names(guest) == ["mine"], "a shut-off domain is passed over"

    guest.virsh("start", "--paused")
    guest.halite("checkpoint", "--name=auto-old")
    guest.run(
        f"mkdir -p /run/systemd/system/{unit}.service.d\n"
        "printf '[Service]\\nEnvironment=KEEP=--keep-last=1\\n'"
        f" >/run/systemd/system/{unit}.service.d/keep.conf\n"
        f"systemctl daemon-reload; systemctl start {unit}.service {unit}.timer\n"
        f"systemctl is-active {unit}.timer; systemctl stop {unit}.timer"
    )
    mine, periodic = names(guest)
    assert mine == "mine" and periodic.startswith("auto-2")
