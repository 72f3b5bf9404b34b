# SPDX-License-Identifier: LGPL-2.1-or-later
"""What the clients of a parked Debian guest see. One guest serves all tests but the last."""

import random
import re
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from workloads import cloud, debian, host, network, parking
from workloads.domains import CloudDomain, DebianDomain
from workloads.libvirtd import child_of

pytestmark = pytest.mark.slow

CYCLES = 200
# Like clean-traffic, it has libvirt learn the guest's address.
FILTER = """
<filter name='no-echo' chain='root'>
  <rule action='drop' direction='out'><ip match='no' srcipaddr='$IP'/></rule>
  <rule action='drop' direction='in'><ip protocol='udp' dstportstart='7'/></rule>
</filter>"""
READER = """perl -e 'open D, "</dev/vda"; sysseek(D, 4096 * int rand 900000, 0), sysread(D, $b, 1),
    select undef, undef, undef, 0.2 while 1'"""
# Another machine on the guest's bridge, and one that is routed to a forwarded port.
NEIGHBOURS = """
ip netns add near; ip link add near type veth peer eth0 netns near
ip link set near master virbr0 up
ip -n near address add 192.168.122.250/24 dev eth0; ip -n near link set eth0 up
ip netns add far; ip link add far type veth peer eth0 netns far
ip address add 198.51.100.1/24 dev far; ip link set far up
ip -n far address add 198.51.100.2/24 dev eth0; ip -n far link set eth0 up
iptables -t nat -A PREROUTING -i far -p tcp --dport 8080 -j DNAT --to "$1:80"
iptables -I FORWARD -i far -j ACCEPT
"""


@pytest.fixture(scope="module")
def booted(virt):
    if problem := network.missing():
        pytest.skip(f"needs {problem}")
    network.start(virt, stp=False)
    domain = DebianDomain(virt)
    console = "<console type='pty'><target type='virtio'/></console>"
    domain.address = parking.start_debian(domain, devices=console)
    yield domain
    domain.remove()


@pytest.fixture
def web(virt, booted):
    yield booted
    print(parking.service_log(virt)[-3000:])
    booted.halite("park", "--after=never", "--port=any")
    booted.halite("wake")


def park(web):
    parking.park(web)
    parking.forget_neighbours(web.libvirtd)


def curl(virt, place, namespace=None):
    prefix = ("ip", "netns", "exec", namespace) if namespace else ()
    said = virt.run(*prefix, "curl", "-sS", "--fail", f"http://{place}/pages/7.html").stdout
    debian.check_page(7, said.encode())


def echo(virt, address, text=b"hello"):
    """Returns the guest's time as it answered."""
    with parking.connect(virt, address, parking.ECHO_PORT, socket.SOCK_DGRAM) as client:
        client.send(text)
        seconds, answer = client.recv(65536).split(b" ", 1)
    assert answer == text
    return int(seconds)


def ping(virt, address):
    is_v6 = ":" in address
    family, protocol = (socket.AF_INET6, 58) if is_v6 else (socket.AF_INET, 1)
    virt.run("sysctl", "-q", "net.ipv4.ping_group_range=0 0")
    with parking.new_socket(virt, family, socket.SOCK_DGRAM, protocol) as client:
        client.sendto(bytes([128 if is_v6 else 8]) + bytes(7) + b"ping", (address, 0))
        assert client.recv(100).endswith(b"ping")


def test_each_protocol_gets_its_answer(virt, web):
    virt.run("sh", "-ec", NEIGHBOURS, "-", web.address)
    clients = [
        ("TCP from 192.168.122.1 ", lambda: curl(virt, web.address)),
        ("TCP from fd00:122::1 ", lambda: curl(virt, f"[{parking.ADDRESS6}]")),
        ("UDP from 192.168.122.1 ", lambda: echo(virt, web.address, bytes(5000))),
        ("UDP from fd00:122::1 ", lambda: echo(virt, parking.ADDRESS6, bytes(5000))),
        ("a ping from 192.168.122.1", lambda: ping(virt, web.address)),
        ("a ping from fd00:122::1", lambda: ping(virt, parking.ADDRESS6)),
        (
            "TCP from 192.168.122.250 ",
            lambda: curl(virt, web.address, "near"),
        ),
        (
            "TCP from 198.51.100.2 ",
            lambda: curl(virt, "198.51.100.1:8080", "far"),
        ),
    ]
    for cause, client in clients:
        park(web)
        client()
        web.halite("wake")
        assert parking.status(web)["last_wake"]["cause"].startswith(cause)


def test_the_clock_is_set_first_and_a_dead_agent_holds_nothing_up(virt, web):
    web.guest.run("date -s @1000000000")
    park(web)
    began = time.time()
    assert began - 5 < echo(virt, web.address) < time.time() + 5

    # Nor is it needed to find the guest's addresses.
    web.guest.run("pkill -STOP qemu-ga")
    try:
        parking.forget_neighbours(virt)
        park(web)
        echo(virt, parking.ADDRESS6)
    finally:
        web.halite("wake")
        web.guest.run("pkill -CONT qemu-ga")


def test_damage_to_what_its_devices_need_leaves_it_parked(virt, web, refused):
    boot_id = web.guest.run("cat /proc/sys/kernel/random/boot_id")
    park(web)
    save = parking.save_file(web)
    blocks = [found.end() for found in re.finditer(b"BLCK", save.read_bytes())]
    parking.rot(save, blocks)
    try:
        refused("wake", web.name, says="it stays parked")
        refused("status", says="checksum")
        assert parking.status(web)["parked"]
    finally:
        parking.rot(save, blocks)
    web.halite("wake")
    assert web.guest.run("cat /proc/sys/kernel/random/boot_id") == boot_id


def test_a_static_address_is_found_without_the_agent(virt, web):
    web.guest.run("pkill qemu-ga; ip address add 192.168.122.251/24 dev eth0")
    try:
        park(web)
        curl(virt, "192.168.122.251")
    finally:
        web.halite("wake")
        web.guest.run("qemu-ga --daemonize --statedir /run --path /dev/vport*p1")


def test_an_idle_connection_goes_on_and_the_lease_is_renewed(virt, web):
    def expiry():
        (lease,) = (each for each in network.leases(virt) if each["ip-address"] == web.address)
        return lease["expiry-time"]

    with parking.connect(virt, web.address, 80) as connection:
        parking.get_page(connection)
        park(web)
        before = expiry()
        host.wait_for(lambda: expiry() > before, "the lease to be renewed")
        with parking.new_socket(virt, socket.AF_INET, socket.SOCK_DGRAM) as chatter:
            chatter.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            chatter.sendto(b"everyone", ("192.168.122.255", parking.ECHO_PORT))
        parking.get_page(connection, 1)
    web.halite("wake")
    assert parking.status(web)["last_wake"]["cause"].endswith("to port 80")


def test_the_guests_filter_applies(virt, web):
    def change_interface(filterref):
        element = network.interface_xml(parking.mac_of(web))
        path.write_text(element.replace("</interface>", f"{filterref}</interface>"))
        web.virsh("update-device", path, "--live")

    path = virt.directory / "filter.xml"
    path.write_text(FILTER)
    virt.virsh("nwfilter-define", path)
    change_interface("<filterref filter='no-echo'/>")
    try:
        web.guest.run(f"busybox ping -c 1 {network.GATEWAY} || true")
        park(web)
        with parking.connect(virt, web.address, parking.ECHO_PORT, socket.SOCK_DGRAM) as client:
            client.send(b"filtered")
            curl(virt, web.address)
            client.setblocking(False)
            with pytest.raises(BlockingIOError):
                client.recv(100)
        web.halite("wake")
        assert parking.status(web)["last_wake"]["cause"].endswith("to port 80")
        host.wait_for(lambda: "park" not in virt.virsh("nwfilter-binding-list"), "the unbinding")
    finally:
        web.halite("wake")
        change_interface("")


def test_parks_when_idle_and_only_then(virt, web):
    def stays_awake(work):
        wakes, end = parking.status(web).get("wakes", 0), time.monotonic() + 10
        while time.monotonic() < end:
            work()
            time.sleep(0.5)
        assert web.state() == "running"
        assert parking.status(web)["wakes"] == wakes

    def await_waiting(reason):
        host.wait_for(lambda: parking.status(web).get("waiting") == reason, reason, interval=0.5)

    web.guest.run("sh -c 'while :; do :; done' & echo $! >/run/work")
    web.halite("park", "--after=3s")
    stays_awake(lambda: None)
    # Five requests a second, which take next to no processor time.
    web.guest.run(f"{READER} & echo $! >/run/reader; sleep 1; kill $(cat /run/work)")
    stays_awake(lambda: None)
    web.guest.run("kill $(cat /run/reader)")
    stays_awake(lambda: echo(virt, web.address))

    terminal = re.findall(r"/dev/pts/\d+", web.virsh("dumpxml"))[0]
    with virt.spawn("sh", "-c", f"exec sleep 600 <{terminal}") as console:
        await_waiting("its console is open")
        web.virsh("blockcopy", "vda", web.directory / "copy", "--shallow", "--transient-job")
        subprocess.run(["kill", str(child_of(console))], check=True)
    await_waiting("a block job is running on it")
    web.virsh("blockjob", "vda", "--abort")

    host.wait_for(lambda: web.state() != "running", "the save to begin")
    curl(virt, web.address)
    for _ in range(2):
        host.wait_for(lambda: parking.status(web)["parked"], "the guest to be parked", interval=0.5)
        curl(virt, web.address)
    host.wait_for(lambda: web.status()["restore"]["packed-bytes"], "memory that stays packed")


def test_cycles_with_requests_and_kills_lose_nothing(virt, web):
    """Each cycle has one request, at any moment from before the command until after its end."""
    rng = random.Random(0)
    boot_id = web.guest.run("cat /proc/sys/kernel/random/boot_id")
    wakes, cycle_s, kills = parking.status(web).get("wakes", 0), 2.0, 0

    def later(delay_s, action, *arguments):
        time.sleep(delay_s)
        action(*arguments)

    def kill_service():
        virt.run("sh", "-c", 'kill -KILL "$@"', "-", *virt.processes("halite-serve"), check=False)
        time.sleep(1)  # As systemd does.
        virt.run("halite", "status", check=False)

    with ThreadPoolExecutor(2) as pool:
        for cycle in range(CYCLES):
            request = (parking.fetch_page, virt, rng.choice((web.address, parking.ADDRESS6)), cycle)
            jobs = [pool.submit(later, rng.uniform(0, 1.3 * cycle_s), *request)]
            if rng.random() < 0.15:
                jobs.append(pool.submit(later, rng.uniform(0, 2 * cycle_s), kill_service))
                kills += 1
            began = time.monotonic()
            web.halite("park")
            cycle_s = min(time.monotonic() - began, cycle_s * 1.1)
            for job in jobs:
                job.result()
            web.halite("wake")
    woken = parking.status(web)["wakes"] - wakes
    print(f"{woken} wakings, {kills} kills, {parking.service_log(virt).count('by TCP')} by TCP")
    assert woken >= CYCLES - kills
    assert web.guest.run("cat /proc/sys/kernel/random/boot_id") == boot_id


def test_a_cloud_image_behind_stp(far):
    """libvirt's default network, on which a new port forwards only after 4 s."""
    guest = CloudDomain(far).define(debian.best_accel()).enable().start()
    address = guest.address()
    login = ("ssh", *cloud.SSH_OPTIONS, "-i", cloud.key(), f"root@{address}", "cat")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(far.command(*login), **pipes) as session:
        deadline = threading.Timer(cloud.BOOT_TIMEOUT_S, session.kill)
        deadline.start()
        try:
            for line in ("before\n", "after\n"):
                session.stdin.write(line)
                assert session.stdout.readline() == line
                park(guest)
            assert far.run("curl", "-sS", "--fail", f"http://{address}/").stdout
            print(parking.service_log(far))
        finally:
            deadline.cancel()
    assert session.returncode == 0
    assert parking.status(guest)["wakes"] >= 2
