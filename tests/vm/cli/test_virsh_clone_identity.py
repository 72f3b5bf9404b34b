# SPDX-License-Identifier: LGPL-2.1-or-later
"""What halite clone does inside its guests, and the templates that it refuses."""

import json
import os
import re
import shutil
import signal
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
from accelerators import debian_accel
from virsh_steps import examine

from workloads import clones, cloud, cloud_clones, debian, host, network
from workloads.domains import CloudDomain, DebianDomain
from workloads.libvirtd import child_of
from workloads.realhost import images

ALLOW = "--allow-duplicate-identity"
# All that QEMU can migrate, with a driver in Debian. libvirt has igb from 9.3 on.
MODELS = ("virtio", "e1000", "e1000e", "rtl8139", "vmxnet3", "pcnet", "ne2k_pci", "i82559er")
# It answers as the agent for Windows does, which alone has guest-get-devices.
WINDOWS_AGENT = r"""
cat >/run/agent <<'END'
enabled() { printf '{"name": "guest-%s", "enabled": true, "success-response": true}' "$1"; }
while :; do
    read -r line || { sleep 0.1; continue; } # The port is at its end until libvirt connects.
    case $line in
    *guest-sync*) id=${line##*:}; echo "{\"return\": ${id%%[!0-9]*}}" ;;
    *guest-info*) echo '{"return": {"version": "9.1.0", "supported_commands": [' \
        "$(enabled exec), $(enabled exec-status), $(enabled get-devices)]}}" ;;
    *) echo '{"error": {"class": "GenericError", "desc": "No such file or directory"}}' ;;
    esac
done
END
set -- /dev/vport*p1
sh /run/agent <>"$1" >&0 2>/dev/null &
"""


@pytest.fixture
def nat(virt):
    if problem := network.missing():
        pytest.skip(f"needs {problem}")
    network.start(virt)


@pytest.fixture
def clone(virt, new_domain):
    """clone(template, name, *options) gives its entry in the JSON. The test's end removes it."""

    def run(template, name, *options, status=0):
        new_domain(name=name)
        done = virt.run("halite", "clone", "--json", *options, template, name, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout)["failed" if status else "clones"][0]

    return run


def checkpoint(domain, name):
    domain.halite("checkpoint", f"--name={name}", "--trace-ms=0")
    return f"{domain.name}@{name}"


def devices(virt, name):
    return ElementTree.fromstring(virt.virsh("dumpxml", name)).find("devices")


def shell(virt, name):
    return debian.Shell(Path(devices(virt, name).find("serial[@type='unix']/source").get("path")))


def macs(virt, name):
    return [mac.get("address") for mac in devices(virt, name).findall("interface/mac")]


def wait_for_agent(domain, state):
    host.wait_for(lambda: f"state='{state}'" in domain.virsh("dumpxml"), "the agent", interval=0.1)


def finding(domain, check):
    (found,) = (entry for entry in examine(domain)["checks"] if entry["check"] == check)
    return f"{found['result']}: {found['detail']}"


def nics_of_every_model(virt):
    models = MODELS + ("igb",) * (virt.version() >= (9, 3))
    return "".join(network.interface_xml(model=model) for model in models)


def test_a_guest_without_an_agent_is_refused_before_it_runs(virt, domain, clone, refused):
    template = checkpoint(domain, "warm")
    refused("clone", template, "a", says="add the channel org.qemu.guest_agent.0")
    assert virt.virsh("list", "--all", "--name") == domain.name
    assert finding(domain, "template").startswith("warning")

    clone(template, "a", "--paused")
    refused("clone", "--finish", "a", says=f"To resume it as it is, use {ALLOW}")
    assert virt.virsh("domstate", "a") == "paused"
    (entry,) = json.loads(virt.halite("clone", "--json", "--finish", ALLOW, "a"))["clones"]
    assert (entry["state"], entry["renewed"]) == ("running", [])
    assert entry["failed_steps"] == ["entropy", "hostname", "machine-id", "ssh-keys", "clock"]


def test_every_nic_model_loads_under_a_new_mac(virt, nat, new_domain, best_accel, clone):
    domain = new_domain().define(best_accel, devices=nics_of_every_model(virt)).enable().start()
    clone(checkpoint(domain, "warm"), "a", "--paused")
    # This is no longer a clone's start, so the state has to suit the new MACs.
    virt.virsh("managedsave", "a")
    virt.virsh("start", "a")
    assert not set(macs(virt, "a")) & set(macs(virt, domain.name))


@pytest.mark.slow
def test_a_port_forwards_at_once_and_an_address_in_use_is_not_taken(virt, nat, new_domain, clone):
    xml = network.network_xml().replace(network.NAME, "tight").replace(network.BRIDGE, "tight")
    xml = re.sub(r"(?s)<ip family.*</ip>", "", xml)
    ranges = "".join(f"<range start='192.168.7.{n}' end='192.168.7.{n}'/>" for n in (2, 3))
    xml = re.sub("<range.*/>", ranges, xml).replace(".122.", ".7.")
    (path := virt.directory / "tight.xml").write_text(xml)
    virt.virsh("net-create", path)
    # A machine with a static address, the only one of the first range.
    for command in (
        "netns add squatter",
        "link add squatter up master tight type veth peer name eth0 netns squatter",
        "-n squatter address add 192.168.7.2/24 dev eth0",
        "-n squatter link set eth0 up",
    ):
        virt.run("ip", *command.split())
    nic = network.interface_xml().replace(network.NAME, "tight")
    domain = new_domain(DebianDomain).define(debian_accel(), devices=cloud.AGENT_CHANNEL + nic)
    domain.enable().start().guest.run(f"modprobe virtio_console\n{clones.DHCP_CLIENT}")
    wait_for_agent(domain, "connected")
    template = checkpoint(domain, "warm")
    # The forward delay cannot then be what ends the wait.
    virt.run("ip", "link", "set", "tight", "type", "bridge", "forward_delay", 3000)
    monitor = virt.spawn("bridge", "monitor", "link")

    assert clone(template, "a")["addresses"] == ["192.168.7.3"]
    os.kill(child_of(monitor), signal.SIGTERM)
    tap = devices(virt, "a").find("interface/target").get("dev")
    states = re.findall(rf"{tap}:.* state (\w+)", monitor.communicate()[0])
    assert "listening" in states and "learning" not in states and states[-1] == "forwarding"
    assert "stp_state 1" in virt.run("ip", "-details", "link", "show", "tight").stdout

    def pings():
        return int(virt.run("nstat", "-asz", "IcmpOutEchos").stdout.split()[-2])

    virt.run("ip", "link", "delete", "squatter")
    virt.run("ip", "neighbour", "flush", "dev", "tight")
    before = pings()
    assert clone(template, "b")["addresses"] == ["192.168.7.2"]
    assert pings() == before > 0


@pytest.mark.slow
def test_an_agent_that_is_slow_to_wake_is_waited_for(virt, nat, new_domain, clone):
    nic = network.interface_xml()
    domain = new_domain(DebianDomain).define(debian_accel(), devices=cloud.AGENT_CHANNEL + nic)
    domain.enable().start().guest.run(f"modprobe virtio_console\n{clones.DHCP_CLIENT}")
    wait_for_agent(domain, "connected")
    clone(checkpoint(domain, "warm"), "a", "--paused")
    virt.virsh("resume", "a")
    # Longer than libvirt waits for its handshake with the agent.
    shell(virt, "a").run(
        "pkill -STOP qemu-ga && { (sleep 20; pkill -CONT qemu-ga) >/dev/null 2>&1 & }"
    )
    (entry,) = json.loads(virt.halite("clone", "--json", "--finish", "a"))["clones"]
    assert "entropy" in entry["renewed"]


def test_an_agent_renews_a_guest_unless_it_cannot(virt, nat, new_domain, clone, refused):
    nic = network.interface_xml()
    domain = new_domain(DebianDomain).define(debian_accel(), devices=cloud.AGENT_CHANNEL + nic)
    domain.enable().start().guest.run(f"modprobe virtio_console\n{clones.DHCP_CLIENT}")
    wait_for_agent(domain, "connected")
    assert finding(domain, "template").startswith("ok")
    template = checkpoint(domain, "warm")
    entry = clone(template, "Web 1")
    (mac,) = macs(virt, "Web 1")
    assert set(entry["renewed"]) >= cloud_clones.STEPS | {"hook"}
    assert entry["addresses"] == [network.address_of(virt, mac)]
    assert shell(virt, "Web 1").run(clones.IDENTITY).splitlines()[1:] == [
        entry["uuid"].replace("-", ""),
        mac,
        "web-1",
        f"Web 1 {entry['uuid']} {template}",
    ]

    domain.guest.run("mount -o bind,ro /etc/machine-id /etc/machine-id")
    failed = clone(checkpoint(domain, "read-only"), "doomed", status=1)
    assert failed["failed_steps"] == ["machine-id"] and "Read-only" in failed["error"]
    assert "doomed" not in virt.virsh("list", "--all", "--name")

    domain.guest.run("pkill qemu-ga; while pidof qemu-ga; do sleep 0.1; done")
    wait_for_agent(domain, "disconnected")
    assert finding(domain, "clock").startswith("warning: its guest agent is not running")
    refused(
        "clone", checkpoint(domain, "stopped"), "a", says="numbers: its guest agent is not running"
    )

    domain.guest.run("qemu-ga --daemonize --statedir /run --path /dev/vport*p1 -b guest-exec")
    wait_for_agent(domain, "connected")
    assert "refuses guest-exec" in finding(domain, "template")
    refused("clone", checkpoint(domain, "no-exec"), "a", says="numbers: its guest agent refuses")

    domain.guest.run("pkill qemu-ga; while pidof qemu-ga; do sleep 0.1; done")
    wait_for_agent(domain, "disconnected")
    domain.guest.run(WINDOWS_AGENT)
    wait_for_agent(domain, "connected")
    assert "runs Windows" in finding(domain, "template")
    remedy = f"it runs Windows, which has no /bin/sh. To accept that, use {ALLOW}"
    refused("clone", "--live", domain.name, "a", says=remedy)
    refused("clone", checkpoint(domain, "windows"), "a", says=remedy)


class GenericDomain(DebianDomain):
    """BusyBox and the agent, on the kernel that has drivers for emulated NICs."""

    def _files(self):
        out = images.guest_files("amd64")
        files = debian.Files(out / "kernel", out / "initrd", out / "root.img")
        return files, f"root=/dev/vda rw {debian.COMMAND_LINE}"


@pytest.mark.slow
def test_every_nic_model_takes_its_new_mac_and_keeps_it(virt, nat, new_domain, clone):
    nics = nics_of_every_model(virt)
    domain = new_domain(GenericDomain).define(debian_accel(), devices=cloud.AGENT_CHANNEL + nics)
    mount = "busybox mount -t sysfs sys /sys\n"
    domain.enable().start().guest.run(
        f"{mount}{clones.DHCP_CLIENT}\n"
        "for nic in /sys/class/net/eth[1-9]; do ip address add 192.0.2.1/24 dev ${nic##*/}; done"
    )
    wait_for_agent(domain, "connected")
    entry = clone(checkpoint(domain, "warm"), "a")
    assert entry["addresses"] == [network.address_of(virt, mac) for mac in macs(virt, "a")]

    guest, listing = shell(virt, "a"), "cat /sys/class/net/eth*/address"
    guest.run("(sleep 1; busybox reboot -f) >/dev/null 2>&1 &")
    wait_for_agent(new_domain(name="a"), "disconnected")
    guest.wait_ready()
    assert sorted(guest.run(mount + listing).split()) == sorted(macs(virt, "a"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", cloud.VARIANTS)
def test_clones_of_a_cloud_image(nat, new_domain, variant):
    template = new_domain(CloudDomain, variant).define(debian_accel(), variant).enable().start()
    cloud_clones.check_with_agent(template)
    cloud_clones.check_without_agent(template)


@pytest.mark.slow
def test_rsa_keys_and_static_addresses(virt, nat, new_domain, clone):
    domain = new_domain(CloudDomain).define(debian_accel()).enable().start()
    rsa = "/etc/ssh/ssh_host_rsa_key"
    old_key = domain.ssh(f"ssh-keygen -q -t rsa -b 1024 -N '' -f {rsa}; cat {rsa}.pub").split()[1]
    (address,) = clone(checkpoint(domain, "rsa"), "a")["addresses"]

    def rsa_key():
        return virt.run("ssh-keyscan", "-T", 60, "-t", "rsa", address, check=False).stdout

    assert old_key not in host.wait_for(rsa_key, "the RSA key", cloud.BOOT_TIMEOUT_S, interval=2)
    virt.virsh("destroy", "a")

    # Now sshd keeps its keys in memory, as it always does from OpenSSH 9.8 on.
    domain.ssh("echo SSHD_OPTS=-r >/etc/default/ssh; systemctl restart ssh")
    (address,) = clone(checkpoint(domain, "keeps-keys"), "r")["addresses"]
    keys = [
        virt.run("ssh-keyscan", "-T", 300, "-t", "ed25519", each).stdout.split()[-1]
        for each in (address, domain.address())
    ]
    assert keys[0] != keys[1]
    # The journal goes on under the new machine id.
    CloudDomain(virt, "r").wait_ssh("logger marker; journalctl | grep -q marker")
    virt.virsh("destroy", "r")

    domain.ssh(
        "netplan set 'ethernets.eth0.addresses=[192.168.122.250/24]' && netplan generate"
        " && networkctl reload"
    )
    assert "sets the template's address, 192.168.122.250" in finding(domain, "template")
    failed = clone(checkpoint(domain, "static"), "b", status=1)
    assert failed["failed_steps"] == ["lease"] and "/etc/netplan/" in failed["error"]

    domain.ssh(
        "mkdir /etc/halite; cd /etc/halite; printf '%s\\n' '#!/bin/sh -e'"
        " 'sed -i s/122.250/122.251/ /etc/netplan/*; netplan generate; networkctl reload'"
        " >clone-hook; chmod +x clone-hook"
    )
    assert "192.168.122.251" in clone(checkpoint(domain, "hook"), "c")["addresses"]
    assert domain.ssh("hostname", "192.168.122.251") == "c\n"


@pytest.mark.slow
def test_the_manual_leads_from_a_cloud_image_to_a_pool_of_runners(make_libvirtd):
    if problem := network.missing() if shutil.which("virt-install") else "virt-install":
        pytest.skip(f"needs {problem}")
    page = (host.ROOT / "docs/clones.md").read_text()
    script = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[0]
    script, downloads = re.subn(r"https://\S+", cloud.download().as_uri(), script)
    assert downloads == 1 and len(script.splitlines()) <= 10

    with make_libvirtd() as virt:
        # virt-install takes KVM wherever QEMU can open it.
        if debian_accel() != "kvm":
            virt.run("install", "-m600", "/dev/null", "/run/no-kvm")
            virt.run("mount", "--bind", "/run/no-kvm", "/dev/kvm", check=False)
            virt.start_libvirtd({"namespaces": []})  # It cannot put that file in a guest's /dev.
            assert "<domain type='kvm'" not in virt.virsh("capabilities")
        network.start(virt)
        virt.run("mkdir", "-p", pool := "/var/lib/libvirt/images", "/var/lib/libvirt/boot")
        (virt.directory / "start-runner").write_text(
            '#!/bin/sh\necho "$1 $(cat /etc/machine-id)" >/var/www/index.html\n'
            "until systemctl start httpd; do sleep 1; done\n"
        )
        done = virt.run("bash", "-exc", f"exec 2>&1\n{script}", timeout_s=3 * cloud.BOOT_TIMEOUT_S)
        print(done.stdout)
        runners = dict(re.findall(r"'(runner-\d+)' is running at ([\d.]+)", done.stdout))
        assert len(set(runners.values())) == 20
        for name, address in runners.items():
            machine_id = virt.virsh("domuuid", name).replace("-", "")
            said = virt.run("curl", "-fsS", "--retry", 60, "--retry-connrefused", address).stdout
            assert said == f"{name} {machine_id}\n"
        virt.virsh("; ".join(f"destroy {name}" for name in runners))
        host.wait_for(lambda: not any(virt.inside(pool).glob("runner*")), "their disks to go")
