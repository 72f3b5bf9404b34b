# SPDX-License-Identifier: LGPL-2.1-or-later
"""The Apache guest as an ordinary domain, for the suites that run the halite command on it."""

import contextlib
import os
import random
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from workloads import clients, debian, disks, host, libvirtd
from workloads.bench import libvirt, suites
from workloads.domains import DebianDomain

_PORT = 8080
_CONNECTIONS = 2
_MACHINE = (
    "<vcpu>2</vcpu><commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>"
    "<arg value='-netdev'/>"
    f"<arg value='user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{_PORT}-:80'/>"
    "<arg value='-device'/><arg value='virtio-net-pci,netdev=net,romfile=,bus=pcie.0,addr=0x10'/>"
    "</commandline>"
)


class Reply(NamedTuple):
    since_command_s: float
    since_qemu_s: float
    since_resumed_s: float


class Apache(contextlib.ExitStack):
    """A running domain, whose catalogue is on a disk that can be made slow."""

    def start(self, smoke: bool) -> Self:
        suites.require(libvirtd.missing() or disks.missing())
        suites.announce("Debian", accel := debian.best_accel())
        debian.files()  # Building the guest needs the host's network.
        self._disk = self.enter_context(disks.slow_disk(disks.NATIVE, 8 << 10))
        self._disk.directory.chmod(0o755)
        programs = host.BUILD / "bin"
        self.virt = self.enter_context(libvirtd.Libvirtd(programs, prefix=self._disk.prefix))
        self.virt.env["HALITE_CATALOGUE"] = str(self._disk.directory / "catalogue")
        libvirt.join_network(self.virt)
        self.domain = DebianDomain(self.virt)
        self.domain.define(accel, memory_mib=512 if smoke else 2048, extra=_MACHINE)
        self.domain.enable().start()
        if not smoke:
            self.domain.guest.warm_up()
        return self

    @contextlib.contextmanager
    def serving(self, seed: int) -> Iterator[None]:
        ending = threading.Event()

        def follow(connection: int) -> None:
            for _ in clients.pages(_PORT, random.Random(f"{seed}/{connection}")):
                if ending.is_set():
                    return

        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            results = pool.map(follow, range(_CONNECTIONS))
            try:
                yield
            finally:
                ending.set()
            list(results)  # Raises the error of a wrong page.

    def trace(self, seed: int) -> None:
        with self.serving(seed):
            self.domain.halite("trace", "--wait")
        self.domain.guest.run("sync")

    def reply_after(self, seed: int, *argv: str) -> Reply:
        """Runs a command, and asks for a page as soon as libvirt says that the guest runs."""
        virt, script = self.virt, "echo ready; event --event lifecycle --loop --timeout 120"
        os.sync()
        with virt.spawn("stdbuf", "-oL", "virsh", script) as events, contextlib.ExitStack() as undo:
            undo.callback(os.kill, libvirtd.child_of(events), signal.SIGKILL)
            assert events.stdout and events.stdout.readline()
            time.sleep(0.2)  # virsh does not say when it has subscribed.
            began = self.began = time.monotonic()
            with virt.spawn(*argv) as command:
                has_resumed = any("Resumed" in line for line in events.stdout)
                resumed = time.monotonic()
                if has_resumed:
                    next(clients.pages(_PORT, random.Random(seed)))
                replied = time.monotonic()
                said = command.communicate()[0]
        if command.returncode or not has_resumed:
            raise libvirtd.CommandFailed(f"{argv}: {said}")
        pid = int(virt.inside(f"/run/libvirt/qemu/{self.domain.name}.pid").read_text())
        qemu_began = libvirt.started_s(virt.inside(f"/proc/{pid}/stat"))
        return Reply(replied - began, replied - qemu_began, replied - resumed)

    def cold_reply(self, checkpoint: str, profile: disks.Profile, seed: int) -> Reply:
        """Restores a checkpoint of the catalogue."""
        disks.evict(*self._disk.directory.glob("catalogue/*/memory/*"))
        self._disk.limit(profile)
        reply = self.reply_after(seed, "halite", "restore", f"{self.domain.name}@{checkpoint}")
        self._disk.limit(disks.NATIVE)
        if self.domain.status()["restore"]["mode"] != "lazy":
            raise libvirtd.CommandFailed(f"the restore of {checkpoint} was not lazy")
        return reply
