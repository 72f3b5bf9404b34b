# SPDX-License-Identifier: LGPL-2.1-or-later
"""The bare-metal guest of baremetal/: building it, booting it and talking to it."""

import contextlib
import functools
import os
import random
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from workloads import host
from workloads.channel import Channel
from workloads.vm import VM, Config, option_list

PAGE_BYTES = 4096
_CHUNK_PAGES = 512
_COMPILE = (
    "gcc -std=c11 -O2 -Wall -Wextra -ffreestanding -nostdlib -static -fno-pic -no-pie"
    " -mno-red-zone -mgeneral-regs-only -fno-stack-protector -fcf-protection=none"
    " -fno-asynchronous-unwind-tables -fno-tree-loop-distribute-patterns -Wl,--build-id=none"
)


class GuestError(AssertionError):
    """The guest found its memory wrong, or cannot run as configured."""


class Owner(NamedTuple):
    cpu: int
    page: int  # virtual page index within that vCPU's region


@functools.cache
def kernel() -> Path:
    """The multiboot image, built on first use."""
    source = Path(__file__).with_name("baremetal")

    def make(out: Path) -> None:
        units = sorted(source.glob("*.[cS]"))
        host.run(*_COMPILE.split(), "-T", source / "guest.ld", "-o", out / "kernel", *units)

    return host.cached("baremetal", [_COMPILE, *sorted(source.iterdir())], make) / "kernel"


def owner_of(page: bytes) -> Owner | None:
    """Whose page this is, by its own header; None if it is not a filled page."""
    magic, cpu, index = struct.unpack_from("<8sQQ", page)
    return Owner(cpu, index) if magic == b"HALITEPG" else None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The guest's command line. Sizes are totals, shared equally among the vCPUs."""

    fill_mib: int = 32
    working_mib: int | None = None  # all that is filled
    compressible: int = 50  # percent of each page
    rewrite: bool = True  # otherwise pages are only read
    shared: bool = False  # one address space for all vCPUs
    idle: bool = False  # wait for a command after filling
    stride: int = 16  # frames between neighbouring virtual pages
    step: int = 1  # virtual pages between accesses, modulo the working set
    seed: int = 0

    def command_line(self) -> str:
        return (
            f"fill={self.fill_mib} working={self.working_mib or self.fill_mib}"
            f" compressible={self.compressible} rewrite={self.rewrite:d} shared={self.shared:d}"
            f" idle={self.idle:d} stride={self.stride} step={self.step} seed={self.seed}"
        )


class Control:
    """Commands for a running guest, through the Unix socket of its first serial port.

    Most return each vCPU's count of page accesses. All raise GuestError once the guest has
    seen a wrong page. `console` is the debug console's file, to quote in that error.
    """

    def __init__(self, serial: Path, console: Path | None = None) -> None:
        self._serial = serial
        self._console = console

    def console(self) -> str:
        return self._console.read_text(errors="replace") if self._console else ""

    def _complaints(self) -> str:
        return "; ".join(line for line in self.console().split("\n")[:-1] if "BAD" in line)

    def _ask(self, command: str, timeout: float) -> list[int]:
        # A restored guest may finish a line, or a reply, from before it was saved. The first
        # newline ends the one, and the tag tells the other from ours.
        tag = random.SystemRandom().randrange(10**5, 10**6)
        deadline = time.monotonic() + timeout
        with contextlib.closing(Channel.connect(self._serial)) as channel:
            channel.send(f"\n{tag} {command}")
            while not (line := self._receive(channel, deadline)).startswith(f"{tag} "):
                pass
        _, verdict, *numbers = line.split()
        if verdict != "ok":
            raise ValueError(f"the guest does not know {command!r}")
        return [int(number) for number in numbers]

    def _receive(self, channel: Channel, deadline: float) -> str:
        while True:
            try:
                return channel.receive(min(deadline, time.monotonic() + 1))
            except TimeoutError:
                if complaints := self._complaints():
                    raise GuestError(complaints) from None
                if time.monotonic() >= deadline:
                    raise TimeoutError("the guest did not reply") from None

    def command(self, command: str, timeout: float = host.TIMEOUT_S) -> list[int]:
        errors, *accesses = self._ask(command, timeout)
        if errors:
            raise GuestError(f"{errors} wrong pages: {self._complaints()}")
        return accesses

    def wait_ready(self, timeout: float = host.TIMEOUT_S) -> None:
        """Wait for a guest that is booting to have filled its memory. Needs the console."""
        host.wait_for(lambda: "\n" in self.console(), "the guest to boot", timeout)
        if complaints := self._complaints():
            raise GuestError(complaints)

    def ping(self) -> list[int]:
        """Returns once every vCPU has answered."""
        return self.command("ping")

    def check(self) -> list[int]:
        """Check every filled page now."""
        return self.command("check")

    def idle(self) -> list[int]:
        return self.command("idle")

    def run(self) -> list[int]:
        return self.command("run")

    def touch(self, pages: int) -> list[int]:
        """Have each vCPU access its next `pages` pages, and then go idle."""
        return self.command(f"touch {pages}")

    def shift(self, first_page: int) -> list[int]:
        """Move each vCPU's working set to start at this page, and go on from there."""
        return self.command(f"shift {first_page}")

    def wait_progress(self, pages: int = 1024, timeout: float = host.TIMEOUT_S) -> None:
        """Wait until every vCPU has accessed this many more pages."""
        goals = [count + pages for count in self.command("status")]
        host.wait_for(
            lambda: all(a >= b for a, b in zip(self.command("status"), goals, strict=True)),
            "the guest to make progress",
            timeout,
        )

    def layout(self) -> dict[int, Owner]:
        """The owner of each filled page, by guest-physical address. Touches none of them."""
        cpus, pages, stride, *chunks = self._ask("layout", host.TIMEOUT_S)
        owners = {}
        for slot in range(cpus * pages):
            frame = chunks[slot // _CHUNK_PAGES] * _CHUNK_PAGES + slot % _CHUNK_PAGES
            row, column = divmod(slot % pages, stride)
            owners[frame * PAGE_BYTES] = Owner(slot // pages, column * (pages // stride) + row)
        return owners


class SyntheticVM(VM):
    def __init__(self, config: Config, workload: Workload | None = None) -> None:
        super().__init__(config)
        self.workload = workload or Workload()
        self.guest = Control(self.directory / "serial", self.directory / "console")

    def guest_args(self) -> list[str]:
        serial = {"id": "serial", "path": self.directory / "serial", "server": True, "wait": False}
        console = {"id": "console", "path": self.directory / "console"}
        return [
            *("-kernel", str(kernel()), "-append", self.workload.command_line()),
            *("-chardev", option_list("socket", serial), "-serial", "chardev:serial"),
            *("-chardev", option_list("file", console), "-device", "isa-debugcon,chardev=console"),
        ]

    def boot(self, timeout: float = host.TIMEOUT_S) -> Self:
        self.start().guest.wait_ready(timeout)
        return self


@functools.cache
def kvm_problem() -> str | None:
    """Why this guest cannot run under KVM here, or None if it can."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "no access to /dev/kvm"
    try:
        with VM(Config(accel="kvm", qemu=host.any_qemu(), halite=None)) as vm:
            vm.start("-S")
    except ConnectionError as error:
        return f"/dev/kvm does not work: {error}"
    return None
