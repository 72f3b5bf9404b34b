# SPDX-License-Identifier: LGPL-2.1-or-later
"""Guests whose disks and memory are still in a bucket, under AppArmor and through a reboot."""

import hashlib
import json
import os
from xml.etree import ElementTree

from host_steps import assert_restored_lazily
from test_clones import find_agent

from workloads import host
from workloads.domains import with_properties
from workloads.realhost.machine import TIMEOUT_S

ROOT, CHUNK = "/var/lib/halite", 4 << 20
# A chunk beyond the file system, so that the guest can boot without it. No other is noise.
READ_LATE = "dd if=/dev/vda bs=4M skip=60 count=1 iflag=direct status=none | sha256sum"


def wait_for(condition, what):
    return host.wait_for(condition, what, TIMEOUT_S, interval=3)


def test_clones_from_a_bucket_share_their_memory(machine, new_guest, bucket):
    template, clone = new_guest("far").define(), new_guest("near")
    uuid = template.virsh("domuuid")
    try:
        template.halite("enable")
        template.redefine(with_properties(template.virsh("dumpxml"), "daemon-timeout-ms=60000"))
        digest = template.start().digest()
        template.halite("checkpoint", "--name=a")
        machine.run(f"halite push far@a s3://{bucket.name}")
        template.remove()
        machine.run(f"rm -rf {ROOT}/{uuid}")

        options = "--json --trust-definition --allow-duplicate-identity"
        said = machine.run(f"halite clone {options} s3://{bucket.name}/far@a near")
        assert json.loads(said)["clones"][0]["shared"]
        assert "(enforce)" in machine.run(f"cat /proc/{clone.pid()}/attr/current")
        find_agent(clone)
        assert_restored_lazily(clone, digest)
        assert machine.succeeds(f"ls {ROOT}/{uuid}/memory/*.hollow"), "its memory was pulled"
        wait_for(lambda: machine.succeeds("! pgrep 'halite-fetch|nbdkit'"), "the workers to end")
    finally:
        print(machine.run("journalctl --no-pager -n 40 -u halite-serve -u halited"))
        clone.remove()
        machine.run(f"rm -rf {ROOT}/{uuid}")


def test_the_fetch_and_the_guests_writes_outlast_every_fault(machine, new_guest, bucket, key):
    noise = os.urandom(CHUNK)
    elsewhere, remote = "HALITE_CATALOGUE=/srv/other halite", f"s3://{bucket.name}/backups"

    def disks():
        return json.loads(machine.attempt("halite status --json").stdout).get("disks", [])

    # The reboot would wait five minutes for it to shut down.
    machine.run("virsh destroy web || true")
    guest = new_guest("lazy").define()
    disk, uuid = f"{guest.directory}/lazy.qcow2", guest.virsh("domuuid")
    try:
        write = f"qemu-io -c 'write -s /run/noise 240M 4M' {disk}"
        machine.run(f"cat >/run/noise; qemu-img resize {disk} 256M; {write}", stdin=noise)
        guest.halite("enable")
        digest = guest.start().digest()
        guest.halite("checkpoint", "--name=a", "--trace-ms=0")
        machine.run(f"halite push {key} lazy@a {remote}")
        guest.remove()
        machine.run(f"rm -rf {ROOT}/{uuid}")
        (late,) = (
            name for name, size in bucket.sizes().items() if "/chunks/" in name and size > CHUNK
        )
        whole = bucket.get(late)
        bucket.put(late, whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:])

        machine.run(f"halite restore {key} --trust-definition {remote}/lazy@a")
        live = ElementTree.fromstring(guest.virsh("dumpxml"))
        assert live.find("seclabel[@model='apparmor']/label") is not None
        guest.agent = live.find("devices/serial[@type='unix']/source").get("path")
        assert guest.digest() == digest
        guest.shell("echo written >/mark; sync")
        said = machine.run(
            f"{elsewhere} delete {key} {remote}/lazy@a 2>&1; {elsewhere} prune {key} {remote} 2>&1"
        )
        assert "still being restored" in said
        machine.run("systemctl kill --signal=KILL halite-serve")
        wait_for(lambda: machine.succeeds("pgrep -u nobody nbdkit"), "another worker")
        machine.run("virsh autostart lazy; virsh destroy lazy")
        machine.relay(None)
        machine.reboot()

        # No halite command runs until there is a worker, so systemd alone has started the service.
        wait_for(lambda: guest.state() == "running", "autostart")
        wait_for(lambda: machine.succeeds("pgrep -u nobody nbdkit"), "a worker")
        wait_for(lambda: "cannot" in str(disks()), "a complaint that the bucket is cut off")
        machine.relay(bucket.port)
        assert guest.fill().shell("cat /mark") == "written\n"
        guest.shell(f"({READ_LATE}) >/run/late 2>&1 &")
        wait_for(lambda: "damaged" in str(disks()), "a complaint of damage")
        assert guest.shell("cat /run/late") == ""
        bucket.put(late, whole)
        wait_for(lambda: not disks(), "the disk")
        read = wait_for(lambda: guest.shell("cat /run/late"), "the read")
        assert read == guest.shell(READ_LATE) and hashlib.sha256(noise).hexdigest() in read
        assert "I/O error" not in guest.shell("busybox dmesg")
        guest.digest()
        machine.run("halite checkpoint lazy --name=b --trace-ms=0")
        machine.run("halite verify lazy@b")
    finally:
        print(machine.run("journalctl --no-pager -n 40 -u halite-serve; halite status || true"))
        guest.remove()
        machine.run(f"rm -rf {ROOT}/{uuid} /srv/other")
