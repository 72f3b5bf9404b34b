# SPDX-License-Identifier: LGPL-2.1-or-later
"""A schedule under systemd and AppArmor, and a restore from nothing but its remote."""

import json
from xml.etree import ElementTree

import pytest

from workloads import host
from workloads.realhost.machine import TIMEOUT_S

ROOT = "/var/lib/halite"


@pytest.fixture
def guest(machine, new_guest):
    guest = new_guest("nightly").define()
    guest.halite("enable")
    uuid = guest.virsh("domuuid")
    yield guest
    print(machine.run("journalctl --no-pager -n 80 -u halite-serve -u 'halite-checkpoint@*'"))
    machine.attempt(f"halite schedule --remove {uuid}")
    machine.attempt(f"systemctl stop halite-checkpoint@{uuid}")
    machine.attempt(f"systemctl reset-failed halite-checkpoint@{uuid}")
    guest.remove()
    machine.run(
        f"if test -d {ROOT}.first; then rm -rf {ROOT}; mv {ROOT}.first {ROOT}; fi\n"
        f"rm -rf {ROOT}/{uuid}"
    )


def check_backups(machine, guest, remote, key, spoil, mend):
    """Three runs, one that fails between those two commands, and a restore of the last push."""
    settings = f"--push {remote} {key} --keep-last 2 --remote-keep-last 2 --trace-ms 0"
    unit = f"halite-checkpoint@{guest.start().virsh('domuuid')}.service"
    successes = set()

    def await_success(condition, what):
        def has_come():
            (entry,) = json.loads(guest.halite("schedule", "--json"))["schedules"]
            assert not entry["error"]
            successes.update([entry["last_success"]] if entry["last_success"] else [])
            return condition()

        host.wait_for(has_come, what, 2 * TIMEOUT_S, interval=4)

    machine.run(f"halite schedule nightly --every 20s {settings}")
    await_success(lambda: len(successes) >= 1, "the first run")
    digest = guest.scribble()
    changed = machine.run("date -u +%FT%TZ").strip()
    # The first of these may have begun before the change.
    await_success(lambda: True, "the count so far")
    count = len(successes)
    await_success(lambda: len(successes) >= count + 2, "two more runs")

    # No more runs begin, and one that is under way ends by itself.
    machine.run(f"halite schedule nightly --force --every 52w {settings}")
    state = f"systemctl show --value -p ActiveState {unit}"
    host.wait_for(lambda: machine.run(state).strip() != "activating", "the run", TIMEOUT_S, 4)
    assert (
        machine.run(f"journalctl --sync; journalctl -u {unit}").count("Pushed nightly@auto-") >= 3
    )
    (domain,) = json.loads(machine.run(f"halite list --json {key} {remote}"))["domains"]
    checkpoints = domain["checkpoints"]
    assert len(checkpoints) in (2, 3) and checkpoints[-1]["created"] > changed

    guest.virsh("destroy")
    machine.run(spoil)
    assert not machine.succeeds(f"systemctl start {unit}")
    machine.run(f"systemctl is-failed {unit}; {mend}")
    status = machine.attempt("halite status nightly")
    assert status.returncode == 1 and "the schedule of 'nightly' has failed" in status.stderr

    # AppArmor's rules name the usual root, so the second catalogue takes the first one's place.
    guest.halite("schedule", "--remove")
    guest.remove()
    machine.run(f"mv {ROOT} {ROOT}.first")
    machine.run(f"halite restore {key} {remote}/nightly@{checkpoints[-1]['name']}")
    live = ElementTree.fromstring(guest.virsh("dumpxml"))
    assert live.find("seclabel[@model='apparmor']/label") is not None
    guest.agent = live.find("devices/serial[@type='unix']/source").get("path")
    assert guest.digest() == digest


def test_a_schedule_backs_up_to_a_bucket(machine, bucket, key, guest):
    spoil, mend = "sed -i 's/_id = /&wrong/' ~/.aws/config", "sed -i s/wrong// ~/.aws/config"
    check_backups(machine, guest, f"s3://{bucket.name}/guests", key, spoil, mend)


@pytest.mark.parametrize("key", ["encrypted"], indirect=True)
def test_a_schedule_backs_up_to_a_directory(machine, key, guest):
    machine.run("rm -rf /srv/backup /srv/backup.away")
    spoil, mend = "mv /srv/backup /srv/backup.away", "mv /srv/backup.away /srv/backup"
    check_backups(machine, guest, "/srv/backup", key, spoil, mend)
