# SPDX-License-Identifier: LGPL-2.1-or-later
"""A guest with several cores in a socket moves over from an older QEMU with the CPU that it had."""

import re

import pytest

from workloads import host
from workloads.vm import VM, Config

# The leaf of CPUID, the register and the bit.
FLAGS = {"ht": (1, "EDX", 28), "cmp-legacy": (0x80000001, "ECX", 1)}


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("asked", [False, True])
def test_a_flag_that_topology_implies_is_reported_only_if_asked_for(flag, asked, tmp_path):
    """libvirt asks for what the source reported, and refuses a destination that reports more."""
    leaf, register, bit = FLAGS[flag]
    # From the reset vector: mov eax, leaf; cpuid; hlt.
    code = b"\x66\xb8" + leaf.to_bytes(4, "little") + b"\x0f\xa2\xf4"
    (tmp_path / "bios").write_bytes(bytes(0xFFF0) + code.ljust(16, b"\0"))
    args = ["-smp", "2,sockets=1,cores=2", "-cpu", f"qemu64,{flag}=on" if asked else "qemu64"]
    config = Config(firmware=str(tmp_path / "bios"), memory_mib=32, args=args)

    def reported(vm):
        return vm.qmp("qom-get", path=vm.qmp("query-cpus-fast")[0]["qom-path"], property=flag)

    with VM(config) as source, VM(config) as vm:
        assert reported(source.start("-S")), "a new guest is described as by stock QEMU 10.0"
        source.save(tmp_path / "image")
        assert reported(vm.start("-S", "-incoming", "defer")) == asked
        vm.load(tmp_path / "image")
        vm.cont()
        host.wait_for(lambda: "HLT=1" in vm.qmp.human("info registers"), "CPUID to have run")
        value = re.findall(rf"{register}=(\w+)", vm.qmp.human("info registers"))[0]
        assert int(value, 16) >> bit & 1


def test_a_running_guest_moves_over_from_the_distributions_qemu(new_domain, accel):
    """The steps of docs/save-restore.md."""
    cpu = "<cpu><model>qemu64</model><topology sockets='1' cores='2' threads='1'/>"
    cpu += "<feature policy='disable' name='svm'/></cpu><vcpu>2</vcpu>"
    domain = new_domain().define(accel, extra=cpu).start().enable()
    saved, xml = domain.directory / "saved", domain.directory / "domain.xml"
    domain.virsh("save", saved)
    xml.write_text(domain.virsh("dumpxml", "--security-info"))
    domain.libvirtd.virsh("restore", saved, "--xml", xml)
    assert "qemu-system-x86_64-halite" in domain.virsh("dumpxml")
    domain.guest.check()

    domain.virsh("save", saved)
    domain.libvirtd.virsh("restore", saved)
    domain.guest.check()
