# SPDX-License-Identifier: LGPL-2.1-or-later
"""A child process with a scratch directory, both gone when its `with` block ends."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from workloads.host import TIMEOUT_S, wait_for


class Process:
    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="halite-"))
        self._last_words: str | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self.started = 0.0  # time.monotonic() just before exec

    def _spawn(self, command: Sequence[str | Path], pass_fds: Sequence[int] = ()) -> None:
        with open(self.directory / "stderr", "wb") as log:
            self.started = time.monotonic()
            self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=pass_fds
            )

    def _start_server(self, command: Sequence[str | Path], is_ready: Callable[[], object]) -> None:
        """For a constructor, whose failure no `with` block would clean up after."""
        try:
            self._spawn(command)
            wait_for(lambda: is_ready() or not self.alive, f"{type(self).__name__} to start")
            self.require_alive()
        except BaseException:
            self.close()
            raise

    @property
    def process(self) -> "subprocess.Popen[bytes]":
        assert self._child, "not started"
        return self._child

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    @property
    def stderr(self) -> str:
        """All that it has printed so far; still there after close()."""
        if self._last_words is not None:
            return self._last_words
        return (self.directory / "stderr").read_text(errors="replace")

    def require_alive(self) -> None:
        if not self.alive:
            raise ConnectionError(f"exited with {self.process.returncode}: {self.stderr}")

    def wait_exit(self, timeout: float = TIMEOUT_S) -> int:
        return self.process.wait(timeout)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        if self._child:
            self.kill()
            self._last_words = self.stderr
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
