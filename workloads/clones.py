# SPDX-License-Identifier: LGPL-2.1-or-later
"""Clones without libvirt: what the halite command does around the start of one."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from workloads import lineage, usage
from workloads.vm import VM

_MAGIC = b"\x89HALTKT\n"
_VERSION = 1


@contextlib.contextmanager
def ticket(path: Path, image: Path, shares: bool = True) -> Iterator[Path]:
    """Writes a ticket, which can meanwhile be exchanged once for this bare image."""
    name = os.urandom(16)
    path.write_bytes(_MAGIC + struct.pack("<II", _VERSION, shares) + name)
    with lineage.fd_server(name, lambda _: [image], once=True):
        yield path


def start(vm: VM, image: Path, shares: bool = True, run: bool = True) -> VM:
    with ticket(vm.directory / "ticket", image, shares) as path:
        return vm.restore(path, run=run)


def private_ram_bytes(vm: VM) -> int:
    """What the guest's first RAM block holds of its own."""
    size = vm.config.memory_mib << 20
    parts = usage.mappings_in(vm.pid, usage.ram_address(vm), size)
    return 1024 * sum(int(part["Anonymous"].split()[0]) for part in parts)


def template_inode(pid: int) -> int | None:
    """Names the template that a QEMU has mapped, if any."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "memfd:halite-template" in line:
            return int(line.split()[4])
    return None


# For Debian guests with BusyBox, as their templates. NICs that come later are configured by nobody.
DHCP_CLIENT = r"""
mkdir -p /etc/udhcpc /etc/halite
printf '#!/bin/sh\n[ "$1" != bound ] || ip address add "$ip/$mask" dev "$interface"\n' \
    >/etc/udhcpc/default.script
printf '#!/bin/sh\necho "$@" >/run/hooked\n' >/etc/halite/clone-hook
chmod +x /etc/udhcpc/default.script /etc/halite/clone-hook
for applet in udhcpc ip awk; do command -v $applet || ln -s /bin/busybox /usr/bin/$applet; done
ip address flush dev eth0; ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
until ls /dev/vport*p1; do sleep 1; done
qemu-ga --daemonize --statedir /run --path /dev/vport*p1
head -c 16 /dev/urandom >/dev/null
"""
# For the template's own domain, once the checkpoint has been taken.
DHCP_SERVER = r"""
printf 'start 192.0.2.100\nend 192.0.2.200\ninterface eth0\noption subnet 255.255.255.0\n' \
    >/run/udhcpd.conf
echo 'lease_file /run/leases' >>/run/udhcpd.conf; : >/run/leases
busybox udhcpd /run/udhcpd.conf
"""
# One line each.
IDENTITY = (
    "head -c 16 /dev/urandom | base64; cat /etc/machine-id /sys/class/net/eth0/address"
    " /proc/sys/kernel/hostname /run/hooked"
)
