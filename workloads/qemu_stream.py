# SPDX-License-Identifier: LGPL-2.1-or-later
"""Builds QEMU streams and libvirt save files that no program would write: tiny, huge or wrong."""

import json
import struct
from collections.abc import Mapping, Sequence

PAGE = 4096
START, PART, END, FULL = 1, 2, 3, 4
ZERO, BLOCK_TABLE, DATA, END_OF_SECTION, SAME_BLOCK = 0x02, 0x04, 0x08, 0x10, 0x20
RAM_SECTION = 2


def name(text: str | bytes) -> bytes:
    raw = text.encode() if isinstance(text, str) else text
    return bytes([len(raw)]) + raw


def word(value: int) -> bytes:
    return struct.pack(">Q", value)


def head(machine: bytes = b"pc-i440fx-7.2", capabilities: Sequence[str] = ()) -> bytes:
    data = b"QEVM" + struct.pack(">IBI", 3, 7, len(machine)) + machine
    if capabilities:
        data += b"\5" + name("configuration/capabilities")
        data += struct.pack(">II", 1, len(capabilities)) + b"".join(map(name, capabilities))
    return data


def opening(kind: int, number: int = RAM_SECTION, device: str = "ram", version: int = 4) -> bytes:
    data = struct.pack(">BI", kind, number)
    return data + name(device) + struct.pack(">II", 0, version) if kind in (START, FULL) else data


def footer(number: int = RAM_SECTION) -> bytes:
    return struct.pack(">BI", 0x7E, number)


def ram_section(kind: int, records: bytes) -> bytes:
    return opening(kind) + records + word(END_OF_SECTION) + footer()


def block_table(sizes: Mapping[bytes, int]) -> bytes:
    entries = b"".join(name(block) + word(size) for block, size in sizes.items())
    return ram_section(START, word(sum(sizes.values()) | BLOCK_TABLE) + entries)


def page(offset: int, data: bytes | None, block: bytes | None = None) -> bytes:
    """One record: None is a zero page, and no block means the last one's."""
    flags = (DATA if data else ZERO) | (0 if block else SAME_BLOCK)
    return word(offset | flags) + (name(block) if block else b"") + (data or b"\0")


def pages(block: bytes, memory: bytes) -> bytes:
    records = []
    for offset in range(0, len(memory), PAGE):
        data = memory[offset : offset + PAGE]
        records.append(page(offset, data if any(data) else None, None if offset else block))
    return b"".join(records)


def devices(cr3: int = 0, extra: bytes = b"") -> bytes:
    """A timer, a vCPU in long mode and a clock, then the end marker and the description."""
    registers = {"env.cr[0]": 1 << 31, "env.cr[3]": cr3, "env.cr[4]": 1 << 5, "env.efer": 1 << 10}
    fields = [{"name": "env.regs", "array_len": 2, "size": 8}]
    fields += [{"name": register, "size": 8} for register in registers]
    state = {
        "timer": extra,
        "cpu": bytes(16) + b"".join(map(word, registers.values())),
        "mc146818rtc": bytes(128),
    }
    data = b"".join(
        opening(FULL, number, device, 1) + contents + footer(number)
        for number, (device, contents) in enumerate(state.items(), RAM_SECTION + 1)
    )
    text = json.dumps({"devices": [{"name": "cpu", "instance_id": 0, "fields": fields}]}).encode()
    return data + struct.pack(">BBI", 0, 6, len(text)) + text


def stream(blocks: Mapping[bytes, bytes], cr3: int = 0) -> bytes:
    table = block_table({block: len(memory) for block, memory in blocks.items()})
    records = b"".join(pages(block, memory) for block, memory in blocks.items())
    return head() + table + ram_section(END, records) + devices(cr3)


def mapped_stream(memory: bytes, prefix: bytes = b"") -> bytes:
    """A mapped-ram file, whose offsets count the prefix."""
    data = prefix + head(capabilities=["mapped-ram"]) + opening(START)
    data += word(len(memory) | BLOCK_TABLE) + name("pc.ram") + word(len(memory))
    count = len(memory) // PAGE
    bits = sum(any(memory[i * PAGE : (i + 1) * PAGE]) << i for i in range(count))
    bitmap = bits.to_bytes((count + 63) // 64 * 8, "little")
    at = len(data) + 28
    data += struct.pack(">IQQQ", 1, PAGE, at, at + len(bitmap)) + bitmap + memory
    return data + word(END_OF_SECTION) + footer() + ram_section(END, b"") + devices()


def libvirt_header(xml: bytes = b"<domain/>", cookie: bytes = b"", save_format: int = 0) -> bytes:
    data = xml + b"\0" + cookie + bytes(16)
    fields = (2, len(data), 1, save_format, len(xml) + 1 if cookie else 0)
    return b"LibvirtQemudSave" + struct.pack("<5I56x", *fields) + data
