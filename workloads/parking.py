# SPDX-License-Identifier: LGPL-2.1-or-later
"""The Debian guest on libvirt's NAT network, and clients for it, to test parking with."""

import contextlib
import http.client
import json
import mmap
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from workloads import clones, cloud, debian, host, network
from workloads.bench.libvirt import join_network
from workloads.domains import DebianDomain, Domain
from workloads.libvirtd import CommandFailed, Libvirtd

ADDRESS6 = "fd00:122::15"
ECHO_PORT = 7
# Answers a datagram with the guest's time and the datagram.
_ECHO = f"""
perl -MIO::Socket::IP -e '$s = IO::Socket::IP->new(
        LocalHost => "::", LocalPort => {ECHO_PORT}, Proto => "udp", V6Only => 0) or die;
    fork and exit; $s->send(time . " $text") while $s->recv($text, 65536)'
"""
_DHCP = """
ip address flush dev eth0; ip link set eth0 down; ip link set eth0 up
udhcpc -n -q -t 20 -i eth0 >/dev/null 2>&1
"""


def start_debian(domain: DebianDomain, memory_mib: int = 512, devices: str = "") -> str:
    """Defines and boots it, with the agent and a UDP echo. Returns the address of its lease."""
    devices += network.interface_xml() + cloud.AGENT_CHANNEL
    domain.define(debian.best_accel(), memory_mib=memory_mib, devices=devices).enable().start()
    domain.guest.run(
        f"modprobe virtio_console\n{clones.DHCP_CLIENT}{_DHCP}{_ECHO}"
        f"ip route add default via {network.GATEWAY}; ip address add {ADDRESS6}/64 dev eth0; sync"
    )
    return host.wait_for(lambda: address_of(domain), "the guest's lease")


def mac_of(domain: Domain) -> str:
    return domain.virsh("domiflist").split()[-1]


def address_of(domain: Domain) -> str | None:
    return network.address_of(domain.libvirtd, mac_of(domain))


def status(domain: Domain) -> Any:
    """Its "parking" in halite status, which may exit with 1."""
    done = domain.libvirtd.run("halite", "status", "--json", domain.name, check=False)
    if not done.stdout:
        raise CommandFailed(done.stderr)
    report = json.loads(done.stdout)
    return (report["domains"] + report.get("parked", []))[0].get("parking", {})


def park(domain: Domain, *options: str) -> None:
    """The end of an earlier connection may wake it again."""

    def stays_parked() -> bool:
        domain.halite("park", *options)
        return domain.state() == "shut off"

    host.wait_for(stays_parked, f"{domain.name} to stay parked")


def save_file(domain: Domain) -> Path:
    return domain.libvirtd.inside(f"/var/lib/libvirt/qemu/save/{domain.name}.save")


def rot(path: Path, offsets: Iterable[int]) -> None:
    """Flips bits as storage would, unseen by stat(). A tmpfs notes no write to a mapped page."""
    before = path.stat().st_ctime_ns
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for offset in offsets:
            content[offset] ^= 1
    assert path.stat().st_ctime_ns == before


def service_log(virt: Libvirtd) -> str:
    return "".join(path.read_text() for path in virt.inside("/run/halite-serve").glob("*/log"))


def stand_in_ports(virt: Libvirtd) -> list[str]:
    names = (link["ifname"] for link in json.loads(virt.run("ip", "--json", "link").stdout))
    return [name for name in names if name.startswith("park")]


def forget_neighbours(virt: Libvirtd) -> None:
    virt.run("ip", "neighbour", "flush", "dev", network.BRIDGE)


def new_socket(virt: Libvirtd, family: int, kind: int, protocol: int = 0) -> socket.socket:
    """One of libvirtd's network namespace."""
    with ThreadPoolExecutor(1, initializer=join_network, initargs=(virt,)) as inside:
        made = inside.submit(socket.socket, family, kind, protocol).result()
    made.settimeout(host.TIMEOUT_S)
    return made


def connect(
    virt: Libvirtd, address: str, port: int, kind: int = socket.SOCK_STREAM
) -> socket.socket:
    made = new_socket(virt, socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    with contextlib.ExitStack() as undo:
        undo.enter_context(made).connect((address, port))
        undo.pop_all()
    return made


def get_page(connection: socket.socket, number: int = 0) -> None:
    """Asks once, checks the page, and leaves the connection open."""
    connection.sendall(b"GET /pages/%d.html HTTP/1.1\r\nHost: guest\r\n\r\n" % number)
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        debian.check_page(number, response.read())


def fetch_page(virt: Libvirtd, address: str, number: int = 0) -> None:
    with connect(virt, address, 80) as connection:
        get_page(connection, number)
