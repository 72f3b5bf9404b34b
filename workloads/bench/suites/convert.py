# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite convert on the Debian guest: speed and memory, size, and repacking by a trace."""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path
from typing import Any

from workloads import disks, host
from workloads import qemu_stream as qs
from workloads.bench import pairs, suites
from workloads.bench.contenders import CONTENDERS, HALITE, RAW
from workloads.bench.restores import record_trace
from workloads.bench.rig import Rig, Settings, Trial
from workloads.bench.scenarios import SCENARIOS

_SCENARIO = SCENARIOS["apache"]
_GUEST_BYTES = _SCENARIO.guest.memory_mib * host.MIB
_SIZE_OPTIONS = (
    *("", "--keep-duplicates", "--codec lz4", "--level 3"),
    "--level 9 --locality-block-size 4M",
)


def _convert(*args: str | Path) -> Path:
    host.run(host.HALITE, "convert", "--force", *args)
    return Path(args[-1])


def _inspect(*args: str | Path) -> Any:
    return json.loads(host.run(host.HALITE, "inspect", "--json", *args))


def _enlarge(stream: Path, work: Path, gib: int) -> Path:
    """The guest's memory over and over, with every page of the repeats marked to make it unique."""
    memory, large = _convert("--to=raw", stream, work / "raw"), work / "large"
    with stream.open("rb") as source, memory.open("rb") as raw, large.open("wb") as out:
        out.write(qs.head() + qs.block_table({b"pc.ram": gib << 30}) + qs.opening(qs.END))
        zeros = bytes(qs.PAGE)
        for offset in range(0, gib << 30, qs.PAGE):
            if offset % _GUEST_BYTES == 0:
                raw.seek(0)
            data = raw.read(qs.PAGE)
            if data != zeros and offset >= _GUEST_BYTES:
                data = qs.word(offset) + data[8:]
            block = None if offset else b"pc.ram"
            out.write(qs.page(offset, None if data == zeros else data, block))
        source.seek(len(qs.head()) - _inspect(work / "image")["device_state_bytes"], os.SEEK_END)
        out.write(qs.word(qs.END_OF_SECTION) + qs.footer() + source.read())
    os.sync()
    return large


def _time(stream: Path, work: Path, runs: int) -> None:
    image, other = work / "timed", work / "other"
    commands: dict[str, list[str | Path]] = {
        "zstd -T0": ["zstd", "-T0", "-qf", stream, "-o", other],
        "stream to image": [host.HALITE, "convert", "-f", stream, image],
        "image to stream": [host.HALITE, "convert", "-f", "--to=qemu", image, other],
    }

    def cost(name: str, _: int) -> tuple[float, float]:
        """GNU time forks the command, so the peak does not include this interpreter."""
        timed = ["time", "--format=%e %M", *commands[name]]
        said = subprocess.run(timed, stderr=subprocess.PIPE, text=True, check=True).stderr.split()
        return float(said[-2]), int(said[-1]) / 1024

    rows = [
        [name, runs, statistics.median(s for s, _ in costs), max(mib for _, mib in costs)]
        for name, costs in pairs.take(commands, runs, cost).items()
    ]
    title = f"A stream of {stream.stat().st_size // host.MIB} MiB"
    print(pairs.table([title, "Runs", "Median (s)", "Peak (MiB)"], rows), flush=True)


def _speed(rig: Rig, options: argparse.Namespace) -> None:
    _time(stream := rig.store.image(_SCENARIO, RAW), rig.scratch, options.runs)
    if options.large_gib:
        _time(_enlarge(stream, rig.scratch, options.large_gib), rig.scratch, 1)


def _size(rig: Rig, options: argparse.Namespace) -> None:
    stream, zstd = (rig.store.image(_SCENARIO, peer) for peer in (RAW, CONTENDERS["zstd"]))
    sizes = {"the stream through zstd -3": (baseline := zstd.stat().st_size)}
    for text in _SIZE_OPTIONS:
        image = _convert(*text.split(), stream, rig.scratch / "sized")
        sizes[text or "default"] = image.stat().st_size
    rows = [[name, size / host.MIB, size / baseline] for name, size in sizes.items()]
    print(pairs.table(["Options", "MiB", "To zstd -3"], rows), flush=True)


def _repack(rig: Rig, options: argparse.Namespace) -> None:
    """Each run's trace repacks the image for the next run, and the last one's for the first."""
    image, traces, rows = rig.scratch / "image", [], []
    for seed in range(max(options.runs, 2)):
        with Trial(rig, _SCENARIO, disks.NATIVE, HALITE, seed) as trial:
            traces.append(record_trace(trial, image, options.record_ms))
    for number, trace in enumerate(traces):
        repacked = _convert("--trace", traces[number - 1], image, rig.scratch / "repacked")
        before, after = (
            _inspect("--trace", trace, path)["trace_costs"][0]["block_count"]
            for path in (image, repacked)
        )
        rows.append([number + 1, before, after, after / before])
    print(pairs.table(["Run", "Blocks read", "Repacked by another run", "Ratio"], rows))


_PARTS = {"speed": _speed, "size": _size, "repack": _repack}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=_PARTS, action="append", help="run just this part")
    suites.add_count(parser, "--runs", 5, "at 2 GiB, and traces")
    suites.add_count(parser, "--record-ms", 3000, "of each trace")
    text = "of the enlarged guest, which needs 1.7 times that on disk (default: 20; 0 skips it)"
    parser.add_argument("--large-gib", type=int, default=20, metavar="N", help=text)
    suites.add_store(parser)


def run(options: argparse.Namespace) -> None:
    suites.announce("Debian", _SCENARIO.guest.accel)
    with Rig(options.store, Settings()) as rig:
        _convert(rig.store.image(_SCENARIO, RAW), rig.scratch / "image")
        for part in dict.fromkeys(options.only or _PARTS):
            _PARTS[part](rig, options)
