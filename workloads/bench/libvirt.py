# SPDX-License-Identifier: LGPL-2.1-or-later
"""The machines of vm.py as transient domains of a private libvirtd.

libvirt starts, confines, restores and saves QEMU. The guest's devices go on QEMU's command line as
they do without libvirt, so the same saved guests serve both. A second monitor is for watching.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self
from xml.sax.saxutils import quoteattr

from workloads import host, qemu_stream
from workloads.channel import Channel
from workloads.debian import DebianVM
from workloads.libvirtd import HALITE_QEMU, QEMU_USER, CommandFailed, Libvirtd
from workloads.qmp import Qmp
from workloads.synthetic import SyntheticVM
from workloads.vm import VM, option_list

HEADER_BYTES = 68 << 10  # of a save file; libvirt leaves 64 KiB after the XML
# libvirt 9.0 has no zstd format. It runs bzip2 as later ones run zstd, so this stands in for that
# program. It also enlarges the pipe, which is the peer's best setting.
_ZSTD_FORMAT, _ZSTD_FORMAT_NUMBER = "bzip2", 2
_ZSTD = """#!/usr/bin/perl
fcntl($_, 1031, 1 << 20) for STDIN, STDOUT; # F_SETPIPE_SZ
exec "zstd", "-q", "-T0", @ARGV;
"""


def join_network(virt: Libvirtd) -> None:
    """For this thread and those it starts. Guests' ports are on libvirtd's loopback."""
    host.join_network(virt.pid)


def expose(virt: Libvirtd, *directories: Path) -> None:
    """Lets QEMU reach these by their usual paths, even if they are in root's home."""
    kept = {path: virt.directory / f"exposed-{i}" for i, path in enumerate(directories)}
    for path, copy in kept.items():
        virt.run("mount", "--mkdir", "--bind", path, copy)
    for path, copy in kept.items():
        for parent in path.parents[::-1]:
            if virt.inside(parent).exists() and not virt.inside(parent).stat().st_mode & 1:
                virt.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", parent)
        virt.run("mkdir", "-p", path)
        virt.run("mount", "--bind", copy, path)


def configure(virt: Libvirtd, saves_with_zstd: bool = False) -> None:
    """Restarts libvirtd, and has it probe the host and QEMU now, while nothing is timed."""
    (virt.bin / _ZSTD_FORMAT).write_text(_ZSTD)
    (virt.bin / _ZSTD_FORMAT).chmod(0o755)
    virt.start_libvirtd({"save_image_format": _ZSTD_FORMAT if saves_with_zstd else "raw"})
    virt.virsh(f"capabilities; domcapabilities --emulatorbin {virt.bin / HALITE_QEMU}")


def started_s(stat: Path) -> float:
    """When a process was forked, on time.monotonic(). The kernel rounds it down to 10 ms."""
    ticks = int(stat.read_text().rpartition(")")[2].split()[19])
    asleep_s = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
    return ticks / os.sysconf("SC_CLK_TCK") - asleep_s


class LibvirtVM(VM):
    virt: Libvirtd
    _pid = 0

    def _xml(self, args: Sequence[str] = ()) -> str:
        config = self.config
        for path in (self.directory, *self.directory.iterdir()):
            shutil.chown(path, QEMU_USER)
        args = [*self.guest_args(), *config.args, *args]
        args += ["-qmp", f"unix:{self.directory}/monitor,server=on,wait=off"]
        if config.halite is not None:
            args += ["-object", option_list("halite", {"id": "halite", **config.halite})]
        return (
            f"<domain type='{'kvm' if config.accel == 'kvm' else 'qemu'}'>"
            f"<name>{self.directory.name}</name><memory unit='MiB'>{config.memory_mib}</memory>"
            f"<vcpu>{config.cpus}</vcpu><features><acpi/></features>"
            f"<cpu><topology sockets='1' cores='{config.cpus}' threads='1'/></cpu>"
            f"<os><type arch='x86_64' machine='{config.machine}'>hvm</type>"
            f"<loader type='rom'>/usr/share/qemu/{config.firmware}</loader></os>"
            f"<devices><emulator>{self.virt.bin / HALITE_QEMU}</emulator>"
            "<controller type='usb' model='none'/><memballoon model='none'/></devices>"
            "<commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>"
            f"{''.join(f'<arg value={quoteattr(arg)}/>' for arg in args)}</commandline></domain>"
        )

    def _launch(self, *command: str | Path, until_running: bool = False) -> None:
        """Runs virsh, and connects to the QEMU that it starts."""
        monitor = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        virsh = self._cleanup.enter_context(self.virt.spawn("virsh", *command))
        try:
            path = str(self.directory / "monitor")
            host.wait_for(lambda: not monitor.connect_ex(path) or virsh.poll(), "QEMU to start")
            self._pid = monitor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
            self._cleanup.callback(_kill, os.pidfd_open(self._pid))
            self.started = started_s(Path(f"/proc/{self._pid}/stat"))
            self.qmp = Qmp(Channel(monitor))
            if until_running and self.status() != "running":
                self.qmp.wait_event("RESUME")
            elif not until_running and virsh.wait():
                raise ConnectionError
        except OSError as error:
            said = virsh.communicate(timeout=host.TIMEOUT_S)[0]
            raise CommandFailed(f"virsh {command[0]} did not start the guest: {said}") from error

    def start(self, *args: str, pass_fds: Sequence[int] = ()) -> Self:
        (definition := self.directory / "domain.xml").write_text(self._xml(args))
        self._launch("create", definition, *["--paused"] * ("-S" in args))
        return self

    def write_header(self, path: Path, compressed: bool) -> None:
        """Makes a save file of this domain from an image that begins at HEADER_BYTES."""
        room = HEADER_BYTES - len(qemu_stream.libvirt_header(b""))
        xml, form = self._xml().encode().ljust(room, b"\0"), _ZSTD_FORMAT_NUMBER * compressed
        with open(path, "r+b") as file:
            file.write(qemu_stream.libvirt_header(xml, save_format=form))

    def virsh_restore(self, path: Path) -> None:
        """Returns as the guest starts, which is a moment before virsh does."""
        self._launch("restore", path, until_running=True)

    def virsh_save(self, path: Path) -> None:
        self.virt.virsh("save", self.directory.name, path)

    @property
    def pid(self) -> int:
        return self._pid

    @contextlib.contextmanager
    def _explaining_exit(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError as error:
            raise ConnectionError(f"QEMU exited: {self.virt.log(self.directory.name)}") from error


def _kill(pidfd: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    select.select([pidfd], [], [])
    os.close(pidfd)


class LibvirtDebianVM(LibvirtVM, DebianVM):
    pass


class LibvirtSyntheticVM(LibvirtVM, SyntheticVM):
    pass
