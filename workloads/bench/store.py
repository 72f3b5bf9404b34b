# SPDX-License-Identifier: LGPL-2.1-or-later
"""Saved guests, kept between runs. All of a guest's images come from one stock stream."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workloads import disks, host
from workloads.bench.contenders import HALITE, PLAIN, RAW, Contender, Halite, Mmap, device_state
from workloads.bench.scenarios import CycledGuest, Guest, Scenario
from workloads.clients import Load
from workloads.debian import DebianVM
from workloads.halited import Halited
from workloads.vm import VM, Options

TRAINING_SEED = 0  # measured runs count from 1
_PROPERTIES_OF_SAVES = ("codec", "level", "memory-block-size", "locality-block-size")
_PIECE_BYTES = 2 * host.MIB
_DISK = "disk.qcow2"


def copy_image(source: Path, target: Path, offset: int = 0) -> None:
    """Copy, leaving only large holes: small ones would split a reader's requests."""
    with open(source, "rb") as reader, open(target, "wb") as writer:
        writer.write(bytes(offset))
        zeros = bytes(_PIECE_BYTES)
        while piece := reader.read(_PIECE_BYTES):
            if piece == zeros:
                writer.seek(len(piece), os.SEEK_CUR)
            else:
                writer.write(piece)
        writer.truncate()


def size_mib(image: Path) -> float:
    return image.stat().st_blocks * 512 / host.MIB


class Store:
    def __init__(
        self, directory: Path, properties: Options, trace_ms: int | None, cycle_s: float
    ) -> None:
        self._directory = directory
        self._properties = {k: v for k, v in properties.items() if k in _PROPERTIES_OF_SAVES}
        self._trace_ms = trace_ms
        self._cycle_s = cycle_s  # that a guest serves at least, in each of its plain cycles
        self.stale: set[str] = set()  # Halite images in use that an older build wrote

    def forget_halite_images(self) -> None:
        for directory in self._directory.glob("*/halite-*"):
            shutil.rmtree(directory)

    def _halite_home(self, home: Path, name: str) -> Path:
        """The place for what depends on Halite's build and settings."""
        key = host.fingerprint([repr(sorted(self._properties.items())), repr(self._trace_ms)])
        return home / f"halite-{name}-{key}"

    def _home(self, guest: Guest) -> Path:
        if isinstance(guest, CycledGuest):
            home = self._halite_home(self._home(guest.origin), guest.name)
            if not (home / RAW.image).exists():
                with self._making(home / RAW.image) as partial:
                    self._cycle(guest, home)
                    host.run(host.HALITE, "convert", "--to", "qemu", home / PLAIN.image, partial)
            return home
        home = self._directory / f"{guest.name}-{host.fingerprint([guest.identity()])}"
        if not (home / RAW.image).exists():
            with self._making(home / RAW.image) as partial, guest.vm(halite=None) as vm:
                guest.prepare(vm)
                vm.stop()
                RAW.save(vm, partial)
                if isinstance(vm, DebianVM):
                    vm.freeze_disk(home / _DISK)
        return home

    def disk(self, guest: Guest) -> Path:
        return self._home(guest) / _DISK

    def vm(self, guest: Guest, **fields: Any) -> VM:
        """A machine with the disk of the saved state, not yet started."""
        return guest.vm(self.disk(guest), **fields)

    def load_state(self, guest: Guest, vm: VM) -> VM:
        """Start `vm` paused in the saved state, with all of its memory resident."""
        return vm.restore(self._home(guest) / RAW.image, run=False)

    def image(self, scenario: Scenario, contender: Contender) -> Path:
        """The contender's image, made now if need be."""
        home = self._home(scenario.guest)
        if isinstance(contender, Halite):
            return self._halite_image(home, scenario.trained_on or scenario, contender)
        image = home / contender.image
        if not image.exists():
            with self._making(image) as partial:
                self._save_stock(scenario.guest, contender, partial)
        return image

    @contextlib.contextmanager
    def _making(self, image: Path) -> Iterator[Path]:
        print(f"==> Preparing {image.relative_to(self._directory)}", file=sys.stderr)
        image.parent.mkdir(parents=True, exist_ok=True)
        partial = image.with_suffix(".part")
        partial.unlink(missing_ok=True)
        try:
            yield partial
            partial.rename(image)
        finally:
            partial.unlink(missing_ok=True)
        os.sync()  # Or writeback would run during a measurement.

    def _save_stock(self, guest: Guest, contender: Contender, image: Path) -> None:
        if not isinstance(contender, Mmap):
            with self.vm(guest, halite=None) as vm:
                contender.save(self.load_state(guest, vm), image)
            return
        shared = image.with_suffix(".shared")
        shared.unlink(missing_ok=True)
        args = contender.qemu_args(shared, guest.memory_mib, share=True)
        with self.vm(guest, halite=None, args=args) as vm:
            contender.save(self.load_state(guest, vm), image)
        copy_image(shared, image)
        shared.unlink()

    def _halite_image(self, home: Path, scenario: Scenario, contender: Halite) -> Path:
        # A plain save is the same whatever the load afterwards.
        if contender is not PLAIN:
            image = self._halite_home(home, scenario.name) / contender.image
        elif isinstance(scenario.guest, CycledGuest):
            image = home / PLAIN.image
        else:
            image = self._halite_home(home, "plain") / PLAIN.image
        if image.exists():
            if image.stat().st_mtime < host.HALITE_QEMU.stat().st_mtime:
                self.stale.add(f"{scenario.name}/{contender.image}")
        elif contender is PLAIN:
            with self._making(image) as partial:
                self._save_plainly(scenario.guest, partial)
        elif contender.conversion:
            source = self._halite_image(home, scenario, HALITE)
            with self._making(image) as partial:
                contender.convert(source, partial)
        else:
            with self._making(image) as partial:
                self._train(scenario, partial)
        return image

    def _save_plainly(self, guest: Guest, image: Path) -> None:
        with self.vm(guest, halite=self._properties) as vm:
            PLAIN.save(self.load_state(guest, vm), image)

    def _cycle(self, guest: CycledGuest, home: Path) -> None:
        """Leave in `home` the disk and the plain save that the last of the guest's cycles gives."""
        image, disk, changes = home / PLAIN.image, home / _DISK, home / "changes.qcow2"
        self._save_plainly(guest.origin, image)
        if not guest.workload:
            shutil.copyfile(self._home(guest.origin) / _DISK, disk)
        with Halited() as daemon:
            halite = {"daemon": daemon.socket, **self._properties}
            for cycle, client in enumerate(guest.cycles, 1):
                disks.evict(image)
                with guest.vm(disk, halite=halite) as vm:
                    load = Load(client, vm.restore(image), TRAINING_SEED - 100 - cycle)
                    host.wait_for(load.first_reply, "a reply")
                    time.sleep(self._cycle_s)
                    vm.qmp.wait_event("HALITE_RESTORE", status="completed")
                    load.end()
                    vm.stop()
                    PLAIN.save(vm, image)
                    if isinstance(vm, DebianVM):
                        vm.freeze_disk(changes)
                if changes.exists():  # A long chain would slow QEMU's start.
                    host.run("qemu-img", "commit", "-q", "-d", changes)
                    changes.unlink()

    def _train(self, scenario: Scenario, image: Path) -> None:
        """Save lazily at the very instant of the stock stream, and then let requests in."""
        with self.vm(scenario.guest, halite=self._properties) as vm:
            self.load_state(scenario.guest, vm).begin_save(image, self._trace_ms)
            vm.cont()
            load = Load(scenario.client, vm, TRAINING_SEED)
            host.wait_for(lambda: not vm.query()["save"]["tracing"], "the trace", interval=0.05)
            load.end()
            vm.wait_save()


def files_of(image: Path) -> list[Path]:
    return [path for path in (image, device_state(image)) if path.exists()]
