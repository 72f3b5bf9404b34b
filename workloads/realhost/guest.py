# SPDX-License-Identifier: LGPL-2.1-or-later
"""The small Debian guest of guest-root/, as a domain of a test host's libvirt."""

import contextlib
import json
import shlex
from typing import Any, Self

from workloads import host
from workloads.debian import Shell
from workloads.realhost import images
from workloads.realhost.machine import GUEST_CPUS, TIMEOUT_S, Machine
from workloads.synthetic import GuestError

FILES = "/var/lib/libvirt/boot/guest"
_COMMAND_LINE = (
    "root=/dev/vda rw console=ttyS0 quiet no_timer_check nowatchdog tsc=reliable cryptomgr.notests"
    " mitigations=off rcupdate.rcu_cpu_stall_suppress=1 8250.nr_uarts=2"
)
# Memory that compresses, memory that does not, and a note that is also on the disk.
_FILL = "cat /usr/bin/perl /usr/bin/bash >/run/programs; head -c 8M /dev/urandom >/run/noise"
_SCRIBBLE = (
    "head -c 256K /dev/urandom >/run/note"
    " && dd if=/run/note of=/run/noise bs=256K seek=$(($$ % 32)) conv=notrunc status=none"
    " && dd if=/run/note of=/note bs=256K oflag=direct conv=fsync status=none"
)
_DIGEST = (
    "dd if=/note bs=256K iflag=direct status=none | cmp - /run/note"
    " && cksum /run/programs /run/noise /run/note /proc/sys/kernel/random/boot_id"
    " /proc/sys/kernel/tainted"
)


def upload(machine: Machine) -> None:
    if not machine.succeeds(f"test -f {FILES}/root.img"):
        machine.upload(images.guest_files(), FILES, "kernel", "initrd")
        machine.run(f"dd if=/dev/disk/by-id/virtio-guest of={FILES}/root.img bs=4M iflag=direct")


class Guest:
    """A domain of qemu:///system, or of the qemu:///session of a user other than root."""

    def __init__(self, machine: Machine, name: str, user: str = "root") -> None:
        self.machine = machine
        self.name = name
        self.user = user
        self.directory = "/var/lib/libvirt/images" if user == "root" else f"/home/{user}"
        self.agent = f"{self.directory}/{name}.agent"

    def run(self, script: str) -> str:
        """In the host, as the domain's owner."""
        return self.machine.run(script, self.user).strip()

    def virsh(self, command: str, *arguments: str) -> str:
        return self.run(shlex.join(["virsh", command, self.name, *arguments]))

    def halite(self, command: str, *arguments: str) -> str:
        return self.run(shlex.join(["halite", command, self.name, *arguments]))

    def define(self, block_device: str | None = None) -> Self:
        """For the distribution's QEMU, with a new root disk: a qcow2 file, or this device."""
        if block_device:
            self.run(f"dd if={FILES}/root.img of={block_device} bs=4M oflag=direct")
            disk = f"<disk type='block'><driver type='raw'/><source dev='{block_device}'/>"
        else:
            path = f"{self.directory}/{self.name}.qcow2"
            self.run(f"qemu-img create -f qcow2 -F raw -b {FILES}/root.img {path}")
            disk = f"<disk type='file'><driver type='qcow2'/><source file='{path}'/>"
        boot = f"{self.directory}/{self.name}"
        self.run(f"cp {FILES}/kernel {boot}.kernel; cp {FILES}/initrd {boot}.initrd")
        xml = f"""
            <domain type='kvm'>
              <name>{self.name}</name>
              <memory unit='MiB'>128</memory>
              <vcpu>1</vcpu>
              <cputune><vcpupin vcpu='0' cpuset='{GUEST_CPUS}'/></cputune>
              <features><acpi/></features>
              <os>
                <type arch='x86_64' machine='q35'>hvm</type>
                <kernel>{boot}.kernel</kernel>
                <initrd>{boot}.initrd</initrd>
                <cmdline>{_COMMAND_LINE}</cmdline>
              </os>
              <devices>
                {disk}<target dev='vda' bus='virtio'/></disk>
                <serial type='file'><source path='{boot}.console'/></serial>
                <serial type='unix'><source mode='bind' path='{self.agent}'/></serial>
                <controller type='usb' model='none'/>
                <memballoon model='none'/>
              </devices>
            </domain>"""
        self.redefine(xml)
        return self

    def redefine(self, xml: str) -> None:
        path = f"{self.directory}/{self.name}.xml"
        self.machine.run(f"cat >{path}; virsh define {path}", self.user, xml.encode())

    def start(self) -> Self:
        self.virsh("start")
        return self.fill()

    def fill(self) -> Self:
        """Wait for the guest to boot, and give it memory to check."""

        def answers() -> bool:
            # Until the guest reads its port, earlier attempts fill the socket's backlog.
            with contextlib.suppress(TimeoutError, ConnectionError, GuestError):
                return self.shell("echo up", timeout=15) == "up\n"
            return False

        host.wait_for(answers, "the guest to boot", TIMEOUT_S, interval=2)
        self.shell(f"{_FILL}; {_SCRIBBLE}")
        return self

    def shell(self, command: str, timeout: float = TIMEOUT_S) -> str:
        """In the guest."""
        return Shell(self.machine.forward(self.agent)).run(command, timeout)

    def digest(self) -> str:
        """The guest's checksums of its memory. Raises GuestError if its disk does not match."""
        return self.shell(_DIGEST)

    def scribble(self) -> str:
        """Change the guest's memory and disk. Returns the new digest()."""
        return self.shell(f"{_SCRIBBLE} && {_DIGEST}")

    def state(self) -> str:
        """As virsh domstate says; empty if there is no such domain."""
        return self.machine.attempt(f"virsh domstate {self.name}", self.user).stdout.strip()

    def pid(self) -> int:
        return int(self.run(f"pgrep --oldest --full '[g]uest={self.name},'"))

    def status(self) -> Any:
        """The command exits with 1 while the guest waits, as it does on a slow disk."""
        command = shlex.join(["halite", "status", "--json", self.name])
        return json.loads(self.run(f"{command} || true"))["domains"][0]

    def wait_restored(self) -> Any:
        """Wait for the restore to end, and return its part of status()."""

        def ended() -> Any:
            restore = self.status()["restore"]
            return restore if restore["status"] != "active" else None

        return host.wait_for(ended, "the restore to end", TIMEOUT_S, interval=2)

    def remove(self) -> None:
        self.run(
            f"virsh destroy {self.name} || true\n"
            f"virsh undefine --managed-save --nvram {self.name} || true\n"
            f"rm -f {self.directory}/{self.name}[.-]*"
        )
