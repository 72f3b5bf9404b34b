# SPDX-License-Identifier: LGPL-2.1-or-later
"""What halited gives a client that asks for a template, and what that client can do with it."""

import mmap
import os
import socket
import struct

import pytest
from daemon_client import VERSION, Client, image_id, message
from steps import SMALL

from workloads import clones, host

JOIN, JOINED, TEMPLATE, WANT = range(8, 12)
ON_DEMAND = 0b10110  # The flags of a QEMU with x-fill=off.


class Served:
    """A clone whose template is filled only on demand, and the request that leads to that."""

    def __init__(self, make_vm, halited, image):
        with make_vm(**SMALL, idle=True).boot() as source:
            source.stop()
            self.digest = source.digest()
            source.save(image)
        options = {"daemon": halited.socket, "x-fill": False, "daemon-timeout-ms": 60_000}
        self.vm = clones.start(make_vm(**SMALL, halite=options), image, run=False)
        self.image, self.socket = image, halited.socket
        with open(f"/proc/{self.vm.pid}/maps") as maps:
            board = next(line for line in maps if " r--s " in line and "halite-template" in line)
        self.page_count = int(board.split()[2], 16) // 4096

    def request(self, page_count=None):
        count = self.page_count if page_count is None else page_count
        body = struct.pack("=II16s160x", VERSION, count, image_id(self.image))
        return message(JOIN, ON_DEMAND, body)

    def join(self, client, *fds, page_count=None):
        """The template's socket and its memfd, or None if it has hung up."""
        client.send(self.request(page_count), *fds)
        reply = client.receive()
        assert reply.kind == JOINED, reply
        client.socket = client.enter_context(socket.socket(fileno=os.dup(reply.fds[0])))
        client.socket.settimeout(host.TIMEOUT_S)
        reply = client.receive()
        assert not reply or reply.kind == TEMPLATE
        return reply and reply.fds[0]


@pytest.fixture
def served(make_vm, halited, tmp_path):
    return Served(make_vm, halited, tmp_path / "image")


def test_only_an_fd_that_can_read_the_file_leads_to_its_template(served, tmp_path):
    for flags in (os.O_PATH, os.O_WRONLY):
        with Client(served.socket) as client:
            # Opening the image itself for writing would wait for the clone.
            path = served.image if flags == os.O_PATH else tmp_path / "other"
            (tmp_path / "other").write_bytes(b"x")
            client.send(served.request(), client.open(path, flags))
            assert "cannot read" in client.refusal()
    with Client(served.socket) as client:
        client.send(served.request())
        assert "greeting" in client.refusal()
    for count in (0, 2**31 + 1):
        with Client(served.socket) as client:
            client.send(served.request(count), client.open(served.image))
            assert "size" in client.refusal()

    # A file that only claims the image's id, and the image with another size or another ancestor.
    (tmp_path / "lookalike").write_bytes(served.image.read_bytes()[:4096])
    with Client(served.socket) as client:
        assert not served.join(client, client.open(tmp_path / "lookalike"))
    with Client(served.socket) as client:
        assert not served.join(client, client.open(served.image), page_count=512)
    with Client(served.socket) as client:
        memfd = served.join(client, client.open(served.image), client.open(tmp_path / "lookalike"))
        assert not memfd or os.fstat(memfd).st_ino != clones.template_inode(served.vm.pid)
    assert served.vm.digest() == served.digest


def test_client_cannot_change_the_template(served):
    size = served.page_count * 4096
    with Client(served.socket) as client:
        memfd = served.join(client, client.open(served.image))
        assert os.fstat(memfd).st_ino == clones.template_inode(served.vm.pid)
        for fd in (memfd, client.open(f"/proc/self/fd/{memfd}", os.O_RDWR)):
            for change in (
                lambda fd=fd: os.pwrite(fd, b"x", 0),
                lambda fd=fd: os.ftruncate(fd, 0),
                lambda fd=fd: mmap.mmap(fd, size, mmap.MAP_SHARED),
            ):
                with pytest.raises(OSError, match=r"Bad file|not permitted|Invalid|denied"):
                    change()
        # This puts a page of zeros in every hole, where the clone's data has yet to come.
        with mmap.mmap(memfd, size, mmap.MAP_PRIVATE) as own:
            own[::4096] = b"x" * served.page_count
        client.send(message(WANT, body=struct.pack("=I", served.page_count)))
        assert client.receive() is None
    assert served.vm.digest() == served.digest
    assert served.vm.query()["restore"]["engine"] == "daemon"
