# SPDX-License-Identifier: LGPL-2.1-or-later
"""Parked guests under systemd and AppArmor, and through a reboot of their host."""

import json
import shlex

import pytest
from test_cloud_clones import HostLibvirt

from workloads import cloud, host
from workloads.domains import CloudDomain
from workloads.realhost import package
from workloads.realhost.machine import GUEST_CPUS, TIMEOUT_S

# An emulated host can take longer to start a domain than TCP tries to connect by default.
CURL = "sysctl -q net.ipv4.tcp_syn_retries=10; curl -sS --fail --connect-timeout 800"
# The host reaches VLAN 10 through a port of its own.
VLAN_BRIDGE = """
ip link add trunk up type bridge vlan_filtering 1
ip link add ten up type veth peer ten-port; ip link set ten-port master trunk up
bridge vlan del dev ten-port vid 1; bridge vlan add dev ten-port vid 10 pvid untagged
ip address add 192.0.2.254/24 dev ten
"""
VLAN_INTERFACE = (
    "<interface type='bridge'><source bridge='trunk'/><vlan><tag id='10'/></vlan>"
    "<model type='virtio'/><filterref filter='clean-traffic'/></interface>"
)


@pytest.fixture
def debian13(machine):
    if machine.release != "debian13":
        pytest.skip("needs the Debian 13 host; tests/vm/ has these with Debian 12's libvirt")
    package.install_from_debian(machine, "curl")
    yield machine
    print(machine.run("journalctl --no-pager -n 60 -u halite-serve; halite status || true"))


@pytest.fixture
def instance(debian13):
    virt = HostLibvirt(debian13)
    # The reboot would wait five minutes for the other domain to shut down.
    debian13.run(
        "virsh destroy web || true; virsh net-autostart default\n"
        "virsh net-list --name | grep -qx default || virsh net-start default"
    )
    pin = f"<vcpu>1</vcpu><cputune><vcpupin vcpu='0' cpuset='{GUEST_CPUS}'/></cputune>"
    domain = CloudDomain(virt, "instance").define("kvm", extra=pin)
    try:
        yield domain.enable("daemon-timeout-ms=60000").start()
    finally:
        domain.remove()
        virt.run("rm", "-rf", virt.directory)
        debian13.run("virsh net-autostart --disable default; virsh net-destroy default")


def wait_for(machine, script):
    host.wait_for(lambda: machine.succeeds(script), script, TIMEOUT_S, interval=2)


def park(machine, name, *options):
    """The end of an earlier connection may wake it again."""

    def stays_parked():
        machine.run(shlex.join(["halite", "park", name, *options]))
        # A second request is answered only after a waking that was due.
        machine.run(f"halite park --after never {name}")
        return machine.run(f"virsh domstate {name}").strip() == "shut off"

    host.wait_for(stays_parked, "the guest to stay parked", TIMEOUT_S)
    machine.run("ip neighbour flush dev virbr0 || true")


def test_curl_and_ssh_across_a_reboot(debian13, instance):
    machine, address = debian13, instance.address()
    boot_id = instance.ssh("cat /proc/sys/kernel/random/boot_id")
    key = instance.libvirtd.share(cloud.key())
    ssh = shlex.join(["ssh", *cloud.SSH_OPTIONS, "-i", str(key), f"root@{address}", "cat"])
    session = shlex.quote(f"exec {ssh} <>/run/ssh-in >/run/ssh-out")
    machine.run(f"mkfifo /run/ssh-in; systemd-run --collect --unit=idle-ssh sh -c {session}")
    for line in ("before", "after"):
        machine.run(f"echo {line} >/run/ssh-in")
        wait_for(machine, f"grep -qx {line} /run/ssh-out")
        if line == "after":
            machine.run("systemctl stop idle-ssh")
        park(machine, instance.name)
    assert machine.run("ps -o user= -C halite-park").split() == ["nobody"]
    machine.run("systemctl restart halite-serve")
    assert machine.run(f"{CURL} http://{address}/") == "hello\n"

    park(machine, instance.name)
    machine.reboot()
    wait_for(machine, "bridge link | grep -q ' park.* state forwarding'")
    assert instance.state() == "shut off"
    assert machine.run(f"{CURL} http://{address}/") == "hello\n"
    assert instance.ssh("cat /proc/sys/kernel/random/boot_id", address) == boot_id
    pid = machine.run(f"pgrep --oldest --full '[g]uest={instance.name},'").strip()
    assert "(enforce)" in machine.run(f"cat /proc/{pid}/attr/current")
    status = instance.status()
    assert status["restore"]["mode"] == "lazy", json.dumps(status)
    assert status["parking"]["last_wake"]["cause"].endswith("to port 80")


def test_on_a_vlan_and_behind_a_filter(debian13, new_guest):
    machine, guest = debian13, new_guest("tenant").define()
    guest.redefine(guest.virsh("dumpxml").replace("</devices>", f"{VLAN_INTERFACE}</devices>"))
    guest.halite("enable")
    machine.run(VLAN_BRIDGE)
    try:
        digest = guest.start().digest()
        guest.shell(
            "busybox ip address add 192.0.2.1/24 dev eth0; busybox ip link set eth0 up\n"
            "echo hello >/run/index.html; busybox httpd -h /run\n"
            "until busybox ping -c 1 192.0.2.254; do :; done"
        )
        park(machine, guest.name, "--address=192.0.2.1")
        ports = json.loads(machine.run("bridge --json vlan show"))
        (port,) = (each for each in ports if each["ifname"].startswith("park"))
        assert 10 in [vlan["vlan"] for vlan in port["vlans"] if "PVID" in vlan.get("flags", [])]
        assert port["ifname"] in machine.run("virsh nwfilter-binding-list")
        assert machine.run(f"ip neighbour flush dev ten; {CURL} http://192.0.2.1/") == "hello\n"
        assert guest.digest() == digest
        wait_for(machine, "! virsh nwfilter-binding-list | grep park")
    finally:
        guest.remove()
        machine.run("ip link delete ten; ip link delete trunk")
