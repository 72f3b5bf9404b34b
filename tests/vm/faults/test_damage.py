# SPDX-License-Identifier: LGPL-2.1-or-later
"""Damage to an image is named by `halite verify`, and reaches no guest by any route."""

import re
import struct
from dataclasses import dataclass

import pytest
from specimen import FOREVER_MS, HELD_OPEN, assert_dies_of

from workloads.synthetic import SyntheticVM, Workload
from workloads.vm import Config

MEMORY_MIB = 16
MAGIC_BYTES, PREAMBLE_BYTES, HEADER_BYTES = 8, 48, 24
RECORDS = {
    "HEAD": "head",
    "BLCK": "block",
    "TRCE": "trace",
    "PMAP": "page map",
    "DIRY": "directory",
    "TAIL": "trailer",
}


@dataclass(frozen=True)
class Original:
    image: bytes
    twin: bytes  # another save of the same instant
    digest: str

    def records(self, tag):
        """The offsets that each record of a kind takes."""
        found, at = [], PREAMBLE_BYTES
        while at < len(self.image):
            its_tag, length = struct.unpack_from("<4sI", self.image, at)
            if its_tag.decode() == tag:
                found.append(range(at, at + HEADER_BYTES + length))
            at += HEADER_BYTES + length
        return found

    def guest_blocks(self):
        """Full blocks of the workload's own pages, which are all of one size."""
        blocks = [b for b in self.records("BLCK") if b"HALITEPG" in self.image[b.start : b.stop]]
        usual = max(map(len, blocks), key=[len(block) for block in blocks].count)
        return [block for block in blocks if len(block) == usual]


@pytest.fixture(scope="module")
def original(best_accel, halite_qemu, tmp_path_factory):
    """Not compressed, so that nothing but a checksum can notice damage to a page."""
    path = tmp_path_factory.mktemp("original") / "image"
    config = Config(accel=best_accel, memory_mib=MEMORY_MIB, halite={"codec": "none"})
    with SyntheticVM(config, Workload(fill_mib=4, idle=True)) as vm:
        vm.boot().qmp("halite-trace", trace_ms=FOREVER_MS)
        vm.guest.touch(64)
        vm.migrate(path)  # Ends the trace, which the image is to have.
        vm.cont()
        vm.stop()
        saves = [vm.save(path) and path.read_bytes() for _ in range(2)]
        return Original(*saves, vm.digest())


@dataclass(frozen=True)
class Damage:
    image: bytes
    complaint: str  # a pattern for what every reader says
    # When a lazy restore meets it: on "opening", on "use", or "never" in what the guest needs.
    met: str = "opening"


def splice(image, offsets, replacement):
    assert image[offsets.start : offsets.stop] != replacement
    return image[: offsets.start] + replacement + image[offsets.stop :]


def flip(image, offsets, rng):
    at = rng.choice(offsets)
    return splice(image, range(at, at + 1), bytes([image[at] ^ 1 << rng.randrange(8)]))


def flip_in_record(original, rng, tag, part):
    record = rng.choice(original.guest_blocks() if tag == "BLCK" else original.records(tag))
    if part == "header":
        offsets, complaint = record[:HEADER_BYTES], f"record header at offset {record.start} fails"
    else:
        offsets, complaint = (
            record[HEADER_BYTES:],
            f"{RECORDS[tag]} record at offset {record.start}",
        )
    return Damage(
        flip(original.image, offsets, rng),
        complaint + ("|no valid trailer" if tag == "TAIL" else ""),
        {"BLCK": "use", "PMAP": "use", "TRCE": "never"}.get(tag, "opening"),
    )


def flip_in_preamble(original, rng):
    image = flip(original.image, range(MAGIC_BYTES, PREAMBLE_BYTES), rng)
    return Damage(image, "preamble fails its checksum")


def cut(original, rng, where):
    if where in RECORDS:
        length = rng.choice(rng.choice(original.records(where)))
    else:
        length = {
            "magic": rng.randrange(1, MAGIC_BYTES),
            "preamble": rng.randrange(MAGIC_BYTES, PREAMBLE_BYTES),
            "after-a-block": rng.choice(original.records("BLCK")).stop,
            "before-trailer": original.records("TAIL")[0].start,
            "last-byte": len(original.image) - 1,
        }[where]
    return Damage(original.image[:length], "cut short")


def swap_blocks(original, rng):
    one, other = rng.sample(original.guest_blocks(), 2)
    image = splice(original.image, one, original.image[other.start : other.stop])
    image = splice(image, other, original.image[one.start : one.stop])
    return Damage(image, f"offset ({one.start}|{other.start}) .* out of place", "use")


def take_block_from_twin(original, rng):
    block = rng.choice(original.guest_blocks())
    foreign = original.twin[block.start : block.stop]
    assert foreign.startswith(original.image[block.start : block.start + 8]), "layouts differ"
    image = splice(original.image, block, foreign)
    return Damage(image, f"offset {block.start} .* another image", "use")


def zero_block(original, rng):
    block = rng.choice(original.guest_blocks())
    return Damage(splice(original.image, block, bytes(len(block))), f"offset {block.start}", "use")


def append_bytes(original, rng):
    return Damage(original.image + rng.randbytes(100), "no valid trailer|follows the image's")


DAMAGES = {
    "flip-preamble": (flip_in_preamble,),
    **{
        f"flip-{tag}-{part}": (flip_in_record, tag, part)
        for tag in RECORDS
        for part in ("header", "payload")
    },
    **{
        f"cut-{where}": (cut, where)
        for where in ("magic", "preamble", "HEAD", "BLCK", "after-a-block", "DIRY")
        + ("before-trailer", "last-byte")
    },
    "swapped-blocks": (swap_blocks,),
    "block-of-another-image": (take_block_from_twin,),
    "zeroed-block": (zero_block,),
    "appended-bytes": (append_bytes,),
}


@pytest.fixture(params=DAMAGES)
def damage(request, original, rng, tmp_path):
    """Also writes the damaged file, as tmp_path/image."""
    make, *arguments = DAMAGES[request.param]
    made = make(original, rng, *arguments)
    (tmp_path / "image").write_bytes(made.image)
    return made


@pytest.fixture
def new_vm(make_vm):
    return lambda **properties: make_vm(memory_mib=MEMORY_MIB, halite=properties)


def test_undamaged_image_passes_every_route(original, halite, new_vm, tmp_path):
    image = tmp_path / "image"
    image.write_bytes(original.image)
    assert ": OK" in halite("verify", image).stdout
    for properties in ({}, {"restore": "eager"}, {"verify": True}):
        assert new_vm(**properties).restore(image, run=False).digest() == original.digest


def test_verify_names_it(damage, halite, tmp_path):
    done = halite("verify", tmp_path / "image", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(damage.complaint, done.stderr)


def test_verify_names_every_damaged_block(original, halite, rng, tmp_path):
    blocks, image = original.records("BLCK"), original.image
    numbers = set(rng.sample(range(len(blocks)), 5))
    for number in numbers:
        image = flip(image, blocks[number], rng)
    (tmp_path / "image").write_bytes(image)
    said = halite("verify", tmp_path / "image", check=False).stderr
    assert {int(number) for number in re.findall(r"block (\d+):", said)} == numbers


@pytest.mark.parametrize("route", ["eager", "pipe", "verify"])
def test_guest_is_not_started(damage, route, new_vm, tmp_path):
    vm = new_vm(**{"eager": {"restore": "eager"}, "pipe": {}, "verify": {"verify": True}}[route])
    via = "pipe" if route == "pipe" else "fd"
    assert_dies_of(vm, "Cannot restore", lambda: vm.restore(tmp_path / "image", via, run=False))
    assert re.search(damage.complaint, vm.stderr)


def test_lazy_restore_installs_no_wrong_byte(damage, original, new_vm, halited, tmp_path):
    """The worker meets the damage first, and then QEMU's own engine does."""
    vm = new_vm(daemon=halited.socket, record_ms=0, **HELD_OPEN)

    def start():
        return vm.restore(tmp_path / "image", run=False)

    if damage.met == "opening":
        assert_dies_of(vm, "Cannot restore", start)
    elif damage.met == "use":
        assert_dies_of(vm, "needs memory that is lost", lambda: start().digest())
    else:
        assert start().digest() == original.digest
        vm.save(tmp_path / "later")
    assert re.search(damage.complaint, vm.stderr)


@pytest.mark.parametrize("recording", [False, True], ids=["filling", "recording"])
def test_running_guest_never_sees_a_damaged_block(
    original, recording, engine, new_vm, rng, tmp_path
):
    damage = flip_in_record(original, rng, "BLCK", "payload")
    (tmp_path / "image").write_bytes(damage.image)
    properties = {"trace_file": tmp_path / "trace", "record_ms": FOREVER_MS} if recording else {}
    vm = new_vm(**engine, **properties).restore(tmp_path / "image", run=False)
    if not recording:
        event = vm.qmp.wait_event("HALITE_RESTORE", status="failed")
        assert re.search(damage.complaint, event["data"]["cause"])
    assert_dies_of(vm, "needs memory that is lost", lambda: vm.cont() or vm.guest.check())


@pytest.mark.parametrize("content", ["empty", "text", "noise", "flipped-magic"])
def test_foreign_file(content, original, halite, new_vm, rng, tmp_path):
    image = tmp_path / "image"
    image.write_bytes(
        {
            "empty": b"",
            "text": b"Dear diary,\n" * 100,
            "noise": rng.randbytes(100_000),
            "flipped-magic": flip(original.image, range(MAGIC_BYTES), rng),
        }[content]
    )
    done = halite("verify", image, check=False)
    assert done.returncode == 1
    assert re.search("not a|neither|empty", done.stderr)
    # Without Halite's magic, it is for QEMU's own loader to refuse.
    vm = new_vm()
    assert_dies_of(vm, "Not a migration stream", lambda: vm.restore(image))
