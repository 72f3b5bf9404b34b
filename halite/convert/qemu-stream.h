/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * QEMU's migration stream, as QEMU 7.2 to 10.0 write it to a file: a magic number, a configuration
 * section, RAM in any number of sections, a section for each device, an end marker, and JSON that
 * describes the device sections. Integers are big-endian.
 */
#ifndef HALITE_QEMU_STREAM_H
#define HALITE_QEMU_STREAM_H

#include <endian.h>
#include <stdint.h>
#include <string.h>

enum {
    QEMU_MAGIC = 0x5145564d,
    QEMU_VERSION = 3,
    QEMU_RAM_VERSION = 4,
};

enum qemu_section {
    QEMU_END_OF_STATE = 0x00,
    QEMU_SECTION_START = 0x01,
    QEMU_SECTION_PART = 0x02,
    QEMU_SECTION_END = 0x03,
    QEMU_SECTION_FULL = 0x04,
    QEMU_SUBSECTION = 0x05,
    QEMU_DESCRIPTION = 0x06,
    QEMU_CONFIGURATION = 0x07,
    QEMU_COMMAND = 0x08,
    QEMU_SECTION_FOOTER = 0x7e,
};

/* In the low bits of the word that starts each record of a RAM section. */
enum qemu_ram_flag {
    QEMU_RAM_ZERO = 0x002,
    QEMU_RAM_BLOCK_TABLE = 0x004,
    QEMU_RAM_PAGE = 0x008,
    QEMU_RAM_END = 0x010,
    QEMU_RAM_SAME_BLOCK = 0x020,
    QEMU_RAM_XBZRLE = 0x040,
    QEMU_RAM_RDMA = 0x080,
    QEMU_RAM_COMPRESSED = 0x100,
    QEMU_RAM_MULTIFD = 0x200,
};

/* An integer of 1 to 8 bytes. */
static inline uint64_t load_be(const uint8_t *at, size_t length)
{
    uint64_t value = 0;

    memcpy((uint8_t *)&value + sizeof(value) - length, at, length);
    return be64toh(value);
}

static inline void store_be(uint8_t *at, uint64_t value, size_t length)
{
    value = htobe64(value);
    memcpy(at, (uint8_t *)&value + sizeof(value) - length, length);
}

#endif
