# SPDX-License-Identifier: LGPL-2.1-or-later
"""Clones of the cloud images, on the host's default network, under KVM and AppArmor."""

import shlex
from pathlib import Path

import pytest

from workloads import cloud, cloud_clones, network
from workloads.domains import CloudDomain
from workloads.libvirtd import QEMU_USER, CommandFailed
from workloads.realhost.machine import GUEST_CPUS, TIMEOUT_S


class HostLibvirt:
    """The host's libvirt, with as much of Libvirtd as a CloudDomain uses."""

    directory = Path("/var/lib/libvirt/images/cloud")
    qemu_user = QEMU_USER

    def __init__(self, machine):
        self.machine = machine

    def run(self, *argv, check=True, user="root", timeout_s=TIMEOUT_S):
        command = shlex.join(map(str, argv))
        done = self.machine.attempt(command, user, timeout=timeout_s)
        if check and done.returncode:
            raise CommandFailed(f"{command}: {done.returncode}\n{done.stdout}{done.stderr}")
        return done

    def virsh(self, *argv):
        return self.run("virsh", "--quiet", *argv).stdout.strip()

    def halite(self, *argv):
        return self.run("halite", *argv).stdout

    def define(self, xml):
        path = self.directory / "domain.xml"
        self.machine.run(f"cat >{path}; virsh define {path}", stdin=xml.encode())

    def share(self, path):
        copy = self.directory / path.name
        if not self.machine.succeeds(f"test -e {copy}"):
            self.machine.upload(path.parent, str(self.directory), path.name)
            self.run("chmod", f"{path.stat().st_mode & 0o777:o}", copy)
        return copy


@pytest.fixture(params=cloud.VARIANTS)
def template(request, machine):
    if machine.release != "debian13":
        pytest.skip("needs the Debian 13 host; tests/vm/ has these with Debian 12's libvirt")
    virt = HostLibvirt(machine)
    machine.run("virsh net-destroy default || true")
    if request.param == "ifupdown":
        # The seed asks for DHCPv6 too, and ifupdown holds up the boot until it has that.
        uuid = f"<uuid>{virt.virsh('net-uuid', 'default')}</uuid>"
        xml = network.network_xml().replace("</name>", f"</name>{uuid}")
        machine.run("virsh net-create /dev/stdin", stdin=xml.encode())
    else:
        virt.virsh("net-start", "default")
    pin = f"<vcpu>1</vcpu><cputune><vcpupin vcpu='0' cpuset='{GUEST_CPUS}'/></cputune>"
    domain = CloudDomain(virt, request.param).define("kvm", request.param, extra=pin)
    catalogue = f"/var/lib/halite/{domain.virsh('domuuid')}"
    try:
        yield domain.enable("daemon-timeout-ms=60000").start()
    finally:
        domain.remove()
        virt.run("rm", "-rf", catalogue, virt.directory)
        virt.virsh("net-destroy", "default")


@pytest.mark.slow_clock
def test_clones_of_a_cloud_image(machine, template):
    pid = machine.run(f"pgrep --oldest --full '[g]uest={template.name},'").strip()
    assert "(enforce)" in machine.run(f"cat /proc/{pid}/attr/current")
    cloud_clones.check_with_agent(template)
    cloud_clones.check_without_agent(template)
