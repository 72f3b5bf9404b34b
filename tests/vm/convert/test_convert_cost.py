# SPDX-License-Identifier: LGPL-2.1-or-later
"""What convert costs follows the pages that a file holds, not the RAM that it declares."""

import json
import os
import random
import struct
import subprocess
from pathlib import Path

import pytest

from workloads import host
from workloads import qemu_stream as qs

PAGE = qs.PAGE
MOST_RAM = 8 << 40
# In a larger guest convert does not know where most of RAM is mapped, and so never walks to it.
MOST_MAPPED_RAM = 900 << 30


def table(*entries):
    return b"".join(struct.pack("<Q", entry) for entry in entries).ljust(PAGE, b"\0")


def scattered(size):
    """By offset: data all over RAM, and page tables that map all of it, and a kernel."""
    chance = random.Random(1)
    held = {chance.randrange(size // PAGE) * PAGE: chance.randbytes(PAGE) for _ in range(100)}
    held[size - PAGE] = held[0] = b"twice".ljust(PAGE)
    tables = [(2 + n) * PAGE for n in range(16)]
    held[PAGE] = table(*(at | 7 for at in tables), *[0] * 495, tables[0] | 3)
    for n, at in enumerate(tables):
        held[at] = table(*((512 * n + gib) << 30 | 0x87 for gib in range(512)))
    return held


def write_mapped_ram(path, size, pages, prefix=b""):
    """A file with holes, as QEMU leaves it."""
    data = prefix + qs.head(capabilities=["mapped-ram"]) + qs.opening(qs.START)
    data += qs.word(size | qs.BLOCK_TABLE) + qs.name("pc.ram") + qs.word(size)
    bitmap = len(data) + 28
    start = -(-(bitmap + size // PAGE // 8) // PAGE) * PAGE
    end = qs.word(qs.END_OF_SECTION) + qs.footer() + qs.ram_section(qs.END, b"")
    with open(path, "w+b", buffering=0) as file:
        file.write(data + struct.pack(">IQQQ", 1, PAGE, bitmap, start))
        try:
            os.pwrite(file.fileno(), end + qs.devices(cr3=PAGE), start + size)
        except OSError as error:
            pytest.skip(f"needs a file system with files of 8 TiB: {error}")
        for offset, contents in pages.items():
            byte, bit = divmod(offset // PAGE, 8)
            bits = os.pread(file.fileno(), 1, bitmap + byte)[0] | 1 << bit
            os.pwrite(file.fileno(), bytes([bits]), bitmap + byte)
            os.pwrite(file.fileno(), contents, start + offset)


@pytest.fixture
def convert(halite, resource_caps, tmp_path):
    def run(*arguments, **options):
        halite("convert", *arguments, cwd=tmp_path, preexec_fn=resource_caps, **options)

    return run


def holds(halite, image, pages):
    halite("verify", image)
    report = json.loads(halite("inspect", "--json", "--blocks", image).stdout)
    listed = [page for block in report["blocks"] for page in block["pages"] + block["duplicates"]]
    assert sorted(page["offset"] for page in listed) == sorted(pages)


@pytest.mark.parametrize("order", ["access", "physical", "random"])
@pytest.mark.parametrize(
    ("size", "prefix"),
    [(MOST_RAM, b""), (MOST_MAPPED_RAM, qs.libvirt_header(save_format=6))],
    ids=["most", "most-mapped"],
)
def test_the_most_ram_is_packed_and_repacked_cheaply(
    halite, convert, size, prefix, order, tmp_path
):
    pages = scattered(size)
    write_mapped_ram(tmp_path / "in", size, pages, prefix)
    convert("--order", order, "in", "image")
    holds(halite, tmp_path / "image", pages)

    packed = subprocess.check_output(["zstd", "-c", tmp_path / "image"])
    convert("--order", order, "--memory-block-size=4k", "-", "again", input=packed, text=False)
    holds(halite, tmp_path / "again", pages)


def test_the_most_ram_is_repacked_by_a_trace_cheaply(halite, convert, tmp_path):
    pages = scattered(MOST_RAM)
    write_mapped_ram(tmp_path / "in", MOST_RAM, pages)
    touches = [MOST_RAM - PAGE, MOST_RAM // 2, 0]
    (tmp_path / "trace").write_text(
        "halite-trace 1\n" + "".join(f"pc.ram {t} -\n" for t in touches)
    )
    convert("--trace", "trace", "in", "image")
    holds(halite, tmp_path / "image", pages)


def test_the_most_ram_is_written_raw_cheaply(convert, tmp_path):
    pages = scattered(MOST_MAPPED_RAM)
    write_mapped_ram(tmp_path / "in", MOST_MAPPED_RAM, pages)
    convert("in", "image")
    convert("--to=raw", "image", "raw")
    with open(tmp_path / "raw", "rb") as raw:
        for offset, contents in pages.items():
            # RAM beyond the first 3 GiB is mapped from 4 GiB on.
            address = offset if offset < 3 << 30 else offset + (1 << 30)
            assert os.pread(raw.fileno(), PAGE, address) == contents


def test_a_stream_with_a_hole_for_its_pages_is_refused_cheaply(halite, resource_caps, tmp_path):
    (tmp_path / "in").write_bytes(qs.head() + qs.block_table({b"pc.ram": MOST_RAM}))
    os.truncate(tmp_path / "in", 1 << 40)
    done = halite("convert", "in", "out", check=False, cwd=tmp_path, preexec_fn=resource_caps)
    assert done.returncode == 1 and "unknown kind of section" in done.stderr


def test_zeros_from_a_pipe_take_no_room(tmp_path):
    write_mapped_ram(tmp_path / "in", 64 * host.MIB, {0: b"x" * PAGE})
    command = [host.HALITE, "convert", "-", tmp_path / "image"]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "spool")}
    (tmp_path / "spool").mkdir()
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as child:
        child.stdin.write((tmp_path / "in").read_bytes())
        fds = Path(f"/proc/{child.pid}/fd").iterdir()
        (spool,) = [fd for fd in fds if os.readlink(fd).startswith(environment["TMPDIR"])]
        assert spool.stat().st_blocks * 512 < 8 * host.MIB
    assert child.returncode == 0
