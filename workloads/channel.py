# SPDX-License-Identifier: LGPL-2.1-or-later
"""Lines of text over a Unix socket, with deadlines."""

import socket
import time
from collections.abc import Sequence
from pathlib import Path


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._buffer = b""

    @classmethod
    def connect(cls, path: Path | str) -> "Channel":
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(str(path))
        except OSError:
            sock.close()
            raise
        return cls(sock)

    def send(self, line: str, fds: Sequence[int] = ()) -> None:
        data = line.encode() + b"\n"
        self._socket.settimeout(None)
        sent = socket.send_fds(self._socket, [data], fds) if fds else 0
        if sent < len(data):
            self._socket.sendall(data[sent:])

    def receive(self, deadline: float) -> str:
        """The next line. Raises TimeoutError at `deadline`, and ConnectionError at the end."""
        while b"\n" not in self._buffer:
            self._socket.settimeout(max(deadline - time.monotonic(), 1e-4))
            data = self._socket.recv(1 << 16)
            if not data:
                raise ConnectionError("the other end closed the connection")
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line.decode(errors="replace")

    def close(self) -> None:
        self._socket.close()
