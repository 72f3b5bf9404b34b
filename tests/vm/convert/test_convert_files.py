# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite convert as a command: its options, its care for files, and input that no QEMU wrote."""

import contextlib
import json
import os
import pty
import random
import resource
import signal
import struct
import subprocess

import pytest

from workloads import host
from workloads import qemu_stream as qs

PAGE = qs.PAGE


@pytest.fixture(scope="module")
def memory():
    chance = random.Random(1)
    pages = [chance.randbytes(PAGE // 4) * 4 for _ in range(200)]
    pages += pages[:20] + [bytes(PAGE)] * 36
    chance.shuffle(pages)
    return b"".join(pages)


@pytest.fixture
def stream(memory, tmp_path):
    (tmp_path / "stream").write_bytes(qs.stream({b"pc.ram": memory}))
    return tmp_path / "stream"


@pytest.fixture
def pipe(halite):
    """pipe(data, *options) converts through standard input and output."""
    return lambda data, *options: halite(
        "convert", *options, "-", "-", input=data, text=False
    ).stdout


@pytest.mark.parametrize(
    ("options", "codec", "origin"),
    [
        ("--codec lz4 --level 9 --order physical", "lz4", "physical"),
        ("--codec zlib --order random --memory-block-size 4096", "zlib", "random"),
        ("--codec zstd --level 19 --locality-block-size 1M", "zstd", "physical"),
        ("--codec none --memory-block-size 2MiB --locality-block-size 4k", "none", "physical"),
    ],
)
def test_repacking_changes_the_layout_and_not_the_guest(
    halite, pipe, stream, options, codec, origin
):
    image = pipe(pipe(stream.read_bytes()), *options.split())
    report = json.loads(halite("inspect", "--json", "-", input=image, text=False).stdout)
    assert report["codecs"][codec]["block_count"] == report["block_count"]
    assert report["origins"][origin]["block_count"] == report["block_count"]
    assert pipe(image, "--to=qemu") == stream.read_bytes()


def test_the_last_copy_of_a_page_counts(pipe):
    a, b = b"a" * PAGE, b"b" * PAGE
    first = qs.ram_section(qs.PART, qs.pages(b"pc.ram", a + a + bytes(PAGE)))
    again = qs.ram_section(qs.END, qs.page(0, None) + qs.page(PAGE, b) + qs.page(2 * PAGE, b))
    data = qs.head() + qs.block_table({b"pc.ram": 3 * PAGE}) + first + again + qs.devices()
    assert pipe(data, "--to=raw") == bytes(PAGE) + b + b


@pytest.mark.parametrize("program", ["gzip", "bzip2", "xz", "lzop", "zstd"])
def test_compression_is_undone_and_checked(halite, pipe, stream, program):
    packed = subprocess.check_output([program, "-1c", stream])
    header = qs.libvirt_header(cookie=b"<cookie/>")
    assert pipe(packed, "--to=qemu") == stream.read_bytes()
    wrapped = qs.libvirt_header(cookie=b"<cookie/>", save_format=1) + packed
    assert pipe(wrapped, "--to=qemu") == header + stream.read_bytes()
    done = halite("convert", "-", "-", input=packed[:-5], text=False, check=False)
    assert done.returncode == 1 and f"{program} could not decompress".encode() in done.stderr


def test_mapped_ram_counts_offsets_from_libvirts_header(pipe, memory):
    sparse = qs.mapped_stream(memory, prefix=qs.libvirt_header(save_format=6))
    assert pipe(pipe(sparse), "--to=qemu") == qs.libvirt_header() + qs.stream({b"pc.ram": memory})


def test_a_cut_stream_is_refused(halite, tmp_path):
    data = qs.stream({b"pc.ram": bytes(PAGE) * 2})
    # A stream that ends at its end marker is whole: QEMU can leave the description out.
    whole = data.index(b'{"devices"') - 5
    for length in (*range(0, whole, 5), whole - 1, *range(whole + 1, len(data), 40)):
        (tmp_path / "cut").write_bytes(data[:length])
        assert (
            halite("convert", tmp_path / "cut", "-", check=False, text=False).returncode == 1
        ), length


TINY = qs.stream({b"pc.ram": bytes(PAGE)})
RAM_ONLY = TINY.removesuffix(qs.devices())
TABLE = qs.head() + qs.block_table({b"pc.ram": PAGE})
VCPU = qs.opening(qs.FULL, 9, "cpu") + bytes(48) + qs.footer(9)
REFUSED = {
    "empty": (b"", "empty"),
    "foreign": (b"#!/bin/sh\n", "not a Halite image"),
    "qcow2": (b"QFI\xfb" + bytes(100), "qcow2"),
    "unfinished": (qs.libvirt_header().replace(b"Save", b"Part") + TINY, "unfinished"),
    "vfio": (TABLE + qs.opening(qs.START, 7, "0000:00:04.0/vfio"), "VFIO state"),
    "virtio-mem": (TABLE + qs.opening(qs.FULL, 7, "virtio-mem-device-early"), "virtio-mem"),
    "bitmaps": (TABLE + qs.opening(qs.START, 7, "dirty-bitmap"), "dirty-bitmap"),
    "arm": (qs.head(b"virt-7.2"), "only x86"),
    "trailing": (TINY + b"more", "other data follows"),
    "moved": (qs.libvirt_header() + qs.mapped_stream(bytes(PAGE)), "offsets"),
    "stray-page": (TABLE + qs.ram_section(qs.END, qs.page(PAGE, None, b"pc.ram")), "no RAM block"),
    "ram-limit": (qs.head() + qs.block_table({b"pc.ram": (8 << 40) + PAGE}), "limit of 8 TiB"),
    "ram-claim": (qs.head() + qs.block_table({b"pc.ram": 4 << 40}), "too short"),
    "block-limit": (
        qs.head() + qs.block_table({b"%d" % n: PAGE for n in range(4097)}),
        "limit of 4096 RAM blocks",
    ),
    "vcpu-limit": (RAM_ONLY + VCPU * 4097 + qs.devices(), "limit of 4096 vCPUs"),
    "xml-limit": (b"LibvirtQemudSave" + struct.pack("<2I68x", 2, 1 << 31), "limit of 16 MiB"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_input_is_refused_by_name_and_cheaply(halite, resource_caps, tmp_path, case):
    data, words = REFUSED[case]
    (tmp_path / "in").write_bytes(data)
    done = halite("convert", "in", "out", check=False, cwd=tmp_path, preexec_fn=resource_caps)
    assert done.returncode == 1 and words in done.stderr
    assert os.listdir(tmp_path) == ["in"]


def test_device_state_beyond_the_limit_is_refused_unread(halite, resource_caps, tmp_path):
    (tmp_path / "in").write_bytes(TINY)
    os.truncate(tmp_path / "in", 1 << 30)
    done = halite("convert", tmp_path / "in", "-", check=False, preexec_fn=resource_caps)
    assert done.returncode == 1 and "limit of 256 MiB" in done.stderr


@pytest.mark.parametrize("filler", [b"{},", b"["], ids=["wide", "deep"])
def test_a_huge_description_costs_little(halite, resource_caps, filler):
    text = b'{"name": "cpu", "instance_id": 0, "fields": [' + filler * (4 << 20)
    data = TINY[: TINY.index(b'{"devices"') - 4] + struct.pack(">I", len(text)) + text
    done = halite(
        "convert", "--to=qemu", "-", "-", input=data, text=False, preexec_fn=resource_caps
    )
    assert done.stdout == data


def test_a_damaged_image_is_not_converted(halite, pipe, stream, tmp_path):
    image = bytearray(pipe(stream.read_bytes()))
    image[len(image) // 2] ^= 1
    done = halite(
        "convert", "--to=qemu", "-", tmp_path / "out", input=image, text=False, check=False
    )
    assert done.returncode == 1 and b"checksum" in done.stderr and not (tmp_path / "out").exists()


def test_replacing_takes_force(halite, stream, tmp_path):
    (tmp_path / "out").write_text("precious")
    done = halite("convert", stream, tmp_path / "out", check=False)
    assert done.returncode == 1 and "--force" in done.stderr
    assert (tmp_path / "out").read_text() == "precious"
    halite("convert", "--force", stream, tmp_path / "out")
    halite("verify", tmp_path / "out")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600


def test_the_input_is_never_the_output(halite, stream, tmp_path):
    before = stream.read_bytes()
    (tmp_path / "soft").symlink_to(stream)
    (tmp_path / "hard").hardlink_to(stream)
    runs = [
        halite("convert", "-f", stream, tmp_path / n, check=False)
        for n in ("stream", "soft", "hard")
    ]
    with open(stream, "r+b") as file:
        runs.append(halite("convert", "-f", "-", stream, stdin=file, check=False))
        streams = {"stdout": file, "stderr": subprocess.PIPE, "capture_output": False}
        runs.append(halite("convert", stream, "-", check=False, **streams))
    assert all(done.returncode == 1 and "same file" in done.stderr for done in runs)
    assert stream.read_bytes() == before


@pytest.mark.parametrize("stage", ["reading", "writing"])
def test_an_interrupted_conversion_leaves_everything_as_it_was(stream, tmp_path, stage):
    def die_at_100_kb():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    (tmp_path / "out").write_text("precious")
    before = stream.read_bytes()
    with subprocess.Popen(
        [
            host.HALITE,
            "convert",
            "--force",
            "-" if stage == "reading" else stream,
            tmp_path / "out",
        ],
        stdin=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        preexec_fn=die_at_100_kb if stage == "writing" else None,
    ) as process:
        if stage == "reading":
            process.stdin.write(before[:-1000])
            process.stdin.flush()
            process.send_signal(signal.SIGKILL)
    assert process.returncode != 0
    assert sorted(os.listdir(tmp_path)) == ["out", "stream"]
    assert (tmp_path / "out").read_text() == "precious" and stream.read_bytes() == before


def test_an_input_that_changes_meanwhile_is_noticed(stream):
    os.utime(stream, (0, 0))
    command = [host.HALITE, "convert", "--to=qemu", stream, "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)  # It has begun, and cannot finish until the pipe is read.
        with open(stream, "r+b") as file:
            file.write(b"QEVM")
        _, complaint = process.communicate()
    assert process.returncode == 1 and b"changed while" in complaint


def test_bare_stream_has_no_xml_to_update(halite, stream, tmp_path):
    done = halite("convert", "--update-xml", stream, tmp_path / "image", check=False)
    assert done.returncode and "not a libvirt save file" in done.stderr
    assert not (tmp_path / "image").exists()


def test_progress_shows_only_on_a_terminal(halite, stream, tmp_path):
    assert not halite("convert", stream, tmp_path / "quiet").stderr
    ours, theirs = pty.openpty()
    with open(ours, "rb") as screen:
        options = {"capture_output": False, "stderr": theirs, "env": {"TERM": "xterm"}}
        halite("convert", stream, tmp_path / "loud", **options)
        assert halite("convert", stream, "-", stdout=theirs, check=False, **options).returncode == 2
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := screen.read1():
                shown += chunk
    assert b"% of 1 MiB" in shown and b"is a terminal" in shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a", "needs IN OUT"),
        ("--to elf a b", "halite, qemu, raw"),
        ("--codec xz a b", "lz4"),
        ("--order best a b", "virtual"),
        ("--level 0 a b", "from 1 to 22"),
        ("--codec zlib --level 10 a b", "highest is 9"),
        ("--memory-block-size 12k a b", "power of two"),
        ("--locality-block-size 64 a b", "from 4 KiB"),
        ("--locality-block-size big a b", "a number of bytes"),
        ("--to qemu --codec lz4 a b", "only with --to halite"),
        ("--to raw --update-xml a b", "no XML"),
        ("--order random --trace t a b", "--order access"),
        ("a b --trace", "missing argument for --trace"),
        ("--fast a b", "unknown option --fast"),
        ("--force -update-xml a b", "unknown option -update-xml"),
        ("--codec=lz4 -force a b", "unknown option -force"),
        ("--force=yes a b", "--force takes no value"),
    ],
)
def test_misuse(halite, arguments, words):
    done = halite("convert", *arguments.split(), check=False)
    assert done.returncode == 2 and words in done.stderr


def test_json_describes_the_output_and_cannot_share_its_stream(halite, stream, tmp_path):
    result = json.loads(halite("convert", "--json", stream, tmp_path / "out").stdout)
    assert (result["output"], result["format"]) == (str(tmp_path / "out"), "halite")
    assert result["size_bytes"] == (tmp_path / "out").stat().st_size
    assert halite("convert", "--json", stream, "-", check=False).returncode == 2
