# SPDX-License-Identifier: LGPL-2.1-or-later
"""The ways to save and restore a guest that are compared, each with its best settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from workloads import host, preload, without
from workloads.disks import USUAL_READ_AHEAD_KIB
from workloads.vm import VM, Options, option_list

LARGE_READ_AHEAD_KIB = 4096


@dataclass(frozen=True, kw_only=True)
class Contender:
    """A stock migration stream in a plain file; subclasses are the other methods."""

    name: str
    image: str  # the name of its file, which contenders may share
    # Buffered readers would otherwise be held back by a limit on requests.
    read_ahead_kib: int = LARGE_READ_AHEAD_KIB
    args: Sequence[str] = ()  # for QEMU

    def qemu_args(self, image: Path, memory_mib: int) -> list[str]:
        return []

    def qemu_prefix(self, memory_mib: int) -> list[str]:
        return []

    def save(self, vm: VM, image: Path) -> None:
        vm.migrate(image, "file")

    def load(self, vm: VM, image: Path, timeout: float) -> None:
        vm.load(image, "file", timeout=timeout)


@dataclass(frozen=True, kw_only=True)
class Compressed(Contender):
    """A stream piped through a program, as libvirt's save_image_format does."""

    program: Sequence[str]

    def save(self, vm: VM, image: Path) -> None:
        vm.migrate(image, "pipe", [*vm.config.prefix, *self.program, "-c"])

    def load(self, vm: VM, image: Path, timeout: float) -> None:
        vm.load(image, "pipe", [*vm.config.prefix, self.program[0], "-dc"], timeout)


class MappedRam(Contender):
    def _configure(self, vm: VM) -> None:
        vm.set_capabilities("mapped-ram", "multifd")
        vm.qmp("migrate-set-parameters", multifd_channels=4, direct_io=True)

    def save(self, vm: VM, image: Path) -> None:
        self._configure(vm)
        super().save(vm, image)

    def load(self, vm: VM, image: Path, timeout: float) -> None:
        self._configure(vm)
        super().load(vm, image, timeout)


class Mmap(Contender):
    """RAM is a private mapping of the image; a small stream beside it holds the rest."""

    def qemu_args(self, image: Path, memory_mib: int, share: bool = False) -> list[str]:
        backend = {"id": "pc.ram", "size": f"{memory_mib}M", "mem-path": image, "share": share}
        return [
            *("-object", option_list("memory-backend-file", backend)),
            *("-machine", "memory-backend=pc.ram"),
        ]

    def save(self, vm: VM, image: Path) -> None:
        vm.set_capabilities("x-ignore-shared")
        super().save(vm, device_state(image))

    def load(self, vm: VM, image: Path, timeout: float) -> None:
        vm.set_capabilities("x-ignore-shared")
        super().load(vm, device_state(image), timeout)


class SmallReadMmap(Mmap):
    """The same, but reading only as far around a fault as the disk's read-ahead says."""

    def qemu_prefix(self, memory_mib: int) -> list[str]:
        source = Path(__file__).with_name("small-reads.c")
        return preload.prefix(source, RAM_BYTES=memory_mib * host.MIB)


def device_state(image: Path) -> Path:
    return image.with_suffix(".devices")


class BackgroundSnapshot(Contender):
    def save(self, vm: VM, image: Path) -> None:
        vm.set_capabilities("background-snapshot")
        super().save(vm, image)


class Boot(Contender):
    """No checkpoint at all."""


class Resident(Contender):
    """The yardstick: the clock starts once all memory is in."""


@dataclass(frozen=True, kw_only=True)
class Halite(Contender):
    read_ahead_kib: int = USUAL_READ_AHEAD_KIB
    conversion: Sequence[str] = ()  # options of `halite convert` that make its image
    properties: Options = field(default_factory=dict)

    @property
    def fills(self) -> bool:
        return bool(self.properties.get("x-fill", True)) and "unpack" not in self.properties

    def save(self, vm: VM, image: Path) -> None:
        """As `virsh save` does if the guest is stopped, and lazily if it is running."""
        if vm.status() == "running":
            vm.begin_save(image, trace_ms=None)
            vm.wait_save()
        else:
            super().save(vm, image)

    def convert(self, source: Path, image: Path) -> None:
        host.run(host.HALITE, "convert", "--force", *self.conversion, source, image)


class StoppedHalite(Halite):
    """Without a userfaultfd, so that a save keeps the guest stopped and reads its RAM in place."""

    def qemu_prefix(self, memory_mib: int) -> list[str]:
        return without.prefix("userfaultfd")


def _on_demand(name: str, order: str, *sizes: str) -> Halite:
    """Uncompressed, and read only where the guest faults: nothing but the layout helps."""
    return Halite(
        name=name,
        image=name,
        conversion=["--order", order, "--codec", "none", *sizes],
        properties={"x-fill": False, "x-readahead": False, "record-ms": 0},
    )


RAW = Contender(name="raw", image="raw")
HALITE = Halite(name="halite", image="halite")
PLAIN = Halite(name="halite-plain", image="halite-plain")  # as `virsh save` writes, with no trace
_ORDERS = ("random", "physical", "virtual", "access")
_CODECS = ("none", "lz4", "zlib", "zstd")
_MMAP_KIB = (32, 64, 128, 512, 1024)
CONTENDERS = {
    contender.name: contender
    for contender in [
        Resident(name="resident", image="raw"),
        HALITE,
        PLAIN,
        Halite(name="halite-on-demand", image="halite", properties={"unpack": "on-demand"}),
        RAW,
        Compressed(name="zstd", image="zstd", program=["zstd", "-q", "-T0"]),
        Compressed(name="zstd-1", image="zstd-1", program=["zstd", "-q", "-T0", "-1"]),
        Compressed(name="lzop", image="lzop", program=["lzop"]),
        MappedRam(name="mapped-ram", image="mapped-ram"),
        Mmap(name="mmap", image="ram"),
        *(SmallReadMmap(name=f"mmap-{k}k", image="ram", read_ahead_kib=k) for k in _MMAP_KIB),
        BackgroundSnapshot(name="background-snapshot", image="raw"),
        Boot(name="boot", image="raw"),
        _on_demand(
            "4k-on-demand", "physical", "--memory-block-size=4096", "--locality-block-size=4096"
        ),
        *(_on_demand(f"order-{order}", order) for order in _ORDERS),
        *(
            Halite(name=f"codec-{c}", image=f"codec-{c}", conversion=["--codec", c])
            for c in _CODECS
        ),
        Halite(name="no-throttle", image="halite", properties={"x-throttle": False}),
        Halite(name="no-readahead", image="halite", properties={"x-readahead": False}),
        Halite(name="no-daemon", image="halite", properties={"daemon": ""}),
        Halite(name="no-mem-merge", image="halite", args=["-machine", "mem-merge=off"]),
        StoppedHalite(name="halite-stopped", image="halite", properties={"daemon": ""}),
    ]
}
EAGER_PEERS = ("raw", "zstd", "zstd-1", "lzop", "mapped-ram")
MMAP_PEERS = ("mmap", *(f"mmap-{kib}k" for kib in _MMAP_KIB))
STOCK_PEERS = (*EAGER_PEERS, *MMAP_PEERS, "boot")
