# SPDX-License-Identifier: LGPL-2.1-or-later
"""halited unregisters the RAM of a QEMU that has died, and never that of one which lives."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import struct
from pathlib import Path

import daemon_client as protocol
import pytest
from specimen import HELD_OPEN, assert_runs_on, status_of

from workloads import host, usage
from workloads.held_save import HeldSave

CLONE_VM, CLONE_FILES = 0x100, 0x400
UFFDIO_REGISTER, MODE_MISSING = 0xC020AA00, 1


def uffd_holder_of(pid):
    def find():
        for other in host.pids():
            with contextlib.suppress(OSError):
                if (
                    Path(f"/proc/{other}/comm").read_text() == "halite-uffd\n"
                    and f"/proc/{pid}/statm" in usage.open_files(other)
                    and status_of(other)["CapEff"] == ["0" * 16]
                    and not Path(f"/proc/{other}/fd/2").is_symlink()  # Its last step.
                ):
                    return other
        return None

    return host.wait_for(find, f"the userfaultfd holder of {pid}")


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def be_client(halited, address, report_fd, twin_has_socket):
    """Has a range held. A twin keeps its memory and userfaultfd alive, as KVM's workers can."""
    libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 16)
    with protocol.Client(halited.socket) as first:
        uffd = os.dup(first.userfaultfd())
    fcntl.ioctl(uffd, UFFDIO_REGISTER, struct.pack("=4Q", address, host.MIB, MODE_MISSING, 0))
    top = ctypes.byref(stack, len(stack) - 64)
    flags = CLONE_VM | CLONE_FILES * twin_has_socket | signal.SIGCHLD
    os.write(report_fd, b"%d" % libc.clone(libc.pause, top, flags, None))
    client = protocol.Client(halited.socket)
    signal.signal(signal.SIGUSR1, lambda *_: client.close())
    client.send(protocol.hold_uffd((address, host.MIB)), uffd)
    while True:
        signal.pause()


@pytest.mark.parametrize(
    ("ending", "twin_has_socket"),
    [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGUSR1, False)],
    ids=["dies", "dies-without-hanging-up", "hangs-up"],
)
def test_memory_is_unregistered_only_if_the_client_dies(
    root, halited, target, ending, twin_has_socket
):
    with mmap.mmap(-1, host.MIB, flags=mmap.MAP_PRIVATE) as memory:
        address = address_of(memory)
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                be_client(halited, address, writing, twin_has_socket)
            finally:
                os._exit(1)
    os.close(writing)
    client = target(child)
    with open(reading, "rb", buffering=0) as report:
        twin = target(int(report.read(16)))

    def is_registered():
        spans = usage.mappings_in(twin.pid, address, host.MIB)
        return any("um" in span["VmFlags"].split() for span in spans)

    uffd_holder = target(uffd_holder_of(client.pid))
    assert status_of(uffd_holder.pid)["Seccomp"] == ["2"]
    uffd_holder.terminate()
    halited.kill()
    assert is_registered()
    os.kill(client.pid, ending)
    uffd_holder.wait_gone()
    assert is_registered() == (ending != signal.SIGKILL)
    client.kill()
    os.waitpid(client.pid, 0)


def test_a_restore_and_a_save_each_have_one_while_they_last(
    root, kvm, new_vm, specimen, halited, target, assert_holds, tmp_path
):
    vm = new_vm(daemon=halited.socket, **HELD_OPEN).restore(specimen.path, run=False)
    late = target(uffd_holder_of(vm.pid))
    assert "anon_inode:[userfaultfd]" in usage.open_files(late.pid)
    # It learns of the restore's end only when a save has registered the same RAM.
    late.freeze()
    with HeldSave(vm, tmp_path / "saved") as save:
        late.thaw()
        late.wait_gone()
        uffd_holder = target(uffd_holder_of(vm.pid))
        vm.digest()
        assert not uffd_holder.gone
        save.finish()
    uffd_holder.wait_gone()
    assert_holds(tmp_path / "saved", vm)
    vm.cont()
    assert_runs_on(vm)


def test_a_guest_has_one_for_as_long_as_memory_is_packed(
    root, kvm, new_vm, specimen, halited, target
):
    vm = new_vm(daemon=halited.socket, unpack="on-demand").restore(specimen.path)
    assert vm.wait_restore()["packed-bytes"] > 0
    uffd_holder = target(uffd_holder_of(vm.pid))
    vm.kill()
    uffd_holder.wait_gone()
