# SPDX-License-Identifier: LGPL-2.1-or-later
"""vhost-user back ends, and I/O through them that a guest checks."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from workloads import host
from workloads.process import Process
from workloads.vm import option_list

PROGRAM = "qemu-storage-daemon"


class _BackEnd(Process):
    def __init__(self) -> None:
        super().__init__()
        self.socket = self.directory / "vhost"

    def chardev_args(self) -> list[str]:
        return ["-chardev", option_list("socket", {"id": "vhost", "path": self.socket})]


class StorageDaemon(_BackEnd):
    """Serves a raw file to one QEMU at a time. `prefix` is a command to run it under."""

    def __init__(self, disk: Path, prefix: Sequence[str] = (), iops: int = 0) -> None:
        super().__init__()
        pid_file = self.directory / "pid"
        file = {"node-name": "file", "filename": disk, "locking": False}
        limit = {"node-name": "disk", "file": "file", "throttle-group": "limit"}
        export = {"id": "export", "node-name": "disk", "writable": True}
        export |= {"addr.type": "unix", "addr.path": self.socket}
        command = [*prefix, PROGRAM, "--pidfile", str(pid_file)]
        command += ["--object", f"throttle-group,id=limit,limits.iops-total={iops}"]
        command += ["--blockdev", option_list("file", file)]
        command += ["--blockdev", option_list("throttle", limit)]
        command += ["--export", option_list("vhost-user-blk", export)]
        self._start_server(command, pid_file.exists)

    def device_args(self, slot: int = 9) -> list[str]:
        device = f"vhost-user-blk-pci,chardev=vhost,num-queues=1,addr={slot:x}"
        return [*self.chardev_args(), "-device", device]


class Virtiofsd(_BackEnd):
    """Shares a directory under the tag `files`."""

    _PROGRAM = shutil.which("virtiofsd") or "/usr/libexec/virtiofsd"

    def __init__(self, directory: Path) -> None:
        super().__init__()
        options = [f"--socket-path={self.socket}", f"--shared-dir={directory}", "--sandbox=chroot"]
        self._start_server([self._PROGRAM, *options], self.socket.exists)

    @classmethod
    def can_migrate(cls) -> bool:
        return bool(shutil.which(cls._PROGRAM)) and "migrate-precopy" in host.run(
            cls._PROGRAM, "--print-capabilities"
        )

    def device_args(self) -> list[str]:
        return [*self.chardev_args(), "-device", "vhost-user-fs-pci,chardev=vhost,tag=files,addr=9"]


class CheckedIo:
    """A loop in a Debian guest that rewrites a file or disk, and compares it with a copy in RAM.

    Its writes are buffered, so the back end reads pages that the guest has not touched for a while.
    """

    _LOOP = """
        copy() { dd bs=64K count=1 conv=notrunc status=none "$@"; }
        round=0
        while round=$((round + 1)); to=$((round % 64)); back=$((round * 13 % 64)); do
            copy if=/run/pool of=/run/mirror skip=$((round * 7 % 61)) seek=$to || break
            copy if=/run/mirror of=$target skip=$to seek=$to || break
            copy if=$target of=/run/read skip=$back iflag=direct || break
            cmp -n 65536 /run/read /run/mirror 0 $((back * 65536)) || break
            echo >>/run/rounds
            [ ! -e /run/enough ] || { touch /run/ended; exit; }
        done
        echo "it failed in round $round"
    """

    def __init__(self, target: str) -> None:
        self._target = target

    def start(self, run: Callable[[str], str]) -> None:
        run(
            f"target={self._target}; head -c 4M /dev/urandom >/run/pool; : >/run/rounds\n"
            "cp /run/pool /run/mirror; dd if=/run/pool of=$target bs=1M conv=fsync status=none\n"
            f"({self._LOOP}) >/run/io.log 2>&1 &"
        )

    def goes_on(self, run: Callable[[str], str], rounds: int = 8) -> None:
        """Raises GuestError if the loop has met an error or a wrong byte."""
        run(
            f"goal=$(($(wc -c </run/rounds) + {rounds}))\n"
            "until [ -s /run/io.log ] || [ $(wc -c </run/rounds) -ge $goal ]; do sleep 0.2; done\n"
            "cat /run/io.log; [ ! -s /run/io.log ]"
        )

    def finish(self, run: Callable[[str], str]) -> str:
        """Ends it. Returns the SHA-256 that the target's first 4 MiB should now have."""
        return run(
            "touch /run/enough; until [ -e /run/ended ] || [ -s /run/io.log ]; do sleep 0.2; done\n"
            "cat /run/io.log; [ ! -s /run/io.log ] && sync && sha256sum /run/mirror"
        ).split()[0]
