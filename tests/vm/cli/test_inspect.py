# SPDX-License-Identifier: LGPL-2.1-or-later
"""halite inspect and halite verify, on images whose contents are known."""

import gzip
import json
import random
import re
from xml.etree import ElementTree

import pytest

from workloads import host
from workloads import qemu_stream as qs

PAGE = qs.PAGE
ODD_NAME = b'dev/<b>&"\x1b[31m\xff\xed\xa0\x80'
TRACE = "halite-trace 1\npc.ram 0x14000 0\npc.ram 0xa000 0\npc.ram 0xf0000 0\n"


@pytest.fixture
def image(halite, tmp_path):
    """200 different pages, copies of the first 8, and 48 of zeros; two memory blocks are traced."""
    data = random.Random(1).randbytes(200 * PAGE)
    blocks = {b"pc.ram": data + data[: 8 * PAGE] + bytes(48 * PAGE), ODD_NAME: b"x" * PAGE}
    stream = qs.stream(blocks).replace(qs.head(), qs.head(b"pc-<script>&\x1b\xff"))
    (tmp_path / "stream").write_bytes(stream)
    (tmp_path / "trace").write_text(TRACE)
    halite("convert", "--trace", tmp_path / "trace", tmp_path / "stream", tmp_path / "image")
    return tmp_path / "image"


@pytest.fixture
def report(halite):
    return lambda *args: json.loads(halite("inspect", "--json", *args).stdout)


def test_the_totals_are_those_of_the_guest(report, image):
    found = report(image)
    assert found["image_bytes"] == image.stat().st_size
    pages = [found[f"{kind}_bytes"] // PAGE for kind in ("ram", "zero", "duplicate", "memory")]
    assert pages == [257, 48, 8, 209]
    assert found["ram_blocks"][0] == {
        "name": "pc.ram",
        "bytes": 256 * PAGE,
        "zero_bytes": 48 * PAGE,
    }
    assert found["origins"]["access"]["memory_bytes"] == 4 * PAGE
    for group in ("codecs", "origins"):
        assert (
            sum(tally["stored_bytes"] for tally in found[group].values()) == found["stored_bytes"]
        )


def test_duplicates_can_be_kept(halite, report, image):
    halite("convert", "--keep-duplicates", image, image.with_name("kept"))
    kept = report(image.with_name("kept"))
    assert kept["duplicate_bytes"] == 0 and kept["origins"]["access"]["memory_bytes"] == 4 * PAGE


def test_blocks_list_every_page_in_stored_order(report, image):
    blocks = report("--blocks", image)["blocks"]
    assert (blocks[0]["origin"], blocks[0]["vcpu"]) == ("access", 0)
    assert [page["address"] for page in blocks[0]["pages"]] == [0x14000, 0x15000, 0xA000, 0xB000]
    pages = [page for block in blocks for page in block["pages"] + block["duplicates"]]
    assert sorted(p["offset"] for p in pages if p["address"] is not None) == [
        *range(0, 208 * PAGE, PAGE)
    ]
    for block in blocks:
        for copy in block["duplicates"]:
            assert copy["offset"] == block["pages"][copy["of"]]["offset"] + 200 * PAGE


def test_an_address_leads_to_its_block(halite, report, image):
    assert report("--address", "0xa123", image)["address"]["block"]["number"] == 0
    assert report("--address", "960k", image)["address"]["block"] is None
    assert "is zero" in halite("inspect", "--address", "960k", image).stdout
    done = halite("inspect", "--address", "1G", image, check=False)
    assert done.returncode == 1 and "no RAM at" in done.stderr


def test_a_trace_costs_the_blocks_that_it_touches(report, image):
    other = image.with_name("other")
    other.write_text("halite-trace 1\npc.ram 0xa000 -\npc.ram 0xb000 -\n")
    same, half = report("--trace", image.with_name("trace"), "--trace", other, image)["trace_costs"]
    assert (same["touches"], same["zero_touches"], same["block_count"]) == (3, 1, 1)
    assert (same["used_share"], half["used_share"], half["runs"]) == (1, 0.5, 1)


def test_only_metadata_is_read(halite, report, image):
    """Damage in every block goes unnoticed, except by verify."""
    before, data = halite("inspect", "--blocks", image).stdout, bytearray(image.read_bytes())
    blocks = report("--blocks", image)["blocks"]
    for block in blocks:
        data[block["offset"]] ^= 1
    image.write_bytes(data)
    assert halite("inspect", "--blocks", image).stdout == before
    halite("inspect", "--map", image.with_name("map"), "--trace", image.with_name("trace"), image)
    done = halite("verify", image, check=False)
    assert done.returncode == 1 and f"{len(blocks)} of {len(blocks)} blocks" in done.stderr


def test_verify_names_the_damaged_block_and_goes_on_to_the_next_image(halite, report, image):
    data = bytearray(image.read_bytes())
    data[report("--blocks", image)["blocks"][3]["offset"] + 500] ^= 0x10
    image.with_name("bad").write_bytes(data)
    done = halite("verify", "bad", "image", check=False, cwd=image.parent)
    assert done.returncode == 1 and re.findall(r"block (\d+)", done.stderr) == ["3"]
    assert done.stdout.startswith("image: OK")
    assert not halite("verify", "--quiet", image).stdout


def test_libvirt_files_are_opened(halite, report, image):
    raw, packed = image.with_name("raw"), image.with_name("packed")
    raw.write_bytes(qs.libvirt_header() + image.read_bytes())
    packed.write_bytes(qs.libvirt_header(save_format=1) + gzip.compress(image.read_bytes(), 1))
    halite("verify", raw, packed)
    assert report(raw)["libvirt"]["xml"] == "<domain/>"
    assert (report(packed)["id"], report(packed)["compressor"]) == (report(image)["id"], "gzip")


def test_names_stay_text(halite, report, image):
    assert report(image)["ram_blocks"][1]["name"] == ODD_NAME.decode(errors="replace")
    assert "\x1b" not in halite("inspect", image).stdout
    picture = ElementTree.fromstring(halite("inspect", "--map", "-", image).stdout)
    assert {element.tag.partition("}")[2] for element in picture} == {"rect", "text"}
    assert "pc-<script>&" in "".join(picture.itertext())


def test_the_map_shows_traced_pages_where_they_are(halite, image):
    path = image.with_name("map.svg")
    halite("inspect", "--map", path, image)
    boxes = [
        element.attrib for element in ElementTree.parse(path).getroot() if "fill" in element.attrib
    ]
    row = [box for box in boxes if box.get("y") == "96" and int(box["x"]) >= 130]
    traced = [(int(box["x"]) - 130) // 2 for box in row if box["fill"] == "#d55e00"]
    assert traced == [0xA, 0x14]
    assert "--force" in halite("inspect", "--map", path, image, check=False).stderr
    assert "same file" in halite("inspect", "-f", "--map", image, image, check=False).stderr


def test_every_json_member_is_documented(report, image):
    def keys(value):
        members = value.items() if isinstance(value, dict) else ()
        inner = value if isinstance(value, list) else [member for _, member in members]
        return {key for key, _ in members}.union(*map(keys, inner))

    wrapped = image.with_name("wrapped")
    wrapped.write_bytes(qs.libvirt_header() + image.read_bytes())
    found = report("--blocks", "--address", "0", "--trace", image.with_name("trace"), wrapped)
    manual = (host.ROOT / "man/halite-inspect.1.scd").read_text().replace("\\_", "_")
    assert keys(found) <= set(re.findall(r"\*(\w+)\*", manual.partition("\n# JSON\n")[2]))


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_other_files_are_named_for_what_they_are(halite, image, command):
    image.with_name("cut").write_bytes(image.read_bytes()[:-1])
    cases = {
        "stream": "halite convert",
        "trace": "not a Halite",
        "cut": "cut short",
        "no": "No such",
    }
    for name, words in cases.items():
        done = halite(command, image.with_name(name), check=False)
        assert done.returncode == 1 and words in done.stderr and not done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "inspect",
        "inspect a b",
        "inspect --address x a",
        "inspect --json --map - a",
        "verify",
        "verify -x a",
    ],
)
def test_misuse(halite, arguments):
    assert halite(*arguments.split(), check=False).returncode == 2


@pytest.mark.parametrize("command", ["inspect", "verify", "convert"])
def test_the_manual_has_every_option(halite, command):
    manual = (host.ROOT / f"man/halite-{command}.1.scd").read_text()
    options = set(re.findall(r"--[a-z-]+", halite(command, "--help").stdout))
    assert options == set(re.findall(r"\*(--[a-z-]+)\*", manual))
