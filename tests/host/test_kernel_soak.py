# SPDX-License-Identifier: LGPL-2.1-or-later
"""The soak under KVM, on a kernel that checks its own memory."""

import pytest

from workloads import host, synthetic
from workloads.realhost.machine import GUEST_CPUS

pytestmark = pytest.mark.soak
# Debian's kernels set this flag at any use of fanotify's permission events, such as halited's.
TAINT_AUX = 1 << 16


def test_soak_harms_no_kernel(machine, pytestconfig):
    cycles = pytestconfig.getoption("--soak")
    debugging = "cat /sys/kernel/slab/kmalloc-64/sanity_checks /sys/kernel/slab/kmalloc-64/poison"
    assert machine.run(debugging) == "1\n1\n"
    boot = machine.run("dmesg")
    assert "CONFIG_PAGE_POISONING is on" in boot
    assert "kfence: initialized" in boot or machine.release == "debian12"

    machine.upload(host.ROOT, "/srv/soak", "workloads")
    machine.upload(host.CACHE, "/srv/soak/cache", synthetic.kernel().parent.name)
    output = machine.run(
        "cd /srv/soak; export HALITE_BUILD=/usr HALITE_CACHE=/srv/soak/cache\n"
        f"taskset -c {GUEST_CPUS} python3 -m workloads.soak --accel kvm --cycles {cycles}",
        timeout=600 + 120 * cycles,
    )
    print(output)
    assert f"{cycles} cycles: no wrong byte, hang or leak" in output
    # Free objects are checked only when they are next used, or on request.
    machine.run("for cache in /sys/kernel/slab/*/validate; do echo 1 >$cache || true; done")
    assert "Using fanotify permission checks" in machine.run("dmesg")
    assert int(machine.run("cat /proc/sys/kernel/tainted")) == TAINT_AUX
