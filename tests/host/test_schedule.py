# SPDX-License-Identifier: LGPL-2.1-or-later
"""A schedule under systemd and AppArmor, and a restore from nothing but its remote."""

import json
import os
from xml.etree import ElementTree

import pytest

from workloads import host
from workloads.realhost.machine import TIMEOUT_S

ROOT, REMOTE, KEY = "/var/lib/halite", "/srv/backup", "/root/backup.key"
SETTINGS = f"--push {REMOTE} --key-file {KEY} --keep-last 2 --remote-keep-last 2 --trace-ms 0"


@pytest.fixture
def guest(machine, new_guest):
    guest = new_guest("nightly").define()
    guest.halite("enable")
    uuid = guest.virsh("domuuid")
    machine.run(f"rm -rf {REMOTE} {REMOTE}.away; printf {os.urandom(32).hex()} >{KEY}")
    yield guest
    print(machine.run("journalctl --no-pager -n 80 -u halite-serve -u 'halite-checkpoint@*'"))
    machine.attempt(f"halite schedule --remove {uuid}")
    machine.attempt(f"systemctl stop halite-checkpoint@{uuid}")
    machine.attempt(f"systemctl reset-failed halite-checkpoint@{uuid}")
    guest.remove()
    machine.run(
        f"if test -d {ROOT}.first; then rm -rf {ROOT}; mv {ROOT}.first {ROOT}; fi\n"
        f"rm -rf {ROOT}/{uuid} {REMOTE} {REMOTE}.away {KEY}"
    )


def pushed(machine):
    (domain,) = json.loads(machine.run(f"halite list --json --key-file {KEY} {REMOTE}"))["domains"]
    return domain["checkpoints"]


def test_a_schedule_runs_three_times_and_a_second_catalogue_restores_it(machine, guest):
    unit = f"halite-checkpoint@{guest.start().virsh('domuuid')}.service"
    successes = set()

    def await_success(condition, what):
        def has_come():
            (entry,) = json.loads(guest.halite("schedule", "--json"))["schedules"]
            assert not entry["error"]
            successes.update([entry["last_success"]] if entry["last_success"] else [])
            return condition()

        host.wait_for(has_come, what, 2 * TIMEOUT_S, interval=4)

    machine.run(f"halite schedule nightly --every 20s {SETTINGS}")
    await_success(lambda: len(successes) >= 1, "the first run")
    digest = guest.scribble()
    changed = machine.run("date -u +%FT%TZ").strip()
    # The first of these may have begun before the change.
    await_success(lambda: True, "the count so far")
    count = len(successes)
    await_success(lambda: len(successes) >= count + 2, "two more runs")

    # No more runs begin, and one that is under way ends by itself.
    machine.run(f"halite schedule nightly --force --every 52w {SETTINGS}")
    state = f"systemctl show --value -p ActiveState {unit}"
    host.wait_for(lambda: machine.run(state).strip() != "activating", "the run", TIMEOUT_S, 4)
    assert (
        machine.run(f"journalctl --sync; journalctl -u {unit}").count("Pushed nightly@auto-") >= 3
    )
    checkpoints = pushed(machine)
    assert len(checkpoints) in (2, 3) and checkpoints[-1]["created"] > changed

    guest.virsh("destroy")
    machine.run(f"mv {REMOTE} {REMOTE}.away")
    assert not machine.succeeds(f"systemctl start {unit}")
    machine.run(f"systemctl is-failed {unit}; mv {REMOTE}.away {REMOTE}")
    status = machine.attempt("halite status nightly")
    assert status.returncode == 1 and "the schedule of 'nightly' has failed" in status.stderr

    # AppArmor's rules name the usual root, so the second catalogue takes the first one's place.
    guest.halite("schedule", "--remove")
    guest.remove()
    machine.run(f"mv {ROOT} {ROOT}.first")
    machine.run(f"halite restore --key-file {KEY} {REMOTE}/nightly@{checkpoints[-1]['name']}")
    live = ElementTree.fromstring(guest.virsh("dumpxml"))
    assert live.find("seclabel[@model='apparmor']/label") is not None
    guest.agent = live.find("devices/serial[@type='unix']/source").get("path")
    assert guest.digest() == digest
