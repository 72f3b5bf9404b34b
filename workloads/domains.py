# SPDX-License-Identifier: LGPL-2.1-or-later
"""Our guests as domains of a private libvirtd, defined for the distribution's QEMU."""

import itertools
import json
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from typing import Any, Self
from xml.sax.saxutils import escape, quoteattr

from workloads import cloud, debian, host, network, synthetic
from workloads.libvirtd import Argument, CommandFailed, Libvirtd

_numbers = itertools.count()


def disk_xml(path: Path, target: str = "vda", form: str = "qcow2", extra: str = "") -> str:
    return (
        f"<disk type='file'><driver name='qemu' type='{form}'/>"
        f"<source file={quoteattr(str(path))}/><target dev='{target}' bus='virtio'/>{extra}</disk>"
    )


def with_properties(xml: str, properties: str) -> str:
    """A domain's XML, with more properties for its halite object, such as "x-fill=off"."""
    assert "halite,id=halite" in xml
    return xml.replace("halite,id=halite", f"halite,id=halite,{properties}")


def wait_for_boot(guest: synthetic.Control) -> list[int]:
    """Returns the bare-metal guest's first reply."""

    def reply() -> list[int] | None:
        try:
            return guest.command("ping", timeout=0.5)
        except TimeoutError:
            return None

    return host.wait_for(reply, "the guest to boot")


class Domain:
    """A name, and a directory that QEMU can write in. Subclasses say what runs."""

    def __init__(self, libvirtd: Libvirtd, name: str | None = None) -> None:
        self.libvirtd = libvirtd
        label = f"guest{next(_numbers)}"
        self.name = name or label
        self.directory = libvirtd.directory / label
        libvirtd.run("install", "-d", "-o", libvirtd.qemu_user, self.directory, user="root")

    def _define(self, accel: str, memory_mib: int, boot: str, devices: str, extra: str) -> None:
        self.libvirtd.define(
            f"<domain type='{'kvm' if accel == 'kvm' else 'qemu'}'><name>{escape(self.name)}</name>"
            f"<memory unit='MiB'>{memory_mib}</memory><features><acpi/></features>{extra}"
            f"<os><type arch='x86_64' machine='q35'>hvm</type>{boot}</os>"
            f"<devices><controller type='usb' model='none'/>{devices}</devices></domain>"
        )

    def _serial(self) -> str:
        return f"<serial type='unix'><source mode='bind' path='{self.directory}/serial'/></serial>"

    def virsh(self, command: str, *argv: Argument) -> str:
        return self.libvirtd.virsh(command, self.name, *argv)

    def halite(self, command: str, *argv: Argument) -> str:
        return self.libvirtd.halite(command, self.name, *argv)

    def enable(self, properties: str = "") -> Self:
        self.halite("enable")
        if properties:
            self.libvirtd.define(with_properties(self.definition(), properties))
        return self

    def start(self) -> Self:
        self.virsh("start")
        self.wait_ready()
        return self

    def wait_ready(self) -> None:
        """Wait for the guest to have booted."""

    def state(self) -> str:
        return self.virsh("domstate")

    def definition(self) -> str:
        return self.virsh("dumpxml", "--inactive")

    def disk(self, target: str = "vda", inactive: bool = False) -> Path:
        """The image at the top of a disk's chain."""
        root = ElementTree.fromstring(self.definition() if inactive else self.virsh("dumpxml"))
        source = root.find(f"devices/disk/target[@dev='{target}']/../source")
        assert source is not None
        return Path(source.get("file") or source.attrib["dev"])

    def new_disk(self, name: str, form: str = "qcow2") -> Path:
        host.run("qemu-img", "create", "-f", form, self.directory / name, "16M")
        return self.directory / name

    def status(self) -> Any:
        """Also where the restore has failed, for which the command exits with 1."""
        done = self.libvirtd.run("halite", "status", "--json", self.name, check=False)
        if not done.stdout:
            raise CommandFailed(done.stderr)
        return json.loads(done.stdout)["domains"][0]

    def remove(self) -> None:
        self.libvirtd.run("virsh", "destroy", self.name, check=False)
        everything = ("--managed-save", "--snapshots-metadata", "--nvram")
        self.libvirtd.run("virsh", "undefine", self.name, *everything, check=False)
        self.libvirtd.run("rm", "-rf", self.directory)


class SyntheticDomain(Domain):
    def define(
        self,
        accel: str,
        workload: synthetic.Workload | None = None,
        *,
        memory_mib: int = 128,
        devices: str = "",
        extra: str = "",
    ) -> Self:
        workload = workload or synthetic.Workload(idle=True)
        boot = (
            "<loader type='rom'>/usr/share/qemu/qboot.rom</loader>"
            f"<kernel>{self.libvirtd.share(synthetic.kernel())}</kernel>"
            f"<cmdline>{workload.command_line()}</cmdline>"
        )
        self._define(accel, memory_mib, boot, self._serial() + devices, extra)
        return self

    @property
    def guest(self) -> synthetic.Control:
        return synthetic.Control(self.directory / "serial")

    def wait_ready(self) -> None:
        wait_for_boot(self.guest)


class DebianDomain(Domain):
    def _files(self) -> tuple[debian.Files, str]:
        """And the kernel's command line."""
        return debian.files(), debian.COMMAND_LINE

    def define(
        self, accel: str, *, memory_mib: int = 512, devices: str = "", extra: str = ""
    ) -> Self:
        (files, command_line), share = self._files(), self.libvirtd.share
        disk = self.directory / "root.qcow2"
        self.libvirtd.run(
            "qemu-img", "create", "-f", "qcow2", "-b", share(files.root), "-F", "raw", disk
        )
        boot = (
            f"<kernel>{share(files.kernel)}</kernel><initrd>{share(files.initrd)}</initrd>"
            f"<cmdline>{command_line}</cmdline>"
        )
        console = f"<serial type='file'><source path='{self.directory}/console'/></serial>"
        self._define(
            accel, memory_mib, boot, console + self._serial() + disk_xml(disk) + devices, extra
        )
        return self

    @property
    def guest(self) -> debian.Shell:
        return debian.Shell(self.directory / "serial")

    def wait_ready(self) -> None:
        self.guest.wait_ready()


class CloudDomain(Domain):
    """A cloud image on the NAT network. For a clone, make one with its name, undefined."""

    def define(
        self,
        accel: str,
        variant: str = "netplan",
        *,
        memory_mib: int = cloud.MEMORY_MIB,
        agent: bool = True,
        new_mac: str | None = None,
        devices: str = "",
        extra: str = "",
    ) -> Self:
        """With `new_mac` it is a new instance to cloud-init, as a variant's second must be."""
        files, share = cloud.files(variant), self.libvirtd.share
        network.start(self.libvirtd)
        disk = self.directory / "root.qcow2"
        self.libvirtd.run(
            "qemu-img", "create", "-f", "qcow2", "-b", share(files.root), "-F", "raw", disk
        )
        seed = share(files.seed)
        if new_mac:
            seed = cloud.make_seed(self.directory / "seed.iso", self.name, new_mac)
        boot = (
            f"<kernel>{share(files.kernel)}</kernel><initrd>{share(files.initrd)}</initrd>"
            f"<cmdline>{cloud.COMMAND_LINE}</cmdline>"
        )
        devices += (
            f"<serial type='file'><source path='{self.directory}/console'/></serial>"
            + disk_xml(disk)
            + disk_xml(seed, "vdb", "raw", "<readonly/>")
            + network.interface_xml(new_mac or files.mac)
            + (cloud.AGENT_CHANNEL if agent else "")
        )
        self._define(accel, memory_mib, boot, devices, extra)
        return self

    def mac(self) -> str:
        element = ElementTree.fromstring(self.virsh("dumpxml")).find("devices/interface/mac")
        assert element is not None
        return element.attrib["address"]

    def address(self, version: int = 4) -> str | None:
        return network.address_of(self.libvirtd, self.mac(), version)

    def ssh(self, command: str, address: str | None = None) -> str:
        """Run a command as root, with one try. Raises CommandFailed."""
        if not (address := address or self.address()):
            raise CommandFailed(f"{self.name} has no lease")
        login = ("-i", self.libvirtd.share(cloud.key()), f"root@{address}")
        return self.libvirtd.run("ssh", *cloud.SSH_OPTIONS, *login, command).stdout

    def wait_ssh(self, command: str = "true") -> None:
        """Wait until the guest is reachable, and the command succeeds."""

        def succeeds() -> bool:
            try:
                self.ssh(command)
            except CommandFailed:
                return False
            return True

        host.wait_for(succeeds, f"SSH to {self.name}", cloud.BOOT_TIMEOUT_S, interval=0.25)

    def wait_ready(self) -> None:
        self.wait_ssh(cloud.AWAIT_BOOT)
