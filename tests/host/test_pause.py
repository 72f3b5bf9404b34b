# SPDX-License-Identifier: LGPL-2.1-or-later
"""The pause of a lazy save on the test host's kernel. It is printed (give -s), and not judged.

Emulation slows all of it. So compare mem-merge on with off, and the large guest with the small.
"""

from host_steps import run_workload

TOUCHED_MIB = (256, 2048)  # The host has 3 GiB.


def test_a_large_guest_is_saved_lazily_with_or_without_mem_merge(machine):
    output = run_workload(machine, "pause", "--accel", "kvm", *TOUCHED_MIB, timeout=3600)
    print(output)
    for mib in TOUCHED_MIB:
        for merge in ("on", "off"):
            assert f"{mib} MiB touched, mem-merge={merge}: paused for" in output
