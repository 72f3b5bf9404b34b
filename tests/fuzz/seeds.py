#!/usr/bin/env python3
# SPDX-License-Identifier: LGPL-2.1-or-later
"""Usage: seeds.py HALITE DIRECTORY. Writes small valid inputs, in a directory for each target."""

import struct
import subprocess
import sys
from pathlib import Path

from workloads import qemu_stream as qs

PAGE = qs.PAGE
USER, KERNEL, LARGE = 0x7, 0x3, 0x80
INCREMENTAL = Path(__file__).parents[1] / "golden" / "v1-incremental"
FAMILY = ("child.halite", "parent.halite", "remnant.halite")
TRACE = b"halite-trace 1\n# comment\npc.ram 0x6000 0\npc.ram 4096 -\n"


def memory():
    """Four levels of tables from page 0, then two equal pages, another and a zero one."""
    tables = [struct.pack("<Q", (n + 1) * PAGE | USER).ljust(PAGE, b"\0") for n in range(4)]
    return b"".join(tables) + b"a" * 2 * PAGE + bytes(range(256)) * 16 + bytes(PAGE)


def streams():
    data = b"x" * PAGE
    start = qs.head() + qs.block_table({b"ram-node0": 2 * PAGE, b"ram-node1": PAGE})
    first = qs.pages(b"ram-node0", data + bytes(PAGE)) + qs.page(0, None, b"ram-node1")
    again = b"\x08\0\x0b\0\0" + qs.ram_section(qs.END, qs.page(0, None, b"ram-node0"))
    uuid = b"\5" + qs.name("configuration/uuid") + struct.pack(">I16x", 1)
    return [
        qs.stream({b"pc.ram": bytes(4 * PAGE), b"pc.bios": bytes(PAGE)}),
        qs.stream({b"memory": bytes(PAGE)}).replace(qs.head(), qs.head() + uuid),
        start + qs.ram_section(qs.PART, first) + again + qs.devices(),
        qs.mapped_stream(data),
    ]


def images(halite, directory):
    stream, trace = directory / "stream", directory / "trace"
    stream.write_bytes(qs.stream({b"pc.ram": memory(), b"pc.bios": b"b" * PAGE}))
    trace.write_bytes(TRACE)
    small = ["--memory-block-size=4k", "--locality-block-size=4k"]
    made = []
    for options in (
        ["--codec=zstd", f"--trace={trace}"],
        ["--codec=lz4", f"--trace={trace}", *small],
        ["--codec=zlib", "--order=random"],
        ["--codec=none", "--order=physical"],
    ):
        made.append(subprocess.check_output([halite, "convert", *options, stream, "-"]))
    made.append(b"".join((INCREMENTAL / name).read_bytes() for name in FAMILY))
    # fuzz-image.c takes the first byte of the id as its instructions.
    return [image[:24] + bytes([choice]) + image[25:] for image in made for choice in (0, 1)]


def walk(cr4, efer, entries, cr3=0):
    """`entries` maps (page, index of an 8-byte word in it) to that word."""
    cpus = struct.pack("<4Q", 1 << 31, cr3, cr4, efer) * 2
    return cpus + b"".join(struct.pack("<HQ", p * 512 + i, e) for (p, i), e in entries.items())


def walks():
    chain = {(n, 0): (n + 1) * PAGE | USER for n in range(2, 7)} | {(0, 0): 2 * PAGE | USER}
    kernel = {(0, 511): 8 * PAGE | KERNEL, (8, 0): KERNEL | LARGE, (8, 1): 3 * PAGE | KERNEL}
    twin = {(1, 0): 2 * PAGE | USER, (10, 511): 8 * PAGE | KERNEL, (10, 1): 11 * PAGE | USER}
    return [
        walk(0x20, 1 << 10, chain | kernel | twin, cr3=PAGE | 0x805),
        walk(0x1020, 1 << 10, chain | kernel),
        walk(0x20, 0, chain | {(0, 3): 8 * PAGE | 1, (8, 0): KERNEL | LARGE}),
        walk(0x10, 0, chain | {(0, 400): KERNEL | LARGE}),
    ]


def messages():
    """A count of fds, then a type, flags and a body; some of these bodies are of the wrong size."""
    starts = [struct.pack("<24xQ", count) + bytes(8 * count) for count in (1, 4096)]
    bodies = [(1, bytes(4)), (2, bytes(12)), (5, b""), (6, b""), (7, b"x" * 512)]
    bodies += [(3, start) for start in starts] + [(4, bytes(size)) for size in range(64, 400, 8)]
    return [struct.pack("<BII", kind, kind, 0) + body for kind, body in bodies]


def main(halite, directory):
    directory.mkdir(parents=True, exist_ok=True)
    seeds = {
        "image": images(halite, directory),
        "libvirt-header": [qs.libvirt_header(), qs.libvirt_header(b"<a/>", b"<cookie/>", 6)],
        "pagewalk": walks(),
        "protocol": messages(),
        "qemu-stream": streams(),
        "trace-file": [TRACE, b"\xef\xbb\xbfhalite-trace 1\r\n\r\na%20%23%FF\t0X1000 4095"],
    }
    for target, inputs in seeds.items():
        (directory / target).mkdir(exist_ok=True)
        for number, data in enumerate(inputs):
            (directory / target / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
