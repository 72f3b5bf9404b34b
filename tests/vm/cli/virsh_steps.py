# SPDX-License-Identifier: LGPL-2.1-or-later
"""What the tests of checkpoints do to a domain, and look at."""

import json

from workloads import host


def checkpoint(domain, path, *options):
    return json.loads(domain.halite("checkpoint", path, "--json", "--trace-ms=0", *options))


def forget_digests(path):
    """Leave a checkpoint file only its stamps, as commit 8205515 wrote it."""
    path.write_bytes(path.read_bytes().replace(b' digest="', b' former="'))


def write_disk(domain, byte, offset=0):
    """Write as the guest would; the bare-metal one has no disk driver."""
    device = "/machine/peripheral/virtio-disk0/virtio-backend"
    for command in (f"write -P {byte} {offset} 64k", "flush"):
        domain.virsh("qemu-monitor-command", "--hmp", f'qemu-io -d {device} "{command}"')


def read_disk(domain):
    dump = host.run("qemu-io", "-r", "-U", "-c", "read -v 0 1", domain.disk())
    return int(dump.split()[1], 16)


def footprint(domain):
    """All that a failed command must leave alone. The id tells that it is the same QEMU."""
    files = sorted(path.name for path in domain.directory.iterdir())
    return domain.state(), domain.virsh("domid"), domain.disk(), domain.definition(), files


def examine(domain):
    """What doctor reports, with the details of its problems as one text."""
    done = domain.libvirtd.run("halite", "doctor", "--json", domain.name, check=False)
    report = json.loads(done.stdout)
    problems = [check["detail"] for check in report["checks"] if check["result"] == "problem"]
    assert done.returncode == bool(problems)
    return {**report, "problems": "\n".join(problems)}


def damage(path):
    """Flip a bit in the middle of a file."""
    with open(path, "r+b") as file:
        middle = file.seek(path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(middle)
        file.write(bytes([byte ^ 1]))
