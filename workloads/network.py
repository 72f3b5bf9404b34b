# SPDX-License-Identifier: LGPL-2.1-or-later
"""libvirt's own NAT network, with dnsmasq, in the network namespace of a private libvirtd."""

import json
import shutil
from typing import Any

from workloads.libvirtd import Libvirtd

NAME = "default"
BRIDGE = "virbr0"
GATEWAY = "192.168.122.1"
GATEWAY6 = "fd00:122::1"


def missing() -> str | None:
    """What this host lacks for the network, if anything."""
    return next((name for name in ("dnsmasq", "iptables") if not shutil.which(name)), None)


def network_xml(stp: bool = True) -> str:
    """libvirt's default network, plus DHCPv6. With STP, a new port forwards only after 4 s."""
    return f"""
        <network>
          <name>{NAME}</name>
          <forward mode='nat'/>
          <bridge name='{BRIDGE}' stp='{"on" if stp else "off"}' delay='0'/>
          <ip address='{GATEWAY}' prefix='24'>
            <dhcp><range start='192.168.122.2' end='192.168.122.254'/></dhcp>
          </ip>
          <ip family='ipv6' address='{GATEWAY6}' prefix='64'>
            <dhcp><range start='fd00:122::100' end='fd00:122::ffff'/></dhcp>
          </ip>
        </network>"""


def interface_xml(mac: str | None = None, model: str = "virtio") -> str:
    address = f"<mac address='{mac}'/>" if mac else ""
    return (
        f"<interface type='network'><source network='{NAME}'/>{address}"
        f"<model type='{model}'/></interface>"
    )


def start(libvirtd: Libvirtd, stp: bool = True) -> None:
    """Start it, unless it runs. What `libvirtd` runs, such as ssh or curl, can reach its guests."""
    if NAME in libvirtd.virsh("net-list", "--name").split():
        return
    # A sysfs shows the network devices of the namespace that mounted it.
    libvirtd.run("mount", "-t", "sysfs", "sysfs", "/sys")
    path = libvirtd.directory / "network.xml"
    path.write_text(network_xml(stp))
    libvirtd.virsh("net-define", path)
    libvirtd.virsh("net-start", NAME)


def leases(libvirtd: Libvirtd) -> list[dict[str, Any]]:
    """dnsmasq's, each with "ip-address", and mostly "mac-address", "client-id" and "hostname"."""
    path = f"/var/lib/libvirt/dnsmasq/{BRIDGE}.status"
    return list(json.loads(libvirtd.run("cat", path, check=False).stdout or "[]"))


def address_of(libvirtd: Libvirtd, mac: str, version: int = 4) -> str | None:
    """The address that was last leased to this MAC, if any."""
    found = [
        lease
        for lease in leases(libvirtd)
        if lease.get("mac-address") == mac and (":" in lease["ip-address"]) == (version == 6)
    ]
    return max(found, key=lambda lease: lease["expiry-time"])["ip-address"] if found else None
