# SPDX-License-Identifier: LGPL-2.1-or-later
"""Whether the tests may use KVM."""

from workloads import debian, host, synthetic


def kvm_problem():
    """Tests kill QEMU with no halited to hold its userfaultfd. Stable 6.12 has the kernel's fix."""
    if host.kernel_release() < (6, 12):
        return "before Linux 6.12, killing a guest can hang the host; use scripts/test-host"
    return synthetic.kvm_problem()


def debian_accel():
    return "tcg" if kvm_problem() else debian.best_accel()
