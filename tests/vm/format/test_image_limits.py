# SPDX-License-Identifier: LGPL-2.1-or-later
"""Forged images, with good checksums and wild counts, read under caps on memory and time."""

import ctypes
import json
import struct

import pytest

from workloads import qemu_stream as qs

MAX_PAGES = 1 << 31
COMMANDS = {"random access": ["verify", "image"], "front to back": ["convert", "image", "out"]}

xxhash = ctypes.CDLL("libxxhash.so.0")
xxhash.XXH3_64bits.restype = ctypes.c_uint64
xxhash.XXH3_64bits.argtypes = [ctypes.c_char_p, ctypes.c_size_t]


def checksum(data):
    return struct.pack("<Q", xxhash.XXH3_64bits(data, len(data)))


def varints(*values):
    data = bytearray()
    for value in values:
        while value > 127:
            data.append(value & 127 | 128)
            value >>= 7
        data.append(value)
    return bytes(data)


def head(blocks=(1,), ranges=0, cpus=0, state_bytes=0):
    data = varints(2, 65536) + qs.name("pc") + varints(len(blocks))
    data += b"".join(qs.name(str(n)) + varints(pages) for n, pages in enumerate(blocks))
    data += varints(ranges) + b"".join(varints(n * qs.PAGE, 0, 1) for n in range(ranges))
    return data + varints(cpus) + bytes(4 * cpus) + varints(0, state_bytes)


def forge(head, trace=b"\0", blocks=b"\0", parts=b"\0", head_length=None):
    """An image of a guest whose memory is all zero, written from docs/internals/format.md."""
    image = b"\x89HALITE\n" + struct.pack("<I28x", 1)
    image += checksum(image)

    def add(tag, payload, length=None):
        header = tag + struct.pack("<I", length or len(payload)) + checksum(payload)
        return image + header + checksum(header + struct.pack("<16xQ", len(image))) + payload

    image = add(b"HEAD", head, head_length)
    image = add(b"TRCE", trace)
    directory_offset = len(image)
    image = add(b"DIRY", blocks + varints(24 + len(trace), 0) + parts)
    return add(b"TAIL", struct.pack("<Q", directory_offset))


@pytest.fixture
def run_capped(halite, resource_caps, tmp_path):
    def run(image, *arguments):
        (tmp_path / "image").write_bytes(image)
        return halite(*arguments, check=False, cwd=tmp_path, preexec_fn=resource_caps)

    return run


@pytest.mark.parametrize("command", [["verify"], ["inspect", "--map=map.svg"]])
def test_the_most_ram_opens_cheaply(run_capped, command):
    done = run_capped(forge(head([MAX_PAGES])), *command, "image")
    assert done.returncode == 0, done.stderr


def test_a_trace_of_the_most_ram_is_priced_cheaply(run_capped, tmp_path):
    (tmp_path / "trace").write_text("halite-trace 1\n")
    done = run_capped(forge(head([MAX_PAGES])), "inspect", "--trace", tmp_path / "trace", "image")
    assert done.returncode == 0, done.stderr


def test_the_longest_tables_are_accepted(run_capped):
    done = run_capped(
        forge(head([1] * 4096, ranges=16384, cpus=4096)), "inspect", "--json", "image"
    )
    assert len(json.loads(done.stdout)["ranges"]) == 16384


@pytest.mark.parametrize("how", COMMANDS)
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"head": head([MAX_PAGES + 1])}, "limit of 8 TiB"),
        ({"head": head([1] * 4097)}, "limit of 4096 RAM blocks"),
        ({"head": head(ranges=16385)}, "limit of 16384"),
        ({"head": head(cpus=4097)}, "limit of 4096 vCPUs"),
        ({"head": head(state_bytes=200 << 20)}, "malformed"),
        ({"head": head(), "head_length": 500 << 20}, "cut short"),
        ({"head": head(), "head_length": 1 << 31}, "beyond the limit"),
        ({"head": head(), "trace": varints(1 << 24)}, "malformed"),
    ],
    ids=["ram", "ram-blocks", "ranges", "vcpus", "state", "length", "length-limit", "touches"],
)
def test_wild_counts_are_refused(run_capped, how, fields, words):
    done = run_capped(forge(**fields), *COMMANDS[how])
    assert done.returncode == 1 and words in done.stderr


@pytest.mark.parametrize("table", ["blocks", "parts"])
def test_a_directory_with_a_wild_count_is_refused(run_capped, table):
    done = run_capped(forge(head(), **{table: varints(1 << 30)}), "verify", "image")
    assert done.returncode == 1 and "directory is malformed" in done.stderr
