# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite serve under systemd."""

import json

from workloads import host
from workloads.realhost.machine import TIMEOUT_S


def main_pid(machine):
    return int(machine.run("systemctl show --value -p MainPID halite-serve"))


def test_started_by_its_socket_after_a_kill_and_at_boot(machine, new_guest):
    # The reboot would wait five minutes for it to shut down.
    machine.run("virsh destroy web || true")
    template = new_guest("warm").define()
    template.halite("enable")
    template.start().digest()
    template.halite("checkpoint", "--name=warm", "--trace-ms=0")
    catalogue = f"/var/lib/halite/{template.virsh('domuuid')}"
    template.virsh("destroy")
    assert main_pid(machine) == 0

    said = machine.run("halite clone --json --ephemeral --paused warm@warm brief")
    (overlay,) = (path for path in json.loads(said)["clones"][0]["files"] if ".qcow2" in path)
    killed = main_pid(machine)
    assert machine.run("pgrep -x halite-serve").split() == [str(killed)]
    machine.run("systemctl kill --signal=KILL halite-serve")
    host.wait_for(lambda: main_pid(machine) not in (0, killed), "a new service", interval=1)

    # Stopped, so that the shutdown cannot have it remove the files.
    machine.run(f"systemctl stop halite-serve.service; virsh destroy brief; test -e {overlay}")
    machine.reboot()
    host.wait_for(lambda: machine.succeeds(f"! test -e {overlay}"), "the overlay to go", TIMEOUT_S)
    host.wait_for(lambda: main_pid(machine) == 0, "the service to end", interval=1)
    machine.run(f"systemctl is-active halite-serve.socket; rm -rf {catalogue}")
