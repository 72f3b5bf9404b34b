# SPDX-License-Identifier: LGPL-2.1-or-later
"""What lies between a host and its S3 server: it counts, slows down and spoils requests."""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, parse_headers
from io import BufferedReader
from typing import Self
from urllib.parse import unquote

from workloads import host

_SLICE_BYTES = 128 << 10
_BUSY = b"<Error><Code>SlowDown</Code></Error>"

# "503" and "reset" come instead of the request. The others spoil the server's answer: "lost" is a
# reset in its place; "stall" and "short" stop in its middle, the second by closing; "cut" halves a
# body that was read, and corrects its length; "flip" changes one of its bits.
FAULTS = ("503", "reset", "lost", "stall", "short", "cut", "flip")


@dataclass
class Request:
    method: str
    path: str  # decoded
    query: str
    offset: int  # of a range
    sent_bytes: int
    status: int = 0  # until it has been answered
    received_bytes: int = 0
    headers: dict[str, str] = field(default_factory=dict)  # by their names in lower case
    added: dict[str, str] = field(default_factory=dict)  # to the answer's, by a fault


def _head(status: str, headers: Iterable[tuple[str, str]], length: int | None) -> bytes:
    """With a length, for a body that is sent in one piece."""
    left_out = ("content-length", "transfer-encoding") if length is not None else ()
    lines = [f"{name}: {value}" for name, value in headers if name.lower() not in left_out]
    lines += [f"Content-Length: {length}"] if left_out else []
    return "\r\n".join([f"HTTP/1.1 {status}", *lines, "", ""]).encode("latin-1")


def _listen(pid: int | None) -> socket.socket:
    """On the loopback of that process's network namespace, which only a passing thread enters."""

    def make() -> socket.socket:
        if pid:
            host.join_network(pid)
        return socket.create_server(("127.0.0.1", 0), backlog=256)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


class Proxy:
    """Use it as a context manager. A `tunnel`, as for TLS, only passes bytes on.

    `fault` is asked about each request, from any thread, and may wait. It gives one of FAULTS, or
    None. Each request waits `latency_s`, and all share `mib_per_s` unless that is 0.
    """

    def __init__(self, server_port: int, pid: int | None = None, tunnel: bool = False) -> None:
        self.fault: Callable[[Request], str | None] = lambda _: None
        self.latency_s, self.mib_per_s = 0.0, 0.0
        self.requests: list[Request] = []
        self._server_port, self._tunnel = server_port, tunnel
        self._lock, self._free_at = threading.Lock(), 0.0
        self._listener = _listen(pid)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        server = HTTPConnection("127.0.0.1", self._server_port)
        with contextlib.suppress(OSError, HTTPException), client, contextlib.closing(server):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect()
            if self._tunnel:
                threading.Thread(target=self._pump, args=(server.sock, client), daemon=True).start()
                self._pump(client, server.sock)
            with client.makefile("rb") as asking:
                while not self._tunnel and self._relay(client, asking, server):
                    pass

    @staticmethod
    def _pump(source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(_SLICE_BYTES):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def _paced(self, data: bytes) -> Iterator[memoryview]:
        for at in range(0, len(data), _SLICE_BYTES):
            piece = memoryview(data)[at : at + _SLICE_BYTES]
            if self.mib_per_s:
                with self._lock:
                    now = time.monotonic()
                    # A little credit makes up for sleeps that overrun.
                    start = max(self._free_at, now - 0.002)
                    self._free_at = due = start + len(piece) / (self.mib_per_s * host.MIB)
                time.sleep(max(due - now, 0))
            yield piece

    def _relay(self, client: socket.socket, asking: BufferedReader, server: HTTPConnection) -> bool:
        """One request. Returns whether the connection lives on."""
        if not (start := asking.readline().decode("latin-1").split()):
            return False
        headers = {name.lower(): value for name, value in parse_headers(asking).items()}
        if headers.pop("expect", None):
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = int(headers.get("content-length", 0))
        if len(body := asking.read(length)) < length:
            return False
        method, target, _ = start
        path, _, query = target.partition("?")
        offset = int(headers.get("range", "").removeprefix("bytes=").split("-")[0] or 0)
        request = Request(method, unquote(path), query, offset, length, headers=headers)
        self.requests.append(request)
        fault = self.fault(request)
        time.sleep(self.latency_s)
        if fault == "503":
            client.sendall(_head("503 Slow Down", [], len(_BUSY)) + _BUSY * (method != "HEAD"))
            return True
        if fault in ("reset", "lost"):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if fault == "reset":
            return False
        server.request(method, target, self._paced(body) if body else None, headers)
        return self._answer(client, request, server.getresponse(), fault)

    def _answer(
        self, client: socket.socket, request: Request, answer: HTTPResponse, fault: str | None
    ) -> bool:
        body, request.status = answer.read(), answer.status
        if fault == "lost":
            return False
        middle = len(body) // 2
        if body and request.method == "GET" and request.status < 300:
            if fault == "cut":
                body = body[:middle]
            elif fault == "flip":
                body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
        headers = [*request.added.items(), *answer.getheaders()]
        length = None if request.method == "HEAD" else len(body)
        head = _head(f"{answer.status} {answer.reason}", headers, length)
        if fault in ("stall", "short"):
            client.sendall(head + body[:middle] if body else b"")
            if fault == "stall":
                client.recv(1)
            return False
        request.received_bytes = len(body)
        client.sendall(head)
        for piece in self._paced(body):
            client.sendall(piece)
        return not answer.will_close
