# SPDX-License-Identifier: LGPL-2.1-or-later
"""Images that a released version wrote must restore for ever.

Their guest is a few instructions of firmware that count and read memory, so that the files are
small and hold nobody else's code. For a new format version, add images with
`python -m tests.vm.test_golden VERSION`; never remake the old ones. The incremental one borrows
from an image and from a partial image, and hides pages of both.
"""

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from workloads import host, lineage
from workloads.vm import VM, Config

GOLDEN = Path(__file__).parents[2] / "golden"
CODECS = ("lz4", "zlib", "zstd")
COUNTER = 0x500
PATTERN_ADDRESS = 0x38000  # The guest reads up to 0x40000, so part of it is traced.


def firmware():
    code = bytes.fromhex(
        "31c0 8ed8 31db"  # ds = bx = 0
        "66ff060005"  # again: inc dword [COUNTER]
        "8ec3 26a00000"  # read the page at segment bx
        "81c30001 81e3ff3f"  # bx = (bx + 0x100) % 0x4000
        "ebeb"  # jmp again
    )
    return code.ljust(0xFFF0, b"\0") + bytes.fromhex("ea000000f0").ljust(16, b"\0")


def pattern():
    text = [(b"page %d " % number * 600)[:4096] for number in range(40)]
    noise = hashlib.shake_128(b"halite").digest(4096)
    return b"".join([*text, bytes(4096), noise, text[30], noise])


def machine(directory, *args, **halite):
    (directory / "firmware").write_bytes(firmware())
    config = Config(
        machine="pc-i440fx-10.0,acpi=off,suppress-vmdesc=on",
        firmware=str(directory / "firmware"),
        memory_mib=4,
        cpus=1,
        halite=halite,
        args=["-global", "apic.vapic=off", *args],
    )
    return VM(config)


def count(vm):
    return int.from_bytes(vm.read_memory(COUNTER, 4), "little")


@pytest.mark.parametrize("mode", ["lazy", "eager"])
@pytest.mark.parametrize("name", [*CODECS, "incremental/child"])
def test_version_1_restores_and_runs(tmp_path, halite_qemu, halited, name, mode):
    image = GOLDEN / f"v1-{name}.halite"
    with lineage.serving(image), machine(tmp_path, restore=mode, daemon=halited.socket) as vm:
        vm.restore(image, run=False)
        assert vm.wait_restore()["mode"] == mode
        assert vm.read_memory(PATTERN_ADDRESS, len(pattern())) == pattern()
        saved = count(vm)
        assert saved > 0
        vm.cont()
        host.wait_for(lambda: count(vm) != saved, "the guest to count on")


def test_an_incremental_image_finds_its_ancestors_and_a_partial_image_is_no_image(halite, tmp_path):
    halite("verify", GOLDEN / "v1-incremental/child.halite")
    halite("convert", "--to=raw", GOLDEN / "v1-incremental/child.halite", tmp_path / "raw")
    assert (tmp_path / "raw").read_bytes()[PATTERN_ADDRESS:].startswith(pattern())
    partial_image = GOLDEN / "v1-incremental/remnant.halite"
    for command in (["verify", partial_image], ["convert", partial_image, tmp_path / "flat"]):
        assert "remains of a deleted checkpoint" in halite(*command, check=False).stderr


def test_a_saved_clone_finds_its_template_by_its_key(halite, tmp_path):
    root = shutil.copytree(GOLDEN / "v1-saved-clone/root", tmp_path / "root")
    convert = ("convert", "--to=raw", GOLDEN / "v1-saved-clone/clone.halite", tmp_path / "raw")
    halite(*convert, env={"HALITE_CATALOGUE": root})
    assert (tmp_path / "raw").read_bytes() == b"".join(bytes([b]) * 4096 for b in b"a\0x\0")
    (record,) = root.glob("template-keys/*")
    record.write_bytes(b"2" + record.read_bytes()[1:])
    done = halite(*convert, "--force", env={"HALITE_CATALOGUE": root}, check=False)
    assert done.returncode == 1 and "its ancestor" in done.stderr


def make(version, codec, directory):
    (directory / "pattern").write_bytes(pattern())
    loader = f"loader,file={directory / 'pattern'},addr={PATTERN_ADDRESS},force-raw=on"
    with machine(directory, "-device", loader, codec=codec) as vm:
        vm.start().qmp("halite-trace", trace_ms=500)
        vm.wait_save()
        vm.stop()
        vm.migrate(GOLDEN / f"v{version}-{codec}.halite")


if __name__ == "__main__":
    for name in CODECS:
        with tempfile.TemporaryDirectory() as scratch:
            make(int(sys.argv[1]), name, Path(scratch))
