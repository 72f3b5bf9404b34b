# SPDX-License-Identifier: LGPL-2.1-or-later
"""The order over many saves: it stays small, follows the guest, and survives idleness.

Restores here read only what faults ask for, so no count depends on who wins a race.
"""

import pytest
from steps import FOREVER_MS, inspect

from workloads import host

PAGES = 384  # half of the working set
GUEST = {"memory_mib": 64, "fill_mib": 48, "working_mib": 3, "idle": True, "stride": 1}
HELD = {"x-fill": False, "x-readahead": False, "record-ms": FOREVER_MS}


class Parked:
    """A guest that is saved and restored again and again. Its work is numbered by where it is."""

    def __init__(self, make_vm, halite, directory, options=None, **guest):
        self.make = lambda: make_vm(halite={**HELD, **(options or {})}, **GUEST, **guest)
        self.halite = halite
        self.images = (directory / f"{number}.image" for number in range(100))
        self.vm = self.make().boot()
        self.owners = self.vm.guest.layout()
        self.share = 2 * PAGES // self.vm.config.cpus

    def work(self, place):
        self.vm.guest.shift(place * self.share)
        self.vm.guest.touch(self.share)

    def save(self):
        """As virsh save does."""
        self.image = next(self.images)
        self.vm.stop()
        self.vm.migrate(self.image)
        self.vm.kill()

    def restore(self, run=True):
        self.vm = self.make().restore(self.image, run=run)

    def cycle(self, place):
        self.restore()
        self.work(place)
        self.save()

    def order(self):
        """Where the work of each filled page in the image's traced blocks is, as stored."""
        blocks = inspect(self.halite, self.image, "--blocks")["blocks"]
        addresses = [p["address"] for b in blocks if b["origin"] == "access" for p in b["pages"]]
        return [self.owners[a].page // self.share for a in addresses if a in self.owners]


@pytest.fixture
def park(make_vm, halite, tmp_path):
    return lambda **fields: Parked(make_vm, halite, tmp_path, **fields)


@pytest.mark.parametrize("command", ["halite-save", "halite-trace"])
def test_traces_forget_what_the_guest_has_left(park, command):
    guest = park()
    guest.save()
    for place in range(6):
        guest.restore()
        if command == "halite-save":
            guest.image = next(guest.images)
            guest.vm.begin_save(guest.image, FOREVER_MS)
            guest.work(place)
            guest.vm.quit()  # It closes the window, and waits for the save.
        else:
            guest.vm.qmp(command, trace_ms=FOREVER_MS)
            guest.work(place)
            guest.save()

    order = guest.order()
    assert order.count(5) == 2 * PAGES
    # Each vCPU has a batch of blocks open, so the two overlap a little.
    assert set(order[:PAGES]) == {5}
    assert order.count(4) > PAGES
    assert len(order) < 2.2 * 2 * PAGES


@pytest.mark.parametrize("engine", ["daemon", "qemu"])
def test_one_plain_cycle_learns_a_working_set_that_moved(park, halited, engine):
    guest = park(options={"daemon": halited.socket if engine == "daemon" else ""})
    guest.save()
    guest.cycle(0)
    guest.restore()
    assert not guest.vm.query()["restore"]["recording"]
    guest.work(7)
    guest.save()

    order = guest.order()
    assert order.count(7) == 2 * PAGES
    assert order[: 2 * PAGES].count(7) > 1.4 * PAGES, "the new work comes first"
    guest.cycle(7)
    assert sorted(guest.order()) == sorted(order), "the same work again changes nothing"


def test_plain_cycles_forget_what_the_guest_has_left(park):
    # With two vCPUs, the order of their faults can keep a memory block of each from being cut.
    guest = park(cpus=1)
    guest.save()
    for place in range(0, 12, 2):
        guest.cycle(place)

    order = guest.order()
    assert order.count(10) == 2 * PAGES
    assert 2 not in order
    assert len(order) < 3.7 * 2 * PAGES  # thrice a region, with the blocks at its edges


def test_a_stray_miss_adds_only_its_memory_block(park):
    guest = park()
    guest.save()
    guest.cycle(0)
    guest.restore()
    guest.vm.guest.shift(7 * PAGES)
    guest.vm.guest.touch(1)
    guest.save()

    assert sorted(guest.order()) == [0] * 2 * PAGES + [7] * 4


@pytest.mark.parametrize("trained", [False, True], ids=["no-order", "order"])
def test_a_guest_that_does_not_run_keeps_its_order(park, halite, trained):
    guest = park()
    guest.save()
    if trained:
        guest.cycle(3)
    before = sorted(guest.order()), inspect(halite, guest.image)["trace"]["touches"]
    guest.restore(run=False)
    guest.vm.digest()
    guest.save()

    assert (sorted(guest.order()), inspect(halite, guest.image)["trace"]["touches"]) == before


def test_by_default_a_guest_at_work_is_not_recorded(make_vm, tmp_path):
    machine = {"memory_mib": 128, "fill_mib": 96, "working_mib": 96, "stride": 1}
    source = make_vm(**machine).boot()
    source.stop()
    source.migrate(tmp_path / "image")
    vm = make_vm(halite={"x-fill": False}, **machine).restore(tmp_path / "image")

    host.wait_for(lambda: not vm.query()["restore"]["recording"], "recording to end")
    assert vm.query()["restore"]["faults"] < 4096
