# SPDX-License-Identifier: LGPL-2.1-or-later
"""Where pages end up in an image, and what a restore reads because of it.

Neighbouring virtual pages of the guest lie far apart physically, and it goes through them in
steps, so that first-touch, virtual and physical order all differ.
"""

import pytest
from steps import HELD_RESTORE, inspect, runs_on

from workloads import host, usage

STEP, TOUCHES, PAGES = 3, 100, 2048
GUEST = {"memory_mib": 32, "fill_mib": 16, "idle": True, "step": STEP}
TOUCHED = [STEP * n for n in range(TOUCHES)]
WINDOW_MS = 700


def filled_blocks(halite, image, owners):
    """The locality blocks that hold filled pages, each with the owners of those, as stored."""
    blocks = inspect(halite, image, "--blocks")["blocks"]
    for block in blocks:
        block["owners"] = [owners[p["address"]] for p in block["pages"] if p["address"] in owners]
    return [block for block in blocks if block["owners"]]


def touch_in_window(vm, command, **arguments):
    """Trace TOUCHES pages on each vCPU. The window is widened if a busy host lets it close."""
    for window_ms in (WINDOW_MS, 8 * WINDOW_MS, 64 * WINDOW_MS):
        vm.guest.command("seek 0")
        vm.qmp(command, trace_ms=window_ms, **arguments)
        vm.guest.touch(TOUCHES)
        in_time = vm.query()["save"]["tracing"]
        info = vm.wait_save()
        if in_time:
            return info
    pytest.fail("the guest never finished within the trace window")


def assert_first_touch_order(blocks):
    traced = [block for block in blocks if block["origin"] == "access"]
    assert blocks[: len(traced)] == traced, "traced blocks come first"
    regions = []
    for vcpu in (0, 1):
        own = [block for block in traced if block["vcpu"] == vcpu]
        assert len(own) > 1
        (region,) = {owner.cpu for block in own for owner in block["owners"]}
        assert touched_pages(own) == TOUCHED
        regions.append(region)
    assert {block["vcpu"] for block in traced} == {0, 1}
    return regions


def touched_pages(blocks):
    return [o.page for block in blocks for o in block["owners"] if o.page in TOUCHED]


@pytest.fixture
def guest(accel):
    # With a stride of 2, a page shares its memory block with one half the region away.
    return {"accel": accel, "stride": 2, **GUEST}


@pytest.mark.parametrize("shared", [False, True], ids=["own-address-spaces", "one-address-space"])
def test_each_vcpu_fills_its_own_blocks_in_first_touch_order(
    make_vm, halite, guest, shared, tmp_path
):
    vm = make_vm(shared=shared, **guest).boot()
    info = touch_in_window(vm, "halite-save", uri=f"file:{tmp_path / 'image'}")

    regions = assert_first_touch_order(filled_blocks(halite, tmp_path / "image", vm.guest.layout()))
    # Under KVM, nothing tells which of two vCPUs in one address space began which stream.
    assert (sorted(regions) if shared and guest["accel"] == "kvm" else regions) == [0, 1]
    assert info["traced-bytes"] >= 2 * TOUCHES * 8192


def test_first_touch_order_is_not_virtual_order(make_vm, halite, accel, tmp_path):
    step = 1237
    vm = make_vm(accel=accel, halite={"memory-block-size": 4096}, **{**GUEST, "step": step}).boot()
    touch_in_window(vm, "halite-save", uri=f"file:{tmp_path / 'image'}")

    blocks = filled_blocks(halite, tmp_path / "image", vm.guest.layout())
    for vcpu in (0, 1):
        stored = [owner for b in blocks if b.get("vcpu") == vcpu for owner in b["owners"]]
        assert stored == [(vcpu, n * step % PAGES) for n in range(TOUCHES)]


@pytest.mark.parametrize("how", ["halite-save", "migrate"])
@pytest.mark.parametrize("shared", [False, True], ids=["own-address-spaces", "one-address-space"])
def test_untouched_pages_follow_virtual_order(make_vm, halite, accel, shared, how, tmp_path):
    vm = make_vm(accel=accel, shared=shared, **GUEST).boot()
    owners = vm.guest.layout()
    vm.stop()
    (vm.save if how == "halite-save" else vm.migrate)(tmp_path / "image")

    blocks = filled_blocks(halite, tmp_path / "image", owners)
    assert {block["origin"] for block in blocks} == {"user"}
    assert len({block["root"] for block in blocks}) == (1 if shared else 2)
    for cpu in (0, 1):
        stored = [owner.page for block in blocks for owner in block["owners"] if owner.cpu == cpu]
        assert sorted(stored) == list(range(PAGES))
        # The second page of each memory block comes along with the first.
        assert stored[::2] == sorted(stored[::2])
        assert stored != [owner.page for _, owner in sorted(owners.items()) if owner.cpu == cpu]


def test_the_order_of_a_trace_goes_into_a_later_migrate(make_vm, halite, guest, tmp_path):
    vm = make_vm(**guest).boot()
    owners = vm.guest.layout()
    assert touch_in_window(vm, "halite-trace")["image-bytes"] == 0
    runs_on(vm)
    vm.stop()
    vm.migrate(tmp_path / "image")

    assert assert_first_touch_order(filled_blocks(halite, tmp_path / "image", owners)) == [0, 1]


@pytest.mark.parametrize("engine", ["daemon", "qemu"])
def test_a_restore_records_an_order_and_later_cycles_carry_it(
    make_vm, halite, halited, guest, engine, tmp_path
):
    untraced, recorded, carried, trace = (tmp_path / name for name in "abct")
    source = make_vm(**guest).boot()
    owners = source.guest.layout()
    source.stop()
    source.migrate(untraced)
    assert inspect(halite, untraced)["trace"]["touches"] == 0

    daemon = halited.socket if engine == "daemon" else ""
    options = {"daemon": daemon, "record-ms": 3_600_000, "trace-file": trace}
    recorder = make_vm(halite=options, **guest).restore(untraced)
    recorder.guest.touch(TOUCHES)
    assert recorder.query()["restore"]["recording"]
    recorder.stop()
    recorder.migrate(recorded)
    assert assert_first_touch_order(filled_blocks(halite, recorded, owners)) == [0, 1]

    header, *lines = trace.read_text().splitlines()
    assert header == "halite-trace 1"
    offsets = [int(line.split()[1], 16) for line in lines if line.startswith("pc.ram ")]
    touches = [owners[offset] for offset in offsets if offset in owners]
    assert [page for cpu, page in touches if cpu == 1] == TOUCHED

    carrier = make_vm(halite={"daemon": daemon}, **guest).restore(recorded)
    assert not carrier.query()["restore"]["recording"]
    carrier.wait_restore()
    carrier.stop()
    carrier.migrate(carried)
    assert assert_first_touch_order(filled_blocks(halite, carried, owners)) == [0, 1]


def test_recording_ends_by_itself(make_vm, tmp_path):
    make_vm(**GUEST).boot().save(tmp_path / "image")
    options = {"record-ms": 100, "trace-file": tmp_path / "trace"}
    copy = make_vm(halite=options, **GUEST).restore(tmp_path / "image")

    assert not copy.wait_restore()["recording"]
    assert (tmp_path / "trace").stat().st_mode & 0o777 == 0o600
    runs_on(copy)


@pytest.mark.parametrize("engine", ["daemon", "qemu"])
def test_a_fault_installs_its_whole_block_and_no_other(
    make_vm, halite, halited, accel, engine, tmp_path
):
    source = make_vm(accel=accel, **GUEST).boot()
    owners = source.guest.layout()
    source.save(tmp_path / "image")
    options = {"daemon": halited.socket if engine == "daemon" else "", "x-readahead": False}
    copy = make_vm(accel=accel, halite={**options, **HELD_RESTORE}, **GUEST)
    copy.restore(tmp_path / "image").guest.command("seek 1100")
    before = usage.resident_pages(copy) & owners.keys()

    copy.guest.touch(1)

    blocks = filled_blocks(halite, tmp_path / "image", owners)
    faulted = [block for block in blocks if {(0, 1100), (1, 1100)} & set(block["owners"])]
    expected = {page["address"] for block in faulted for page in block["pages"]}
    assert len(faulted) == 2
    assert len(expected - before) > 32
    host.wait_for(lambda: expected <= usage.resident_pages(copy), "the rest of both blocks")
    # The guest also touches its own tables, and the last of those share a block with filled pages.
    mixed = [block for block in blocks if len(block["owners"]) < len(block["pages"])]
    expected |= before | {page["address"] for block in mixed for page in block["pages"]}
    assert len(expected) < len(owners) / 10
    assert usage.resident_pages(copy) & owners.keys() <= expected


@pytest.mark.parametrize("engine", ["daemon", "qemu"])
def test_the_guest_runs_before_most_of_the_image_is_read(make_vm, halited, accel, engine, tmp_path):
    machine = {"accel": accel, "memory_mib": 96, "fill_mib": 64, "working_mib": 2}
    source = make_vm(**machine).boot()
    source.save(tmp_path / "image", trace_ms=100)
    source.kill()

    daemon = halited.socket if engine == "daemon" else ""
    copy = make_vm(halite={"daemon": daemon, **HELD_RESTORE}, **machine).restore(tmp_path / "image")
    copy.guest.touch(1024)

    info = host.wait_for(lambda: (i := copy.query()["restore"])["read-bytes"] and i, "a report")
    assert (info["status"], info["engine"]) == ("active", engine)
    assert info["read-bytes"] < info["total-bytes"] / 4
    assert len(usage.resident_pages(copy)) < 64 * 256 / 4
    runs_on(copy)
