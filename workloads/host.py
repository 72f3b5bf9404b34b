# SPDX-License-Identifier: LGPL-2.1-or-later
"""Where things are on the host, the cache of slow products, and waiting with a deadline."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

MIB = 1 << 20
ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("HALITE_BUILD") or ROOT / "build").resolve()
CACHE = Path(
    os.environ.get("HALITE_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "halite"
)
STOCK_QEMU = Path(shutil.which("qemu-system-x86_64") or "/usr/bin/qemu-system-x86_64")
TIMEOUT_S = 120.0
_CLONE_NEWNET = 0x40000000


def _program(name: str, directory: str) -> Path:
    """scripts/build fills bin/; a plain meson build has its programs where they were linked."""
    linked = BUILD / directory / name
    return linked if linked.exists() else BUILD / "bin" / name


HALITE = _program("halite", "halite/cli")
HALITED = _program("halited", "restore-daemon/halited")
HALITE_QEMU = _program("qemu-system-x86_64-halite", "bin")


def kernel_release() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", os.uname().release)[:2])


def pids() -> list[int]:
    """Any of them may have gone by the time it is looked at."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def join_network(pid: int) -> None:
    """Enters that process's network namespace, for this thread and those it starts."""
    with open(f"/proc/{pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot join the network of process {pid}")


def any_qemu() -> Path:
    return HALITE_QEMU if HALITE_QEMU.exists() else STOCK_QEMU


def wait_for(
    probe: Callable[[], T | None], what: str, timeout: float = TIMEOUT_S, interval: float = 0.01
) -> T:
    """Return the first true value of probe()."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(interval)
    return value


def unwind_on_signals() -> None:
    """Unwinding is what removes machines, mounts, loop devices and cgroups."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def enlarge_pipe(pipe: int) -> int:
    """Make a pipe as large as Halite would, if that is allowed. Returns its size."""
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, MIB)
    return fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)


def run(*command: str | Path) -> str:
    """Return a command's output, or raise an error that quotes its complaint."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with {done.returncode}: {done.stderr.strip()}")
    return done.stdout


def fingerprint(inputs: Iterable[Path | str]) -> str:
    """A short key for the contents of some files and strings."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
        digest.update(b"\0")
    return digest.hexdigest()[:12]


def cached(name: str, inputs: Iterable[Path | str], make: Callable[[Path], object]) -> Path:
    """Return the directory that make() filled for these inputs, calling it at most once."""
    product = CACHE / f"{name}-{fingerprint(inputs)}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{product}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not product.exists():
            partial = Path(f"{product}.part")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            make(partial)
            partial.rename(product)
    return product
