# SPDX-License-Identifier: LGPL-2.1-or-later
"""Slow disks: a loop device with ext4, and a cgroup that limits its members' use of it.

The limits are on rate only. They model no seeks, and let a short burst through at full speed.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from workloads import host

USUAL_READ_AHEAD_KIB = 128
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Profile:
    name: str
    iops: int = 0  # 0 is no limit
    mib_per_s: int = 0


NATIVE = Profile("native")
CLOUD = Profile("cloud", 3000, 125)
HDD = Profile("hdd", 200, 150)
PROFILES = {profile.name: profile for profile in (NATIVE, CLOUD, HDD)}


def evict(*paths: Path) -> None:
    """Drop files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cgroup_root() -> Path | None:
    if (_CGROUPS / "blkio/blkio.throttle.read_bps_device").exists():
        return _CGROUPS / "blkio"
    controllers = _CGROUPS / "cgroup.subtree_control"
    return _CGROUPS if controllers.exists() and "io" in controllers.read_text().split() else None


def missing() -> str | None:
    """What this host lacks for a slow disk, if anything."""
    if os.geteuid():
        return "root, for loop devices and cgroups"
    if not Path("/dev/loop-control").exists():
        return "loop devices"
    root = _cgroup_root()
    return None if root and os.access(root, os.W_OK) else "a writable cgroup I/O controller"


@dataclass(frozen=True)
class SlowDisk:
    directory: Path  # where it is mounted
    device: Path
    cgroup: Path

    @property
    def read_ahead_file(self) -> Path:
        return Path("/sys/block", self.device.name, "queue/read_ahead_kb")

    @property
    def prefix(self) -> list[str]:
        """Runs a command under the limits, as Config.prefix. Other processes have none."""
        # Moving one thread, where the kernel offers that, takes no global lock.
        members = self.cgroup / ("tasks" if (self.cgroup / "tasks").exists() else "cgroup.procs")
        return ["sh", "-c", 'echo 0 >"$0" && exec "$@"', str(members)]

    def limit(self, profile: Profile) -> None:
        number = self.device.stat().st_rdev
        device = f"{os.major(number)}:{os.minor(number)}"
        bps, iops = profile.mib_per_s * host.MIB, profile.iops
        if (self.cgroup / "io.max").exists():
            rates = {"rbps": bps, "wbps": bps, "riops": iops, "wiops": iops}
            text = " ".join(f"{name}={rate or 'max'}" for name, rate in rates.items())
            (self.cgroup / "io.max").write_text(f"{device} {text}")
            return
        for direction in ("read", "write"):
            for unit, rate in (("bps", bps), ("iops", iops)):
                control = self.cgroup / f"blkio.throttle.{direction}_{unit}_device"
                control.write_text(f"{device} {rate}")

    def set_read_ahead(self, kib: int) -> None:
        self.read_ahead_file.write_text(str(kib))


def _remove_cgroup(cgroup: Path) -> None:
    host.wait_for(lambda: not (cgroup / "cgroup.procs").read_text(), f"{cgroup} to empty", 30)
    cgroup.rmdir()


@contextlib.contextmanager
def slow_disk(profile: Profile, size_mib: int = 1024) -> Iterator[SlowDisk]:
    """Mount a slow disk, and remove all of it afterwards."""
    root = _cgroup_root()
    if missing() or not root:
        raise RuntimeError(f"a slow disk needs {missing()}")
    host.CACHE.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as undo:
        # In the cache, because /tmp may be in memory.
        scratch = Path(tempfile.mkdtemp(prefix="halite-disk-", dir=host.CACHE))
        undo.callback(shutil.rmtree, scratch)
        backing = scratch / "backing"
        eager = "lazy_itable_init=0,lazy_journal_init=0"
        options = ["-q", "-t", "ext4", "-b", "4096", "-T", "largefile", "-m", "0", "-E", eager]
        host.run("mke2fs", *options, backing, f"{size_mib}M")
        device = Path(host.run("losetup", "--find", "--show", "--direct-io=on", backing).strip())
        undo.callback(host.run, "losetup", "--detach", device)
        disk = SlowDisk(Path(tempfile.mkdtemp(prefix="halite-disk-")), device, root / scratch.name)
        undo.callback(disk.directory.rmdir)
        host.run("mount", "-o", "noatime", device, disk.directory)
        # Lazily, since a process that was just killed may not have let go yet.
        undo.callback(host.run, "umount", "--lazy", disk.directory)
        disk.cgroup.mkdir()
        undo.callback(_remove_cgroup, disk.cgroup)
        undo.callback(disk.limit, NATIVE)
        disk.limit(profile)
        undo.callback(disk.set_read_ahead, int(disk.read_ahead_file.read_text()))
        disk.set_read_ahead(USUAL_READ_AHEAD_KIB)
        yield disk
