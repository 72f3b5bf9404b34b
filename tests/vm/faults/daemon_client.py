# SPDX-License-Identifier: LGPL-2.1-or-later
"""A client of halited that can say anything, written from restore-daemon/common/protocol.h."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from dataclasses import dataclass

from workloads import host

VERSION = 1
HELLO, WELCOME, START, STATUS, STOP_RECORDING, HURRY, FAILURE = range(1, 8)
HOLD_UFFD = 13
WELCOME_LEASE, WELCOME_DEVICE = 1, 2
START_FILL = 1
MAX_RAM_BLOCKS = 4096

_IMAGE_ID = slice(24, 40)
_SYS_USERFAULTFD, _UFFD_USER_MODE_ONLY = 323, 1
_UFFD_API, _UFFDIO_API = 0xAA, 0xC018AA3F


def message(kind, flags=0, body=b""):
    return struct.pack("=II", kind, flags) + body


def hello(version=VERSION):
    return message(HELLO, body=struct.pack("=I", version))


def start(image_id, addresses, flags=0, base=0, count=None):
    count = len(addresses) if count is None else count
    body = struct.pack(f"=Q16sQ{len(addresses)}Q", base, image_id, count, *addresses)
    return message(START, flags, body)


def hold_uffd(*ranges, count=None):
    """Each range is an address and a length."""
    head = struct.pack("=II", VERSION, len(ranges) if count is None else count)
    return message(HOLD_UFFD, body=head + b"".join(struct.pack("=QQ", *each) for each in ranges))


def image_id(path):
    with open(path, "rb") as file:
        return file.read(_IMAGE_ID.stop)[_IMAGE_ID]


@dataclass(frozen=True)
class Reply:
    kind: int
    flags: int
    body: bytes
    fds: list[int]


class Client(contextlib.ExitStack):
    """One connection. It closes the fds that it receives or opens when it is closed itself."""

    def __init__(self, path, identity=None):
        """`identity` is a uid, a gid and more groups: a new process then connects, as that user."""
        super().__init__()
        self.socket = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        if identity:
            self._connect_as(str(path), *identity)
        else:
            self.socket.connect(str(path))
        self.socket.settimeout(host.TIMEOUT_S)

    def _connect_as(self, path, uid, gid, *groups):
        if not (child := os.fork()):
            status = 255
            try:
                os.setgroups(groups)
                os.setgid(gid)
                os.setuid(uid)
                status = self.socket.connect_ex(path)
            finally:
                os._exit(status)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            self.close()
            raise OSError(status, os.strerror(status))

    def keep(self, fd):
        self.callback(os.close, fd)
        return fd

    def open(self, path, flags=os.O_RDONLY):
        return self.keep(os.open(path, flags))

    def pipe(self):
        return [self.keep(fd) for fd in os.pipe()][0]

    def userfaultfd(self):
        """One with nothing registered, of the kind that takes no privilege."""
        flags = os.O_CLOEXEC | os.O_NONBLOCK | _UFFD_USER_MODE_ONLY
        fd = self.keep(ctypes.CDLL(None).syscall(_SYS_USERFAULTFD, flags))
        fcntl.ioctl(fd, _UFFDIO_API, struct.pack("=3Q", _UFFD_API, 0, 0))
        return fd

    def send(self, data, *fds):
        """If the daemon has hung up, its last words are still there to be received."""
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            socket.send_fds(self.socket, [data], fds)

    def receive(self):
        """The next reply, or None at the end."""
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, host.MIB, 16)
        except ConnectionResetError:
            return self.receive()
        fds = [self.keep(fd) for fd in fds]
        return Reply(*struct.unpack_from("=II", data), data[8:], fds) if data else None

    def greet(self, *fds):
        self.send(hello(), *fds)
        welcome = self.receive()
        assert welcome.kind == WELCOME, welcome
        _, self.worker_pid, _ = struct.unpack("=III", welcome.body)
        return welcome

    def refusal(self):
        """The text of the failure, which must be all that comes but for status reports."""
        while (reply := self.receive()) and reply.kind == STATUS:
            pass
        assert reply, "it hung up without a reason"
        assert (reply.kind, reply.fds) == (FAILURE, [])
        assert self.receive() is None
        return reply.body.partition(b"\0")[0].decode()
