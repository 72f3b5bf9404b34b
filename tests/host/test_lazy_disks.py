# SPDX-License-Identifier: LGPL-2.1-or-later
"""A disk that is still being fetched, under AppArmor and through a reboot."""

import hashlib
import json
from xml.etree import ElementTree

from workloads import host
from workloads.realhost.machine import TIMEOUT_S

ROOT, REMOTE = "/var/lib/halite", "/srv/lazy"
# A chunk beyond the file system, so that the guest can boot without it.
LATE = hashlib.sha256(b"Z" * (4 << 20)).hexdigest()
LATE_KEY = f"{REMOTE}/chunks/{LATE[:2]}/{LATE}"
READ_LATE = "dd if=/dev/vda bs=4M skip=60 count=1 iflag=direct status=none | sha256sum"


def test_the_fetch_and_the_guests_writes_outlast_a_reboot(machine, new_guest):
    # The reboot would wait five minutes for it to shut down.
    machine.run("virsh destroy web || true")
    guest = new_guest("lazy").define()
    disk, uuid = f"{guest.directory}/lazy.qcow2", guest.virsh("domuuid")
    machine.run(f"qemu-img resize {disk} 256M; qemu-io -c 'write -P 0x5a 240M 4M' {disk}")
    guest.halite("enable")
    digest = guest.start().digest()
    guest.halite("checkpoint", "--name=a", "--trace-ms=0")
    machine.run(f"rm -rf {REMOTE}; halite push lazy@a {REMOTE}")
    guest.remove()
    machine.run(f"rm -rf {ROOT}/{uuid}; mv {LATE_KEY} {REMOTE}.late")

    def disks():
        return json.loads(machine.attempt("halite status --json").stdout).get("disks", [])

    try:
        machine.run(f"halite restore --disks=lazy {REMOTE}/lazy@a")
        live = ElementTree.fromstring(guest.virsh("dumpxml"))
        assert live.find("seclabel[@model='apparmor']/label") is not None
        guest.agent = live.find("devices/serial[@type='unix']/source").get("path")
        assert guest.digest() == digest
        guest.shell("echo written >/mark; sync")
        assert "still being restored" in machine.run(f"halite delete {REMOTE}/lazy@a 2>&1")
        machine.run("virsh autostart lazy; virsh destroy lazy")
        machine.reboot()

        # No halite command runs until the guest is up, so systemd alone has started the service.
        host.wait_for(lambda: guest.state() == "running", "autostart", TIMEOUT_S, interval=2)
        assert guest.fill().shell("cat /mark") == "written\n"
        guest.shell(f"({READ_LATE}) >/run/late 2>&1 &")
        host.wait_for(lambda: "missing" in str(disks()), "a complaint", TIMEOUT_S, interval=2)
        assert guest.shell("cat /run/late") == ""
        machine.run(f"mv {REMOTE}.late {LATE_KEY}")
        host.wait_for(lambda: not disks(), "the disk", TIMEOUT_S, interval=2)
        late = host.wait_for(lambda: guest.shell("cat /run/late"), "the read", TIMEOUT_S, 2)
        assert late.split()[0] == LATE == guest.shell(READ_LATE).split()[0]
        assert "I/O error" not in guest.shell("busybox dmesg")
        guest.digest()
        machine.run("halite checkpoint lazy --name=b --trace-ms=0")
        machine.run("halite verify lazy@a lazy@b")
    finally:
        print(machine.run("journalctl --no-pager -n 40 -u halite-serve"))
        guest.remove()
        machine.run(f"rm -rf {ROOT}/{uuid} {REMOTE} {REMOTE}.late")
