# SPDX-License-Identifier: LGPL-2.1-or-later
"""A save that stays under way for as long as its owner likes: nobody reads its pipe till then."""

import contextlib
import os
import select
import sys
from pathlib import Path

from workloads import host
from workloads.qmp import Json
from workloads.vm import VM


class HeldSave(contextlib.ExitStack):
    """Captures the instant at once. What is read from the pipe goes to `path`.

    Closing it fails a save that is still under way.
    """

    def __init__(self, vm: VM, path: Path, trace_ms: int = 0) -> None:
        super().__init__()
        self._vm = vm
        self._path = path
        reading, writing = os.pipe()
        self._pipe = self.enter_context(os.fdopen(reading, "rb", buffering=0))
        with os.fdopen(writing, "wb"):
            # Leaves no room, not even for a small image.
            self._padding = os.write(writing, bytes(host.enlarge_pipe(writing)))
            vm.qmp("halite-save", uri=vm.qmp.send_fd("held", writing), trace_ms=trace_ms)
        path.write_bytes(b"")

    def let_through(self, limit: int = sys.maxsize) -> None:
        """Read this many bytes of the image, or all that are left."""
        while self._padding:
            self._padding -= len(self._pipe.read(self._padding))
        with self._path.open("ab") as image:
            while limit:
                if not select.select([self._pipe], [], [], host.TIMEOUT_S)[0]:
                    raise TimeoutError("the save has stopped writing")
                if not (data := self._pipe.read(min(limit, host.MIB))):
                    return
                limit -= image.write(data)

    def finish(self) -> Json:
        """Let it complete, and return its part of query-halite."""
        assert self._vm.query()["save"]["status"] == "active", "the save was not held"
        self.let_through()
        return self._vm.wait_save()
