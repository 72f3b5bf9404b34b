/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The fixed part of the header of a libvirt save file. The domain's XML and a cookie follow it, and
 * then QEMU's bytes. It is in the host's byte order, which for x86 guests is little-endian.
 */
#ifndef HALITE_LIBVIRT_HEADER_H
#define HALITE_LIBVIRT_HEADER_H

#include "halite/base/bytes.h"

#define HALITE_LIBVIRT_MAGIC_BYTES 16
#define HALITE_LIBVIRT_FIXED_BYTES 92
#define HALITE_LIBVIRT_RESERVED_BYTES 56

enum {
    HALITE_LIBVIRT_AT_VERSION = 16,
    HALITE_LIBVIRT_AT_DATA_BYTES = 20, /* XML, cookie and padding. */
    HALITE_LIBVIRT_AT_WAS_RUNNING = 24,
    HALITE_LIBVIRT_AT_FORMAT = 28,
    HALITE_LIBVIRT_AT_COOKIE_OFFSET = 32,
    HALITE_LIBVIRT_AT_RESERVED = 36,
};

static inline uint64_t
halite_libvirt_image_offset(const uint8_t header[static HALITE_LIBVIRT_FIXED_BYTES])
{
    return HALITE_LIBVIRT_FIXED_BYTES + (uint64_t)load_le32(header + HALITE_LIBVIRT_AT_DATA_BYTES);
}

#endif
