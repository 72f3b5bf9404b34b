# SPDX-License-Identifier: LGPL-2.1-or-later
"""RAM is never set aside while KVM holds pages of it for a nested guest.

KVM's answer is made up, since few hosts can run Hyper-V's interface for nested guests.
"""

import preload
import pytest

from workloads.qmp import QmpError
from workloads.vm import VM, Config

GUEST_MODE, EVMCS = 1, 4


def nested_vm(kvm, flags):
    prefix = preload.prefix("nested-state", NESTED_FLAGS=flags)
    return VM(Config(accel=kvm, memory_mib=32, prefix=prefix, args=["-cpu", "qemu64,svm=on"]))


@pytest.mark.parametrize(
    ("flags", "reason"), [(GUEST_MODE, "running a nested guest"), (EVMCS, "enlightened VMCS")]
)
def test_pages_that_kvm_holds_are_not_set_aside(kvm, flags, reason, tmp_path):
    with nested_vm(kvm, flags) as vm:
        vm.start("-S").save(tmp_path / "image")
        info = vm.query()["save"]
        assert info["mode"] == "stopped" and reason in info["reason"]
        with pytest.raises(QmpError, match=reason):
            vm.qmp("halite-trace")


def test_a_guest_that_only_could_nest_is_saved_lazily(kvm, tmp_path):
    with nested_vm(kvm, 0) as vm:
        assert vm.start("-S").save(tmp_path / "image")["mode"] == "lazy"
