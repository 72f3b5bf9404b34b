# SPDX-License-Identifier: LGPL-2.1-or-later
"""Steps that several of the test host's scenarios take."""

import json
import re

from workloads import host, synthetic
from workloads.realhost.machine import GUEST_CPUS, SLOW_DIRECTORY

# The guest's image takes minutes at this rate, and what a restore reads first takes seconds.
CRAWL_BYTES_PER_S = 128 << 10


def assert_restored_lazily(guest, digest, engine="daemon"):
    assert guest.digest() == digest
    restore = guest.wait_restored()
    # A busy machine can starve an emulated worker for as long as QEMU waits for it.
    if "silent for" in restore.get("reason", ""):
        engine = "qemu"
    outcome = (restore["status"], restore["mode"], restore["engine"])
    assert outcome == ("completed", "lazy", engine), json.dumps(restore)


def save_and_restore(guest, path):
    digest = guest.scribble()
    guest.virsh("save", path)
    assert guest.state() == "shut off"
    guest.run(f"virsh restore {path}")
    assert_restored_lazily(guest, digest)


def chain(guest):
    """The images of the guest's only disk, from the top down."""
    return re.findall(r"<source file='([^']*)'", guest.virsh("dumpxml"))


def checkpoint(guest, path, *options):
    report = json.loads(guest.halite("checkpoint", "--force", "--json", *options, path))
    assert report["save"]["mode"] == "lazy", report
    return report


def checkpoint_and_return(guest, path, *options):
    digest = guest.scribble()
    checkpoint(guest, path, *options)
    assert guest.digest() == digest
    assert guest.scribble() != digest
    guest.run(f"halite restore --force {path}")
    assert_restored_lazily(guest, digest)


def evict(guest, path):
    guest.run(f"sync {path}; dd if={path} iflag=nocache count=0 status=none")


def begin_slow_restore(guest, mount=SLOW_DIRECTORY, copy=None, hands_over=True):
    """Leaves the restore with minutes of reading to do, until limit_reads(0). Returns the digest.

    `mount` is a way to SLOW_DIRECTORY. `copy` is where to keep a copy of the image. Unless it
    `hands_over`, halited's worker does that reading, even where QEMU could fill huge frames.
    """
    name, xml = f"{guest.name}.sav", f"{guest.directory}/{guest.name}.xml"
    properties = "halite,id=halite" + ("" if hands_over else ",x-huge-fill=off")
    digest = guest.scribble()
    guest.run(
        f"virsh dumpxml --migratable {guest.name} >{xml}\n"
        f'sed -i "s/halite,id=halite[^\']*/{properties}/" {xml}\n'
        f"rm -f {mount}/{name}; virsh save --xml {xml} {guest.name} {mount}/{name}"
    )
    if copy:
        guest.run(f"cp {mount}/{name} {copy}")
    for directory in (mount, SLOW_DIRECTORY):
        evict(guest, f"{directory}/{name}")
    guest.machine.limit_reads(CRAWL_BYTES_PER_S)
    guest.run(f"virsh restore {mount}/{name}")
    restore = guest.status()["restore"]
    assert (restore["status"], restore["engine"]) == ("active", "daemon"), json.dumps(restore)
    return digest


def run_workload(machine, module, *arguments, timeout):
    """Runs a program of workloads/ in the host, with the installed Halite. Returns its output."""
    machine.upload(host.ROOT, "/srv/work", "workloads")
    machine.upload(host.CACHE, "/srv/work/cache", synthetic.kernel().parent.name)
    return machine.run(
        "cd /srv/work; export HALITE_BUILD=/usr HALITE_CACHE=/srv/work/cache\n"
        f"taskset -c {GUEST_CPUS} python3 -m workloads.{module} {' '.join(map(str, arguments))}",
        timeout=timeout,
    )
