# SPDX-License-Identifier: LGPL-2.1-or-later
"""A FUSE file system that fails on demand, beneath pread() and io_uring alike.

Run as a program, this is its server. It mirrors a directory with no page cache in between, looks
in a file for the fault to apply to each request, and logs the requests that it hit.
"""

import contextlib
import errno
import json
import os
import sys
import time
from pathlib import Path

from workloads import host
from workloads.process import Process

EVERYWHERE = range(1 << 62)


class FaultyDisk(Process):
    """Mounted at `path`. What is stored there can be reached without faults at `backing`."""

    def __init__(self):
        super().__init__()
        self.path, self.backing = self.directory / "mount", self.directory / "backing"
        self.path.mkdir()
        self.backing.mkdir()
        self.heal()

    def mount(self):
        self._spawn(["env", f"PYTHONPATH={host.ROOT}", sys.executable, __file__, self.directory])
        host.wait_for(lambda: self.require_alive() or self.path.is_mount(), "FUSE to mount")
        return self

    def inject(self, operation, effect, offsets=EVERYWHERE):
        """From now on, requests that overlap `offsets` "fail", "stall" or come back "short"."""
        (self.directory / "hits").write_bytes(b"")
        self._publish([operation, effect, offsets.start, offsets.stop])

    def heal(self):
        self._publish([None, None, 0, 0])

    def _publish(self, fault):
        (self.directory / "next").write_text(json.dumps(fault))
        (self.directory / "next").rename(self.directory / "fault")

    @property
    def hits(self):
        return (self.directory / "hits").stat().st_size

    def wait_hits(self, count=1):
        host.wait_for(lambda: self.hits >= count, "the fault to be hit", interval=0.002)

    def close(self):
        self.heal()
        if self.path.is_mount():
            host.run("umount", "--lazy", self.path)
        super().close()


class Mirror:
    """The file system's operations, under the names that libfuse gives them."""

    use_ns = True

    def __init__(self, directory):
        self._directory = directory

    def _real(self, path):
        return f"{self._directory}/backing{path}"

    def _effect(self, operation, offset, length):
        target, effect, start, stop = json.loads((self._directory / "fault").read_text())
        return effect if target == operation and start < offset + length and offset < stop else None

    def _suffer(self, operation, offset=0, length=1):
        """Returns how many of the bytes to transfer."""
        if effect := self._effect(operation, offset, length):
            with open(self._directory / "hits", "ab") as hits:
                hits.write(b".")
        if effect == "fail":
            raise OSError(errno.EIO, "injected")
        while effect == "stall" and self._effect(operation, offset, length) == "stall":
            time.sleep(0.005)
        # An odd size, so that what is left is never aligned.
        return min(length * 2 // 3 | 1, length) if effect == "short" else length

    def getattr(self, path, file=None):
        status = os.fstat(file.fh) if file else os.lstat(self._real(path))
        fields = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_blocks")
        return {field: getattr(status, field) for field in fields}

    def open(self, path, file):
        return self.create(path, 0, file)

    def create(self, path, mode, file):
        file.fh, file.direct_io = os.open(self._real(path), file.flags, mode), 1
        return 0

    def release(self, path, file):
        os.close(file.fh)

    def read(self, path, length, offset, file):
        return os.pread(file.fh, self._suffer("read", offset, length), offset)

    def write(self, path, data, offset, file):
        return os.pwrite(file.fh, data[: self._suffer("write", offset, len(data))], offset)

    def fsync(self, path, data_only, file):
        self._suffer("fsync")

    def rename(self, old, new):
        self._suffer("rename")
        os.rename(self._real(old), self._real(new))

    def unlink(self, path):
        os.unlink(self._real(path))


def missing():
    """What this host lacks for a faulty disk, if anything."""
    if os.geteuid():
        return "root, to mount"
    with contextlib.suppress(OSError), open("/dev/fuse", "rb"):
        return None
    return "/dev/fuse"


if __name__ == "__main__":
    import mfusepy

    home = Path(sys.argv[1])
    # Workers of halited run as another user.
    mfusepy.FUSE(Mirror(home), str(home / "mount"), raw_fi=True, foreground=True, allow_other=True)
