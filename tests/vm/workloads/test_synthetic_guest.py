# SPDX-License-Identifier: LGPL-2.1-or-later
"""The other tests rely on the bare-metal guest to notice wrong memory: show that it does."""

import pytest

from workloads.synthetic import PAGE_BYTES, GuestError, Owner, owner_of
from workloads.vm import numa_args


def test_pages_are_where_the_layout_says(make_vm, accel, stock_qemu):
    machine = {"machine": "pc-q35-7.2,max-ram-below-4g=64M", "args": numa_args(64, 64)}
    vm = make_vm(accel=accel, qemu=stock_qemu, fill_mib=8, shared=True, **machine).boot()
    vm.guest.idle()
    layout = vm.guest.layout()
    addresses = {owner: address for address, owner in layout.items()}

    assert min(layout) < 1 << 32 < max(layout)
    assert addresses[Owner(1, 1)] - addresses[Owner(1, 0)] == 16 * PAGE_BYTES
    for address in list(layout)[::97]:
        assert owner_of(vm.read_memory(address, PAGE_BYTES)) == layout[address]


@pytest.mark.parametrize("harm", ["zeroed", "stale", "misplaced", "damaged"])
def test_a_wrong_page_is_reported(make_vm, stock_qemu, tmp_path, harm):
    ram = tmp_path / "ram"
    args = ["-object", f"memory-backend-file,id=ram,size=128M,share=on,mem-path={ram}"]
    args += ["-machine", "memory-backend=ram"]
    vm = make_vm(qemu=stock_qemu, fill_mib=4, idle=True, args=args).boot()
    address, other = list(vm.guest.layout())[700:702]
    stale = vm.read_memory(address, PAGE_BYTES)
    vm.guest.touch(512)
    vm.guest.check()
    page = vm.read_memory(address, PAGE_BYTES)
    wrong = {
        "zeroed": bytes(PAGE_BYTES),
        "stale": stale,
        "misplaced": vm.read_memory(other, PAGE_BYTES),
        "damaged": page[:-1] + bytes([page[-1] ^ 1]),
    }
    with open(ram, "r+b") as file:
        file.seek(address)
        file.write(wrong[harm])

    with pytest.raises(GuestError, match=f"{harm} page: cpu=1"):
        vm.guest.check()
