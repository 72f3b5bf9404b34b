# SPDX-License-Identifier: LGPL-2.1-or-later
"""A private instance of the restore daemon."""

import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from workloads import host
from workloads.process import Process


class Halited(Process):
    """Starts halited and waits until it listens. `prefix` is a command to run it under."""

    def __init__(
        self,
        *arguments: str,
        socket: Path | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.socket = socket or self.directory / "halited.sock"
        command: list[str | Path] = [*prefix, host.HALITED, "--socket", self.socket, *arguments]
        self._start_server(command, lambda: "listening" in self.stderr)

    def workers(self) -> list[int]:
        """The process ids of its children."""
        pids = []
        for pid in host.pids():
            with contextlib.suppress(OSError):
                state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
                if int(parent) == self.pid and state != "Z":
                    pids.append(pid)
        return pids

    def kill_workers(self) -> None:
        for pid in self.workers():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        if self._child and self.alive:
            self.kill_workers()
        super().close()
