# SPDX-License-Identifier: LGPL-2.1-or-later
"""The conditions of a measurement: a disk of some profile, a cold cache, and the daemons."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from workloads import disks, host, usage
from workloads.bench import libvirt
from workloads.bench.contenders import LARGE_READ_AHEAD_KIB, Compressed, Contender, Halite, Mmap
from workloads.bench.libvirt import LibvirtVM
from workloads.bench.reserve import Reserve
from workloads.bench.scenarios import Scenario
from workloads.bench.store import Store, copy_image, files_of
from workloads.disks import NATIVE, Profile, SlowDisk
from workloads.halited import Halited
from workloads.libvirtd import Libvirtd
from workloads.vm import SANDBOX, VM, Options

_SLOW_DISK_MIB = 64 << 10  # sparse
_KEPT_COPIES_MIB = 12 << 10


@dataclass(frozen=True, kw_only=True)
class Settings:
    libvirt: bool = False  # whether measured guests are domains of a private libvirtd
    window_s: float = 20  # in which lost work is counted; also how long a reply may take
    mmap_window_s: float = 5  # the same for mmap, which may never be back to speed
    shortest_s: float = 1  # that a restored guest is watched after its first reply
    rate_s: float = 1.5  # over which a steady rate is taken
    lost_time_s: float = 6  # in which the vCPUs' time is counted
    footprint_s: float = 60  # of work, before QEMU's memory is taken
    guests: int = 8  # that are restored at once
    reserve_mib: int = 2560  # for a guest's memory and its image in the page cache
    trace_ms: int | None = None  # None is Halite's default
    read_ahead_kib: int = LARGE_READ_AHEAD_KIB  # for the peers that want it large
    properties: Options = field(default_factory=dict)  # more for the halite object


class Rig(contextlib.ExitStack):
    """What lasts for a whole run."""

    def __init__(self, directory: Path, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.store = Store(directory, settings.properties, settings.trace_ms, settings.shortest_s)
        directory.mkdir(parents=True, exist_ok=True)
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(dir=directory)))
        self.reserve = Reserve(settings.reserve_mib)
        self.scratch.chmod(0o755)
        self._slow: SlowDisk | None = None
        self.virt: Libvirtd | None = None

    def start_libvirtd(self) -> Libvirtd:
        """The slow disk's limits hold for it and all that it starts, and for its halited."""
        prefix = [] if disks.missing() else self.slow_disk().prefix
        self.virt = self.enter_context(Libvirtd(host.BUILD / "bin", prefix=prefix))
        libvirt.expose(self.virt, host.CACHE, self.scratch.parent)
        libvirt.configure(self.virt)
        libvirt.join_network(self.virt)
        return self.virt

    def slow_disk(self) -> SlowDisk:
        if not self._slow:
            self._slow = self.enter_context(disks.slow_disk(NATIVE, _SLOW_DISK_MIB))
            self._slow.directory.chmod(0o755)
        return self._slow

    def trim_copies(self) -> None:
        """Copies on the slow disk are kept for later rounds, unless they grow too many."""
        if (
            self._slow
            and shutil.disk_usage(self._slow.directory).used > _KEPT_COPIES_MIB * host.MIB
        ):
            for path in self._slow.directory.glob("copy-*"):
                path.unlink()


class Trial(contextlib.ExitStack):
    """What lasts for one sample. Its machines are killed when it ends."""

    def __init__(
        self, rig: Rig, scenario: Scenario, profile: Profile, contender: Contender, seed: int
    ) -> None:
        super().__init__()
        self.settings, self.store, self.reserve = rig.settings, rig.store, rig.reserve
        self.reserve.refill()
        self.scenario, self.contender, self.seed = scenario, contender, seed
        self.window_s = rig.settings.window_s
        if isinstance(contender, Mmap):
            self.window_s = rig.settings.mmap_window_s
        self.resident_rate = 0.0  # of the same scenario, once that has been measured
        self.daemon: Halited | None = None
        self._virt = rig.virt
        # libvirt 9.0 has no format for the other contenders.
        self._has_save_file = bool(rig.virt) and isinstance(contender, Halite | Compressed)
        self.scratch = rig.scratch  # on the native disk, and kept for the whole run
        self._profile = profile
        self._disk = None if profile == NATIVE else rig.slow_disk()
        self._directory = self._disk.directory if self._disk else rig.scratch
        self.prefix = self._disk.prefix if self._disk else []

    def cold_image(self, copy: int = 0) -> Path:
        """The contender's image on this trial's disk, with none of it in the page cache."""
        image = self.store.image(self.scenario, self.contender)
        if self._disk or copy or self._virt:
            stem = f"copy-{host.fingerprint([str(image)])}-{copy}"
            for source in files_of(image):
                if not (target := self._directory / (stem + source.suffix)).exists():
                    copy_image(source, target, libvirt.HEADER_BYTES * self._has_save_file)
                    target.chmod(0o644)  # QEMU itself opens some, as libvirt's user.
                if copy:
                    self.callback(target.unlink)
            image = self._directory / stem
        disks.evict(*files_of(image))
        self.callback(disks.evict, *files_of(image))  # Its pages are wanted for the reserve.
        return image

    def output(self) -> Path:
        path = self._directory / "output"
        self.callback(path.unlink, missing_ok=True)
        return path

    def vm(
        self, image: Path | None = None, properties: Options | None = None, fresh: bool = False
    ) -> VM:
        """A machine for the contender: to restore `image` into, or if `fresh`, to boot."""
        guest, contender, halite = self.scenario.guest, self.contender, None
        if isinstance(contender, Halite):
            halite = {**self.settings.properties, **contender.properties, **(properties or {})}
            if not self._virt:
                self.daemon = self.daemon or self.enter_context(Halited(prefix=self.prefix))
                halite = {"daemon": self.daemon.socket, **halite}
        args = [*contender.args, *([] if self._virt else SANDBOX)]
        args += contender.qemu_args(image, guest.memory_mib) if image else []
        prefix = [*self.prefix, *contender.qemu_prefix(guest.memory_mib)]
        disk = None if fresh else self.store.disk(guest)
        vm = self.enter_context(guest.vm(disk, self._virt, halite=halite, args=args, prefix=prefix))
        if isinstance(vm, LibvirtVM) and image and self._has_save_file:
            vm.write_header(image, isinstance(contender, Compressed))
            disks.evict(image)
        return vm

    def resident_vm(self) -> VM:
        """A machine for the contender that is paused in the saved state."""
        vm = self.vm()
        with self.reserve.feeding():
            return self.store.load_state(self.scenario.guest, vm)

    @contextlib.contextmanager
    def limited(self) -> Iterator[None]:
        """The disk is slow only meanwhile, so that killing a machine need not wait for it."""
        os.sync()
        with self.reserve.feeding(), contextlib.ExitStack() as undo:
            if self._disk:
                wanted = self.contender.read_ahead_kib
                large = wanted == LARGE_READ_AHEAD_KIB
                self._disk.set_read_ahead(self.settings.read_ahead_kib if large else wanted)
                undo.callback(self._disk.limit, NATIVE)
                self._disk.limit(self._profile)
            yield

    def cpu_s(self) -> float:
        """A clock of the whole host's processor time, for use within limited()."""
        return usage.host_cpu_s() - self.reserve.cpu_s

    def resume(self, vm: VM, image: Path, timeout: float) -> dict[str, float]:
        """Restore and run the guest. Returns how long that took, or raises TimeoutError."""
        began = time.monotonic()
        if isinstance(vm, LibvirtVM) and self._has_save_file:
            vm.virsh_restore(image)
            return {"running_s": time.monotonic() - vm.started, "before_qemu_s": vm.started - began}
        vm.start("-S", "-incoming", "defer")
        asked = time.monotonic()
        self.contender.load(vm, image, timeout - (asked - vm.started))
        vm.cont()
        now = time.monotonic()
        return {"running_s": now - vm.started, "running_from_incoming_s": now - asked}

    def prepare_to_save(self) -> None:
        if self._virt:
            libvirt.configure(self._virt, saves_with_zstd=isinstance(self.contender, Compressed))

    def save(self, vm: VM, image: Path) -> None:
        """Stop the guest, save it and sync the file."""
        if isinstance(vm, LibvirtVM):
            vm.virsh_save(image)
        else:
            vm.stop()
            self.contender.save(vm, image)
        self.sync(image)

    def sync(self, image: Path) -> None:
        """From inside the cgroup, because version 1 limits only the writes that it waits for."""
        host.run(*self.prefix, "sync", "--data", image)
