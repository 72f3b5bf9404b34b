# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite export-disk, from the catalogue and from remotes."""

import contextlib
import json
import os
import shutil
import signal

import pytest
from transfer_steps import take
from virsh_steps import damage

from workloads import host, libvirtd
from workloads.domains import disk_xml

MIB = host.MIB


@contextlib.contextmanager
def served(virt, *arguments):
    """Gives the URI. An interrupt must end the command well, and take the socket away."""
    socket = virt.directory / "a socket"
    with virt.spawn("halite", "export-disk", "--json", *arguments, "--socket", socket) as command:
        try:
            said = ""
            while (line := command.stdout.readline()) and not (said := said + line).endswith("}\n"):
                pass
            assert line, said
            assert socket.stat().st_mode & 0o777 == 0o600
            yield json.loads(said)["uri"]
        finally:
            if command.poll() is None:
                os.kill(libvirtd.child_of(command), signal.SIGTERM)
    assert command.returncode == 0 and not socket.exists()
    assert not virt.processes("nbdkit") | virt.processes("qemu-nbd")


def test_a_disk_comes_back_exactly_as_a_file_or_over_nbd(virt, new_domain, refused):
    domain, copy = new_domain(), virt.directory / "copy"
    data = os.urandom(5 * MIB) + bytes(11 * MIB) + os.urandom(1536)
    (disk := domain.directory / "disk").write_bytes(data)
    label = take(domain.define("tcg", devices=disk_xml(disk, form="raw")), "a")
    virt.halite("push", label, "remote")
    for source in (label, f"remote/{label}"):
        virt.halite("export-disk", "--force", source, "vda", copy)
        assert copy.read_bytes() == data and copy.stat().st_blocks * 512 < 6 * MIB
        assert copy.stat().st_mode & 0o777 == 0o600
        with served(virt, source, "vda") as uri:
            virt.run("qemu-img", "convert", "-f", "raw", uri, copy)
            assert copy.read_bytes() == data
            assert virt.run("qemu-io", "-fraw", "-c", "write 0 1", uri, check=False).returncode
            take(domain, f"while-served-{len(source)}")

    refused("export-disk", label, "vdb", "other", says="no disk 'vdb'; it has vda")
    refused("export-disk", label, "vda", copy, says="use --force")
    refused("export-disk", "--force", label, "vda", disk, says="name another file")
    refused("export-disk", "--force", label, "vda", "/dev/null", says="not a regular file")
    refused("export-disk", label, "vda", "--socket", copy, says="exists")
    refused("export-disk", label, "vda", says="either a FILE or --socket", status=2)
    damage(max((virt.directory / "remote/chunks").glob("*/*"), key=lambda p: p.stat().st_size))
    with open(disk, "r+b") as file:
        file.write(b"decay")
    for source in (label, f"remote/{label}"):
        refused("export-disk", "--force", source, "vda", copy, says="damaged")
        assert copy.read_bytes() == data
    with served(virt, f"remote/{label}", "vda") as uri:
        assert virt.run("qemu-img", "convert", "-f", "raw", uri, copy, check=False).returncode


@pytest.mark.slow
def test_one_file_of_a_large_disk_takes_little_fetching(virt, new_domain, bucket, connect):
    if not shutil.which("nbdfuse") or not os.path.exists("/dev/fuse"):
        pytest.skip("needs nbdfuse and /dev/fuse")
    domain, proxy = new_domain(), connect(virt, bucket)
    disk, wanted, here = domain.directory / "disk", os.urandom(MIB), domain.directory
    with open(disk, "wb") as file:
        for offset in range(0, 20 << 30, 32 * MIB):
            os.pwrite(file.fileno(), os.urandom(64 << 10), offset + MIB)
        file.truncate(20 << 30)
    (here / "tree/etc").mkdir(parents=True)
    (here / "tree/etc/wanted").write_bytes(wanted)
    host.run("mke2fs", "-q", "-F", "-t", "ext4", "-E", "nodiscard", "-d", here / "tree", disk)
    label = take(domain.define("tcg", devices=disk_xml(disk, form="raw")), "a")
    (here / "key").write_text(os.urandom(32).hex())
    (here / "nbd").touch()
    for folder, key in (("plain", []), ("sealed", [f"--key-file={here}/key"])):
        virt.halite("push", *key, label, url := f"s3://{bucket.name}/{folder}")
        stored = [key for key in bucket.sizes() if key.startswith(folder) and "/chunks/" in key]
        proxy.requests.clear()
        with served(virt, *key, f"{url}/{label}", "vda") as uri:
            (server,) = virt.processes("nbdkit")
            assert "Uid:\t65534\t65534" in virt.inside(f"/proc/{server}/status").read_text()
            with virt.spawn("nbdfuse", "--readonly", "--pidfile", here / folder, here / "nbd", uri):
                try:
                    host.wait_for((here / folder).exists, "nbdfuse")
                    virt.run("debugfs", "-c", "-R", f"dump /etc/wanted {here}/got", here / "nbd")
                finally:
                    virt.run("umount", here / "nbd", check=False)
        assert (here / "got").read_bytes() == wanted
        (here / "got").unlink()
        fetched = sum("/chunks/" in request.path for request in proxy.requests)
        print(f"{folder}: {fetched} of {len(stored)} chunks")
        assert len(stored) > 600 and fetched < 0.02 * len(stored)
