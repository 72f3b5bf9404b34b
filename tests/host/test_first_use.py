# SPDX-License-Identifier: LGPL-2.1-or-later
"""The host is what it claims to be, and the README's Install and Use sections work on it."""

import re

from host_steps import assert_restored_lazily

from workloads import host
from workloads.realhost import guest, images
from workloads.realhost.guest import Guest


def test_the_host_has_kvm_systemd_cgroup_v2_and_enforcing_apparmor(booted):
    machine, _ = booted
    suite = machine.run(". /etc/os-release; echo $VERSION_CODENAME").strip()
    assert suite == images.SUITES[machine.release]
    assert machine.succeeds("test -c /dev/kvm")
    assert machine.run("cat /proc/1/comm; stat -f -c %T /sys/fs/cgroup") == "systemd\ncgroup2fs\n"
    assert "libvirtd (enforce)" in machine.run("cat /sys/kernel/security/apparmor/profiles")
    print(machine.run("uname -v; dpkg-query -W libvirt0 systemd apparmor qemu-system-x86"))


def test_install_leaves_the_doctor_content(machine):
    assert machine.run("systemctl is-enabled halited.socket") == "enabled\n"
    assert machine.run("systemctl is-active halited.socket") == "active\n"
    machine.run("halite doctor")


def test_the_readmes_commands(machine):
    use = (host.ROOT / "README.md").read_text().partition("\n## Use\n")[2]
    lines = re.findall(r"```sh\n(.*?)```", use, re.DOTALL)[0].splitlines()
    guest.upload(machine)
    web = Guest(machine, "web")
    web.remove()
    web.define()
    for line in lines:
        output = machine.run(line)
        if "virsh start" in line:
            digest = web.fill().digest()
    assert "lazy" in output and "by halited" in output
    assert_restored_lazily(web, digest)
    machine.run("halite doctor web; halite verify web.sav")


def test_qemu_is_unprivileged_confined_and_uses_kvm(web):
    process = f"/proc/{web.pid()}"
    assert web.run(f"readlink {process}/exe") == "/usr/bin/qemu-system-x86_64-halite"
    assert web.run(f"stat -c %U {process}") == "libvirt-qemu"
    assert web.run(f"cat {process}/attr/current") == f"libvirt-{web.virsh('domuuid')} (enforce)"
    assert "kvm-vcpu:0" in web.run(f"ls -l {process}/fd")


def test_a_denial_would_fail_a_test(web, kernel_log):
    assert not kernel_log.complaints()
    web.run(f"! aa-exec -p libvirt-{web.virsh('domuuid')} cat /etc/fstab")
    complaints = host.wait_for(kernel_log.complaints, "the denial to be logged", interval=0.5)
    assert len(complaints) == 1 and 'name="/etc/fstab"' in complaints[0]


def test_managedsave(web):
    digest = web.scribble()
    web.virsh("managedsave")
    web.virsh("start")
    assert_restored_lazily(web, digest)


def test_halite_save_and_restore(web):
    digest = web.scribble()
    web.run("rm -f web.sav; halite save web web.sav; halite restore web.sav")
    assert_restored_lazily(web, digest)
