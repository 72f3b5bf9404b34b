# SPDX-License-Identifier: LGPL-2.1-or-later
"""A driver for a virtio-blk device, which works it from outside through qtest.

So a test can aim the device at memory that nothing else has touched, in a guest with no drivers.
"""

import struct
import time

from workloads import host
from workloads.channel import Channel

SLOT, BAR = 9, 0xE0000000
FEATURE_WORD, FEATURES, STATUS, QUEUE_ENABLE, QUEUE_RINGS, NOTIFY = 8, 12, 20, 28, 32, 0x3000
RING = 0x40000  # Conventional memory, which the bare-metal guest leaves alone.
QUEUE_SIZE = 128
AVAIL, USED, HEADERS = RING + 16 * QUEUE_SIZE, RING + 0x1000, RING + 0x2000
READ, WRITE = 0, 1


def qtest_args(vm):
    path = vm.directory / "qtest"
    return ["-qtest", f"unix:{path},server=on,wait=off", "-qtest-log", "none"]


class BlockDriver:
    def __init__(self, vm):
        self._channel = Channel.connect(vm.directory / "qtest")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._channel.close()

    def _ask(self, command):
        self._channel.send(command)
        verdict, _, value = self._channel.receive(time.monotonic() + host.TIMEOUT_S).partition(" ")
        assert verdict == "OK", value
        return value and int(value, 16)

    def _store(self, address, layout, *values):
        data = struct.pack(layout, *values)
        self._ask(f"write {address} {len(data)} 0x{data.hex()}")

    def set_up(self):
        for register, value in ((0x20, BAR), (0x24, 0), (0x04, 0x6)):  # Its registers; DMA.
            self._ask(f"outl 0xcf8 {1 << 31 | SLOT << 11 | register}")
            self._ask(f"outl 0xcfc {value}")
        self._ask(f"memset {RING} {0x3000} 0")
        self._ask(f"writew {AVAIL} 1")  # No interrupts, which the guest would not expect.
        for width, register, value in (
            ("b", STATUS, 3),
            ("l", FEATURE_WORD, 1),
            ("l", FEATURES, 1),  # VIRTIO_F_VERSION_1
            ("b", STATUS, 11),
            ("l", QUEUE_RINGS, RING),
            ("l", QUEUE_RINGS + 8, AVAIL),
            ("l", QUEUE_RINGS + 16, USED),
            ("w", QUEUE_ENABLE, 1),
            ("b", STATUS, 15),
        ):
            self._ask(f"write{width} {BAR + register} {value}")

    def submit(self, kind, offset, address, length):
        """Up to 32 may be outstanding."""
        count = self._ask(f"readw {AVAIL + 2}")
        head, header = 4 * (count % 32), HEADERS + 32 * (count % 32)
        self._store(header, "<IIQB", kind, 0, offset // 512, 0xFF)
        chain = [(header, 16, 1), (address, length, 3 if kind == READ else 1), (header + 16, 1, 2)]
        for index, descriptor in enumerate(chain, head):
            self._store(RING + 16 * index, "<QIHH", *descriptor, index + 1)
        self._store(AVAIL + 4 + 2 * (count % QUEUE_SIZE), "<H", head)
        self._ask(f"writew {AVAIL + 2} {count + 1}")
        self._ask(f"writew {BAR + NOTIFY} 0")

    def outstanding(self):
        return self._ask(f"readw {AVAIL + 2}") - self._ask(f"readw {USED + 2}")

    def do(self, *request):
        self.submit(*request)
        host.wait_for(lambda: not self.outstanding(), "the disk", 20)
        last = self._ask(f"readw {AVAIL + 2}") - 1
        assert self._ask(f"readb {HEADERS + 32 * (last % 32) + 16}") == 0
