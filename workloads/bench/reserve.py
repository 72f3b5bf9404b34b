# SPDX-License-Identifier: LGPL-2.1-or-later
"""Keeps the cost of a fresh page steady, on a host that is itself a virtual machine.

With free page reporting, the hypervisor takes back what has been free for seconds, and the next
touch of it can cost fifty times the usual. Which samples pay that is chance. So memory is held
here, touched, and freed just as a sample needs it: the kernel hands out first what it got last.
"""

import contextlib
import mmap
import threading
import time
from collections.abc import Iterator

from workloads import host
from workloads.bench import memory

_MADV_POPULATE_WRITE = 23
_STEP_MIB = 2
_LEAD_MIB = 96  # freed ahead of the need
_POLL_S = 0.01


class Reserve:
    def __init__(self, mib: int) -> None:
        self._memory = mmap.mmap(-1, mib * host.MIB, flags=mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_DONTFORK)
        with contextlib.suppress(OSError):  # A kernel need not have huge pages.
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._held_bytes = 0
        self.cpu_s = 0.0  # that the latest feeding() has cost

    def refill(self) -> None:
        """Cheapest just after a sample's memory has been freed."""
        self._memory.madvise(_MADV_POPULATE_WRITE)
        self._held_bytes = len(self._memory)

    def free(self, mib: float) -> None:
        size = min(int(mib // _STEP_MIB) * _STEP_MIB * host.MIB, self._held_bytes)
        if size > 0:
            self._held_bytes -= size
            self._memory.madvise(mmap.MADV_DONTNEED, self._held_bytes, size)

    @contextlib.contextmanager
    def feeding(self) -> Iterator[None]:
        """Meanwhile, frees as much as the host's processes and page cache take."""
        self.cpu_s = 0
        self.free(_LEAD_MIB)
        level_mib, over = memory.host_mib(), threading.Event()

        def feed() -> None:
            while not over.wait(_POLL_S):
                self.free(memory.host_mib() - level_mib)
                self.cpu_s = time.thread_time()

        (thread := threading.Thread(target=feed)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()
