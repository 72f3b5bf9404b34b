# SPDX-License-Identifier: LGPL-2.1-or-later
"""Memory that stays packed, under libvirt and its sandbox."""

from virsh_steps import checkpoint

from workloads.synthetic import Workload


def test_it_stays_packed_through_saves_and_a_checkpoint(virt, new_domain, best_accel):
    domain = new_domain().define(best_accel, Workload(fill_mib=32, idle=True))
    domain.enable("unpack=on-demand,record-ms=0").start()
    path = domain.directory / "saved"
    domain.virsh("save", path)
    virt.virsh("restore", path)
    said = domain.halite("status", "--wait")
    assert "restore: completed" in said and "MiB is still compressed" in said

    domain.virsh("save", path)
    virt.virsh("restore", path)
    domain.virsh("managedsave")
    domain.virsh("start")
    checkpoint(domain, domain.directory / "checkpoint")
    assert "still compressed" in domain.halite("status")
    domain.guest.check()


def test_enable_sets_the_property(new_domain):
    domain = new_domain().define("tcg")
    domain.halite("enable", "--unpack", "On-Demand")
    assert ",unpack=on-demand" in domain.definition()
    domain.halite("enable", "--unpack=auto")
    assert "on-demand" not in domain.definition()
