# SPDX-License-Identifier: LGPL-2.1-or-later
"""Measures halite convert on the Debian guest: speed and memory, size, and repacking by a trace."""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from workloads import debian, host
from workloads import qemu_stream as qs
from workloads.debian import DebianVM
from workloads.vm import Config

MIB = host.MIB
GUEST_MIB = 2048
SIZE_SETTINGS = [
    "",
    "--keep-duplicates",
    "--codec lz4",
    "--level 3",
    "--level 9 --locality-block-size 4M",
]


class Cost(NamedTuple):
    seconds: float
    peak_mib: float


def halite(*args: str | Path) -> str:
    return host.run(host.HALITE, *args)


def inspect(*args: str | Path) -> Any:
    return json.loads(halite("inspect", "--json", *args))


def measure(*command: str | Path) -> Cost:
    """GNU time forks the command, so the peak does not include this interpreter."""
    done = subprocess.run(
        ["time", "--format=%e %M", *command], stderr=subprocess.PIPE, text=True, check=True
    )
    seconds, peak_kib = done.stderr.split()[-2:]
    return Cost(float(seconds), int(peak_kib) / 1024)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*titles: str) -> None:
    print()
    row(*titles)
    print("|" + "---|" * len(titles))


def config(**fields: Any) -> Config:
    return Config(accel=debian.best_accel(), memory_mib=GUEST_MIB, **fields)


def save_stock_guest(work: Path) -> None:
    with DebianVM(config(qemu=host.STOCK_QEMU, halite=None)) as vm:
        vm.boot().guest.warm_up()
        vm.guest.start_pgbench()
        for number in range(100):
            vm.fetch_page(number)
        vm.stop()
        vm.migrate(work / "stream")
        vm.freeze_disk(work / "disk")
    halite("convert", work / "stream", work / "image")


def enlarge(work: Path, gib: int) -> Path:
    """The guest's memory over and over, with every page of the repeats marked to make it unique."""
    halite("convert", "--force", "--to=raw", work / "stream", work / "raw")
    stream = (work / "stream").open("rb")
    with stream, (work / "raw").open("rb") as raw, (work / "large").open("wb") as out:
        out.write(qs.head() + qs.block_table({b"pc.ram": gib << 30}) + qs.opening(qs.END))
        zeros = bytes(qs.PAGE)
        for offset in range(0, gib << 30, qs.PAGE):
            if offset % (GUEST_MIB * MIB) == 0:
                raw.seek(0)
            data = raw.read(qs.PAGE)
            if data != zeros and offset >= GUEST_MIB * MIB:
                data = qs.word(offset) + data[8:]
            out.write(
                qs.page(offset, None if data == zeros else data, None if offset else b"pc.ram")
            )
        stream.seek(len(qs.head()) - inspect(work / "image")["device_state_bytes"], os.SEEK_END)
        out.write(qs.word(qs.END_OF_SECTION) + qs.footer() + stream.read())
    os.sync()
    return work / "large"


def compare_speed(stream: Path, gib: int, runs: int) -> None:
    image, other = stream.with_name("timed"), stream.with_name("other")
    commands: dict[str, list[str | Path]] = {
        "zstd -T0": ["zstd", "-T0", "-qf", stream, "-o", other],
        "convert, stream to image": [host.HALITE, "convert", "-f", stream, image],
        "convert, image to stream": [host.HALITE, "convert", "-f", "--to=qemu", image, other],
    }
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for name in [*commands][:2] * runs + [*commands][2:]:
        costs[name].append(measure(*commands[name]))
    guest = f"{gib} GiB ({stream.stat().st_size / MIB:.0f} MiB stream)"
    for name, found in costs.items():
        seconds = statistics.median(cost.seconds for cost in found)
        peak_mib = max(cost.peak_mib for cost in found)
        row(guest, name, len(found), f"{seconds:.2f}", f"{peak_mib:.0f}")
    other.unlink()


def speed(work: Path, options: argparse.Namespace) -> None:
    table("Guest", "Command", "Runs", "Median seconds", "Peak MiB")
    compare_speed(work / "stream", GUEST_MIB // 1024, options.runs)
    if options.large_gib:
        compare_speed(enlarge(work, options.large_gib), options.large_gib, 1)
        (work / "large").unlink()


def size(work: Path, options: argparse.Namespace) -> None:
    host.run("zstd", "-3", "-T0", "-qf", work / "stream", "-o", work / "zstd")
    baseline = (work / "zstd").stat().st_size
    table("Settings", "MiB", "Against zstd -3")
    row("the stream through zstd -3", f"{baseline / MIB:.1f}", "1.000")
    for settings in SIZE_SETTINGS:
        halite("convert", "--force", *settings.split(), work / "stream", work / "sized")
        found = (work / "sized").stat().st_size
        row(
            f"`{settings}`" if settings else "default",
            f"{found / MIB:.1f}",
            f"{found / baseline:.3f}",
        )


def record_restore(work: Path, seed: int, record_ms: int) -> Path:
    """Each seed asks for other web pages. pgbench's queries go on from its saved state."""
    trace, chance = work / f"{seed}.trace", random.Random(seed)
    settings = {"trace_file": trace, "record_ms": record_ms}
    with DebianVM(config(halite=settings), base=work / "disk") as vm:
        vm.restore(work / "image")
        deadline = time.monotonic() + host.TIMEOUT_S
        while not trace.exists() and time.monotonic() < deadline:
            vm.fetch_page(chance.randrange(debian.PAGES))
    return trace


def repack(work: Path, options: argparse.Namespace) -> None:
    """Each run's trace repacks the image for the next run, and the last one's for the first."""
    traces = [record_restore(work, seed, options.record_ms) for seed in range(max(options.runs, 2))]
    savings = []
    table("Run", "Touches", "Blocks read as converted", "Repacked by another run", "Fewer")
    for number, trial in enumerate(traces):
        halite("convert", "-f", "--trace", traces[number - 1], work / "image", work / "repacked")
        before, after = (
            inspect("--trace", trial, work / name)["trace_costs"][0]
            for name in ("image", "repacked")
        )
        counts = before["block_count"], after["block_count"]
        savings.append(1 - counts[1] / counts[0])
        row(number + 1, before["touches"], *counts, f"{savings[-1]:.0%}")
    row("median", "", "", "", f"{statistics.median(savings):.0%}")


PARTS: dict[str, Callable[[Path, argparse.Namespace], None]] = {
    "speed": speed,
    "size": size,
    "repack": repack,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-convert", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--runs", type=int, default=5, help="at 2 GiB, and traces (default 5)")
    parser.add_argument("--record-ms", type=int, default=3000, help="of each trace (default 3000)")
    parser.add_argument(
        "--large-gib",
        type=int,
        default=20,
        help="size of the enlarged guest, which needs 1.7 times that in disk space; 0 skips it",
    )
    options = parser.parse_args()
    host.unwind_on_signals()
    print(f"Debian guest under {debian.best_accel()}; {len(os.sched_getaffinity(0))} processors")
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR") or "/var/tmp") as directory:
        save_stock_guest(Path(directory))
        for part in dict.fromkeys(options.only or PARTS):
            PARTS[part](Path(directory), options)


if __name__ == "__main__":
    main()
