# SPDX-License-Identifier: LGPL-2.1-or-later
"""Clients that load a guest from the host, check its replies and note when work gets done."""

import contextlib
import http.client
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import psycopg

from workloads import debian, host
from workloads.debian import DebianVM
from workloads.synthetic import GuestError, SyntheticVM
from workloads.vm import VM

# Each step waits for one reply, and yields the work that it stands for.
Session = Iterator[int]


class Client(Protocol):
    def sessions(self, vm: VM, seed: int, ending: threading.Event) -> list[Session]:
        """One session for each connection. They end soon after `ending` is set."""


def _gaussian_page(rng: random.Random, centre: int) -> int:
    return round(rng.gauss(centre, debian.PAGES / 25)) % debian.PAGES


def _get(connection: http.client.HTTPConnection, path: str) -> bytes:
    connection.request("GET", path)
    return connection.getresponse().read()


def _connect_http(port: int) -> "contextlib.closing[http.client.HTTPConnection]":
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, host.TIMEOUT_S))


def pages(port: int, rng: random.Random, centre: int = debian.PAGES // 4) -> Session:
    with _connect_http(port) as connection:
        while True:
            number = _gaussian_page(rng, centre)
            debian.check_page(number, _get(connection, f"/pages/{number}.html"))
            yield 1


def other_pages(port: int, rng: random.Random) -> Session:
    return pages(port, rng, centre=debian.PAGES * 3 // 4)


def tasks(port: int, rng: random.Random) -> Session:
    # The four kinds of task take turns, so that the seed does not decide how hard a run is.
    kind = 0
    with _connect_http(port) as connection:
        while True:
            number = _gaussian_page(rng, debian.PAGES // 4) // 4 * 4 + kind
            if not (reply := _get(connection, f"/cgi-bin/task?{number}")).endswith(b"finished\n"):
                raise GuestError(f"task {number} failed: {reply[-200:]!r}")
            kind = (kind + 1) % 4
            yield 1


def selects(port: int, rng: random.Random) -> Session:
    """The transaction of `pgbench --select-only`."""
    address = f"host=127.0.0.1 port={port} user=root sslmode=disable gssencmode=disable"
    with contextlib.closing(psycopg.connect(address, autocommit=True)) as connection:
        while True:
            account = rng.randint(1, debian.ACCOUNTS)
            query = f"select abalance from pgbench_accounts where aid = {account}"
            if (rows := connection.execute(query, prepare=False).fetchall()) != [(0,)]:
                raise GuestError(f"account {account} holds {rows}")
            yield 1


@dataclass(frozen=True)
class NetworkClient:
    guest_port: int
    session: Callable[[int, random.Random], Session]
    connections: int = 2

    def sessions(self, vm: VM, seed: int, ending: threading.Event) -> list[Session]:
        assert isinstance(vm, DebianVM)
        port = vm.ports[self.guest_port]

        def until_ending(connection: int) -> Session:
            for work in self.session(port, random.Random(f"{seed}/{connection}")):
                yield work
                if ending.is_set():
                    return

        return [until_ending(connection) for connection in range(self.connections)]


@dataclass(frozen=True)
class SyntheticClient:
    """Sets the bare-metal guest going at a random place in its working set. Work is pages."""

    first_page: int = 0
    rewrite: bool = False

    FIRST_REQUEST_PAGES = 64
    POLL_S = 0.05

    def sessions(self, vm: VM, seed: int, ending: threading.Event) -> list[Session]:
        assert isinstance(vm, SyntheticVM)
        return [self._session(vm, seed, ending)]

    def _session(self, vm: SyntheticVM, seed: int, ending: threading.Event) -> Session:
        if self.first_page:
            vm.guest.shift(self.first_page)
        if self.rewrite:
            vm.guest.command("rewrite 1")
        before = sum(vm.guest.command(f"seek {random.Random(seed).randrange(1 << 30)}"))
        total = sum(vm.guest.touch(self.FIRST_REQUEST_PAGES))
        yield total - before
        vm.guest.run()
        while not ending.wait(self.POLL_S):
            before, total = total, sum(vm.guest.command("status"))
            yield total - before
        vm.guest.idle()


class Load:
    """A client at work on a running guest, in threads, from now until end() or abandon()."""

    def __init__(self, client: Client, vm: VM, seed: int) -> None:
        self.replies: list[tuple[float, int]] = []  # time.monotonic(), and work
        self._error: Exception | None = None
        self._ending = threading.Event()
        self._threads = [
            threading.Thread(target=self._follow, args=[session], daemon=True)
            for session in client.sessions(vm, seed, self._ending)
        ]
        for thread in self._threads:
            thread.start()

    def _follow(self, session: Session) -> None:
        try:
            for work in session:
                self.replies.append((time.monotonic(), work))
        except Exception as error:
            if not self._ending.is_set():
                self._error = error

    def check(self) -> None:
        if self._error:
            raise self._error

    def first_reply(self) -> float | None:
        self.check()
        return self.replies[0][0] if self.replies else None

    def work(self, since: float, until: float) -> int:
        return sum(work for when, work in self.replies if since < when <= until)

    def rate(self, since: float, until: float) -> float:
        """Work per second between the first and the last reply of a period."""
        times = [when for when, _ in self.replies if since <= when <= until]
        if len(times) < 2:
            return 0
        return self.work(min(times), max(times)) / (max(times) - min(times))

    def measure_rate(self, seconds: float) -> float:
        """The rate from now, for this long, or until there have been two replies."""
        since = time.monotonic()
        time.sleep(seconds)
        return host.wait_for(lambda: self.first_reply() and self.rate(since, math.inf), "replies")

    def abandon(self) -> None:
        """For a guest that is about to be killed, which may never reply again."""
        self._ending.set()
        self.check()

    def end(self) -> None:
        self.abandon()
        for thread in self._threads:
            thread.join()
