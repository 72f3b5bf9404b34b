# SPDX-License-Identifier: LGPL-2.1-or-later
"""Guest clocks stand still from a save to its restore, as they do with stock QEMU."""

import struct
import time

import pytest
from steps import SMALL, migrate_through_exec

ABSENCE_S = 1.0
SLACK_S = 0.2
# Where each clock lies, in nanoseconds, after the name of its section in a stock stream.
CLOCKS = {"timer": 24, "kvmclock": 8}


def clocks(vm, stream):
    """QEMU's virtual clock and, under KVM, kvmclock, in seconds. The guest must be stopped."""
    migrate_through_exec(vm, stream)
    data, found = stream.read_bytes(), {}
    for name in CLOCKS if vm.config.accel == "kvm" else ["timer"]:
        label = bytes([len(name)]) + name.encode()
        (nanoseconds,) = struct.unpack_from(
            ">Q", data, data.rindex(label) + len(label) + CLOCKS[name]
        )
        found[name] = nanoseconds / 1e9
    return found


@pytest.mark.parametrize("how", ["stock", "migrate", "halite-save"])
def test_clocks_go_on_from_the_instant(make_vm, accel, how, tmp_path):
    machine = {"accel": accel, "halite": None if how == "stock" else {}, "idle": True, **SMALL}
    source = make_vm(**machine).boot()
    time.sleep(2 * SLACK_S)  # So that a clock that began again would be behind.
    began = time.monotonic()
    if how == "halite-save":
        source.save(tmp_path / "image")
        source.stop()
    else:
        source.stop()
        source.migrate(tmp_path / "image")
        source.cont()
        source.stop()
    ran_on_s = time.monotonic() - began
    before = clocks(source, tmp_path / "stream")
    time.sleep(ABSENCE_S)

    copy = make_vm(**machine).restore(tmp_path / "image", run=False)
    began = time.monotonic()
    copy.cont()
    copy.guest.ping()
    copy.stop()
    ran_s = time.monotonic() - began

    for name, after in clocks(copy, tmp_path / "stream").items():
        assert before[name] > 2 * SLACK_S
        assert before[name] - ran_on_s - SLACK_S <= after <= before[name] + ran_s + SLACK_S, name
