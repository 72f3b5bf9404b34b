# SPDX-License-Identifier: LGPL-2.1-or-later
"""Saved guests, kept between runs. All of a guest's images come from one stock stream."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workloads import host
from workloads.bench.contenders import HALITE, RAW, Contender, Halite, Mmap, device_state
from workloads.bench.scenarios import Guest, Scenario
from workloads.clients import Load
from workloads.debian import DebianVM
from workloads.vm import VM, Options

TRAINING_SEED = 0  # measured runs count from 1
_PROPERTIES_OF_SAVES = ("codec", "level", "memory-block-size", "locality-block-size")
_PIECE_BYTES = 2 * host.MIB


def copy_image(source: Path, target: Path) -> None:
    """Copy, leaving only large holes: small ones would split a reader's requests."""
    with open(source, "rb") as reader, open(target, "wb") as writer:
        zeros = bytes(_PIECE_BYTES)
        while piece := reader.read(_PIECE_BYTES):
            if piece == zeros:
                writer.seek(len(piece), os.SEEK_CUR)
            else:
                writer.write(piece)
        writer.truncate()


class Store:
    def __init__(self, directory: Path, properties: Options, trace_ms: int | None) -> None:
        self._directory = directory
        self._properties = {k: v for k, v in properties.items() if k in _PROPERTIES_OF_SAVES}
        self._trace_ms = trace_ms
        self.stale: set[str] = set()  # Halite images in use that an older build wrote

    def forget_halite_images(self) -> None:
        for directory in self._directory.glob("*/halite-*"):
            shutil.rmtree(directory)

    def _home(self, guest: Guest) -> Path:
        home = self._directory / f"{guest.name}-{host.fingerprint([guest.identity()])}"
        if not (home / RAW.image).exists():
            with self._making(home / RAW.image) as partial, guest.vm(halite=None) as vm:
                guest.prepare(vm)
                vm.stop()
                RAW.save(vm, partial)
                if isinstance(vm, DebianVM):
                    vm.freeze_disk(home / "disk.qcow2")
        return home

    def vm(self, guest: Guest, **fields: Any) -> VM:
        """A machine with the disk of the saved state, not yet started."""
        return guest.vm(self._home(guest) / "disk.qcow2", **fields)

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
        key = host.fingerprint([repr(sorted(self._properties.items())), repr(self._trace_ms)])
        image = home / f"halite-{scenario.name}-{key}" / contender.image
        if image.exists():
            if image.stat().st_mtime < host.HALITE_QEMU.stat().st_mtime:
                self.stale.add(f"{scenario.name}/{contender.image}")
        elif contender.conversion:
            source = self._halite_image(home, scenario, HALITE)
            with self._making(image) as partial:
                contender.convert(source, partial)
        else:
            with self._making(image) as partial:
                self._train(scenario, partial)
        return image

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
