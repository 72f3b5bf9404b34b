#!/usr/bin/env python3
# SPDX-License-Identifier: LGPL-2.1-or-later
"""Usage: seeds.py HALITE DIRECTORY. Writes small valid inputs, in a directory for each target."""

import json
import struct
import subprocess
import sys
from pathlib import Path

from workloads import qemu_stream as qs

PAGE = qs.PAGE
USER, KERNEL, LARGE = 0x7, 0x3, 0x80
GOLDEN = Path(__file__).parents[1] / "golden"
INCREMENTAL = GOLDEN / "v1-incremental"
REMOTES = (GOLDEN / "v1-pushed", GOLDEN / "v1-pushed-indexed")
REFERENCE = "golden@v1-checkpoint.json"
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
    saved_clone = sorted((GOLDEN / "v1-saved-clone").rglob("*.halite"))
    made.append(b"".join(path.read_bytes() for path in saved_clone))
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


def stored(remote, entry):
    return (remote / "objects" / entry["sha256"][:2] / entry["sha256"]).read_bytes()


def manifest(remote):
    return stored(remote, json.loads((remote / "checkpoints" / REFERENCE).read_bytes()))


def manifests():
    """The golden ones, and one with every optional member and kind of part."""
    full = json.loads(manifest(REMOTES[1]))
    memory_part, disk = (part_of(full, kind) for kind in ("memory", "disk"))
    full |= {"parent": full["uuid"], "description": "d\u00e9j\u00e0\n", "left_out": ["vdb"]}
    full["parts"] = [memory_part, disk | {"kind": "medium"}]
    full["parts"] += [memory_part | {"kind": kind} for kind in ("ancestor", "remnant")]
    return [*map(manifest, REMOTES), json.dumps(full).encode()]


def part_of(decoded, kind):
    return next(part for part in decoded["parts"] if part["kind"] == kind)


def chunk_maps():
    disk = part_of(json.loads(manifest(REMOTES[1])), "disk")
    entry = stored(REMOTES[1], disk)
    others = b"".join(struct.pack("<Q48x", number) for number in (1, 7))
    return [struct.pack("<Q", 8 << 22) + body for body in (b"", entry, others, entry + others)]


def read_orders():
    """The golden one; with a number whose offset wraps to 0; cut in a number; and too long."""
    golden = (GOLDEN / "v1-read-order").read_bytes()
    return [golden, golden + struct.pack("<Q", 1 << 42), golden[:-3], golden + bytes(8 * 1024)]


def remote_indexes():
    index = json.loads((REMOTES[1] / "halite-index.json").read_bytes())
    (entry,) = index["checkpoints"].values()
    aged = index | {"deleted": [entry], "checkpoints": {"a@b": entry | {"expires_s": 1}}}
    return [
        b"\0".join(
            [text.encode(), name.encode(), (remote / "checkpoints" / REFERENCE).read_bytes()]
        )
        for text in (json.dumps(index), json.dumps(aged), "")
        for name, remote in zip((REFERENCE, "%2Ea%20b@c.json"), REMOTES, strict=True)
    ]


def qcow2(version=3, features=0, backing=b"", data_file=b""):
    """Clusters of 512 bytes: the header, the L1 table, an L2 table, and data."""
    header = struct.pack(">4sIQIIQ", b"QFI\xfb", version, 256, len(backing), 9, 1 << 16)
    header += struct.pack(">4xIQ24xQ8xQIIB7x", 2, 512, features, 1, 4, 112, 1)
    header += struct.pack(">II8x4sI", 1, 5, b"DATA", len(data_file)) + data_file
    l2 = struct.pack(">6Q", 1 << 63 | 1536, 1 << 32 | 2, 1, 0, 1 << 62 | 1536, 0)
    clusters = [header.ljust(256, b"\0") + backing, struct.pack(">Q", 1 << 63 | 1024), l2, b"data"]
    return b"".join(cluster.ljust(512, b"\0") for cluster in clusters)


def qcow2_images():
    return [
        qcow2(version=2, backing=b"base.qcow2"),
        qcow2(features=0x18, backing=b"file:/base"),
        qcow2(features=0x4, backing=b"nbd:base"),
        qcow2(features=0x4, data_file=b"/data"),
    ]


def s3_replies():
    """As fuzz-s3-reply.c takes them: an operation, then its replies."""

    def http(body="", *headers, status=200):
        return "\r\n".join([f"HTTP/1.1 {status} X", *headers, "", body])

    def xml(**elements):
        return "".join(f"<{name}>{text}</{name}>" for name, text in elements.items())

    key, date = "place/objects/key", "Sun, 23 Dec 2012 00:00:00 GMT"
    head = ["Content-Length: 8388609", f"Last-Modified: {date}", "x-amz-storage-class: GLACIER"]
    head.append(f'x-amz-expiration: expiry-date="{date}", rule-id="r"')
    contents = xml(Key=key, Size=1, LastModified="2012-12-23T00:00:00.000Z")
    page = xml(Contents=contents, IsTruncated="true", NextContinuationToken="t")
    uploads = http(xml(ListMultipartUploadsResult=xml(Upload=xml(Key=key, UploadId="u"))))
    parts = http(xml(ListPartsResult=xml(Part=xml(PartNumber=1, ETag="e"), IsTruncated="true")))
    begun = http(xml(InitiateMultipartUploadResult=xml(UploadId="u")))
    sent = [http("", 'ETag: "e"')] * 2 + [http(xml(CompleteMultipartUploadResult=""))]
    rule = xml(Status="Enabled", Filter=xml(Prefix="p"), Transition=xml(StorageClass="GLACIER"))
    missing = http(xml(Error=xml(Code="NoSuchKey")), status=404)
    conversations = [
        ("h", [http("", *head)]),
        ("g", [http("0123456789abcdef")]),
        ("g", [http(xml(Error=xml(Code="AccessDenied")), "x-amz-bucket-region: r", status=403)]),
        ("o", [http("0123", "Content-Range: bytes 1-4/5", status=206)]),
        ("l", [http(xml(ListBucketResult=page)), http(xml(ListBucketResult=""))]),
        ("p", [http(" " + xml(Error=xml(Code="SlowDown")))]),
        ("m", [missing, uploads, parts, missing, *sent]),
        ("m", [http("", *head), missing, begun, *sent]),
        ("d", [missing]),
        ("u", [uploads, http(status=204)]),
        ("a", [http(xml(LifecycleConfiguration=xml(Rule=rule)))]),
        ("r", [http(xml(CopyObjectResult=""))]),
    ]
    return [(operation + "\0".join(replies)).encode() for operation, replies in conversations]


def packets():
    """Each frame comes to a parked guest's stand-in, and then in every other mode and direction."""
    guest, client, v6 = "525400000001", "020000000009", "fd" + "00" * 14

    def ipv4(protocol, payload):
        return f"0800 45000000 00000000 40{protocol}0000 0a000001 0a000002 {payload}"

    def ipv6(protocol, payload):
        return f"86dd 60000000 0000{protocol}ff {v6}01 {v6}02 {payload}"

    def step(code, frame):
        data = bytes.fromhex(frame)
        return bytes([code]) + len(data).to_bytes(2, "big") + data

    syn = "c0000050 00000000 00000000 50020000 00000000"
    dhcp = "00430044 00000000 02010600 00000001" + "00" * 228 + "63825363 350105 00 330400000e10 ff"
    bodies = [
        f"0806 0001080006040001 {client} 0a000001 000000000000 0a000002",
        "8100 0005" + ipv4("06", syn),
        ipv4("01", "0800000000000000"),
        ipv4("11", dhcp),
        ipv6("3a", f"8700000000000000 {v6}02"),
        ipv6("00", f"3a00050200000100 8200000000000000 {v6}00"),
        ipv6("2c", "0600000100000000" + syn),
    ]
    return [
        b"".join(step(code, guest + client + body) for code in (0x22, 3, 4, 5))
        + b"".join(step(code, client + guest + body) for code in (0x10, 0x11, 0x15))
        for body in bodies
    ]


def main(halite, directory):
    directory.mkdir(parents=True, exist_ok=True)
    seeds = {
        "catalogue": [(GOLDEN / "v1-catalogue.json").read_bytes()],
        "chunk-map": chunk_maps(),
        "image": images(halite, directory),
        "libvirt-header": [qs.libvirt_header(), qs.libvirt_header(b"<a/>", b"<cookie/>", 6)],
        "manifest": manifests(),
        "packet": packets(),
        "pagewalk": walks(),
        "protocol": messages(),
        "qcow2": qcow2_images(),
        "qemu-stream": streams(),
        "read-order": read_orders(),
        "remote-index": remote_indexes(),
        "s3-reply": s3_replies(),
        "trace-file": [TRACE, b"\xef\xbb\xbfhalite-trace 1\r\n\r\na%20%23%FF\t0X1000 4095"],
    }
    for target, inputs in seeds.items():
        (directory / target).mkdir(exist_ok=True)
        for number, data in enumerate(inputs):
            (directory / target / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
