# SPDX-License-Identifier: LGPL-2.1-or-later
"""scripts/demo: checkpoints a busy Debian guest, kills it and restores it, beside stock QEMU."""

import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from workloads import clients, debian, disks, host
from workloads.bench.contenders import CONTENDERS, HALITE, Contender
from workloads.clients import Load, NetworkClient
from workloads.debian import DebianVM
from workloads.halited import Halited
from workloads.vm import Config

_CLIENT = NetworkClient(80, clients.pages)
_PAGE = debian.PAGES // 4  # the most popular
_SERVE_S = 2


@dataclass(frozen=True)
class Checkpoint:
    image: Path
    disk: Path
    pause_s: float


def _step(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


def _checkpoint_with_halite(config: Config, directory: Path) -> Checkpoint:
    image, disk = directory / "halite", directory / "halite.qcow2"
    with DebianVM(config) as vm:
        _step("Booting Debian with Apache and PostgreSQL in 2 GiB")
        vm.boot()
        _step("Filling its caches")
        vm.guest.warm_up()
        vm.guest.run("sync")
        load = Load(_CLIENT, vm, seed=1)
        _step(f"Checkpointing it while it serves {load.measure_rate(_SERVE_S):.0f} requests/s")
        began = time.monotonic()
        pause_s = vm.checkpoint(image, disk, trace_ms=None)
        vm.wait_save()
        _step(f"It served {load.work(began, time.monotonic())} more during the save; killing it")
        load.abandon()
    return Checkpoint(image, disk, pause_s)


def _save_with_stock(config: Config, state: Checkpoint, peer: Contender) -> Checkpoint:
    image, disk = (state.image.with_name(peer.name + suffix) for suffix in ("", ".qcow2"))
    with DebianVM(config, state.disk) as vm:
        load = Load(_CLIENT, vm.restore(state.image), seed=1)
        load.measure_rate(_SERVE_S)
        began = time.monotonic()
        vm.stop()
        peer.save(vm, image)
        pause_s = time.monotonic() - began
        load.abandon()
        vm.freeze_disk(disk)
    return Checkpoint(image, disk, pause_s)


def _restore(config: Config, saved: Checkpoint, contender: Contender) -> list[str]:
    """Restore from a cold cache and fetch a page. Returns the figures of a row of the table."""
    disks.evict(saved.image)
    with DebianVM(config, saved.disk) as vm:
        contender.load(vm.start("-S", "-incoming", "defer"), saved.image, host.TIMEOUT_S)
        vm.cont()
        running_s = time.monotonic() - vm.started
        page = vm.fetch_page(_PAGE)
        reply_s = time.monotonic() - vm.started
        _step(f"Fetched /pages/{_PAGE}.html: {len(page)} bytes, checksum correct")
        if contender is HALITE:
            info = vm.wait_restore()
            if (info["mode"], info["engine"]) != ("lazy", "daemon"):
                _step(f"This was not a lazy restore through halited: {info.get('reason')}")
    size_mib = saved.image.stat().st_size / host.MIB
    times_ms = [f"{seconds * 1000:.0f} ms" for seconds in (saved.pause_s, running_s, reply_s)]
    return [times_ms[0], f"{size_mib:.0f} MiB", *times_ms[1:]]


def _compare(accel: str, directory: Path) -> dict[str, list[str]]:
    stock = Config(accel=accel, memory_mib=2048, halite=None)
    with Halited() as daemon:
        config = replace(stock, halite={"daemon": daemon.socket})
        saved = _checkpoint_with_halite(config, directory)
        _step("Restoring it through halited")
        rows = {"Halite": _restore(config, saved, HALITE)}
    _step("Handing the same guest to stock QEMU")
    state = replace(saved, image=directory / "stream")
    host.run(host.HALITE, "convert", "--to", "qemu", saved.image, state.image)
    for peer in (CONTENDERS["raw"], CONTENDERS["zstd"]):
        _step(f"Saving and restoring it with stock QEMU ({peer.name})")
        rows[f"stock, {peer.name}"] = _restore(stock, _save_with_stock(stock, state, peer), peer)
    return rows


def main() -> None:
    host.unwind_on_signals()
    debian.files()
    problem = debian.kvm_problem()
    _step(f"Using TCG, QEMU's emulator: {problem}" if problem else "Using KVM")
    accel = debian.best_accel()
    # In the cache, because /tmp may be in memory.
    with tempfile.TemporaryDirectory(prefix="demo-", dir=host.CACHE) as directory:
        rows = _compare(accel, Path(directory))
    print()
    for name, cells in {"": ["Pause", "Image", "Running", "First reply"], **rows}.items():
        print(f"{name:<12}" + "".join(f"{cell:>13}" for cell in cells))
    print(
        f"\nOne run each under {accel.upper()}. Restores are timed from starting QEMU, with a cold"
        "\ncache. Halite's pause includes a disk snapshot. scripts/bench measures properly."
    )


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("demo: interrupted")
