# SPDX-License-Identifier: LGPL-2.1-or-later
"""The soak under KVM, on a kernel that checks its own memory."""

import pytest
from host_steps import run_workload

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

    options = ("--accel", "kvm", "--cycles", cycles)
    output = run_workload(machine, "soak", *options, timeout=600 + 120 * cycles)
    print(output)
    assert f"{cycles} cycles: no wrong byte, hang or leak" in output
    # Free objects are checked only when they are next used, or on request.
    machine.run("for cache in /sys/kernel/slab/*/validate; do echo 1 >$cache || true; done")
    assert "Using fanotify permission checks" in machine.run("dmesg")
    assert int(machine.run("cat /proc/sys/kernel/tainted")) == TAINT_AUX
