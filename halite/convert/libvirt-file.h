/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What libvirt puts before QEMU's bytes in a save file: a header, the domain's XML and a cookie. */
#ifndef HALITE_LIBVIRT_FILE_H
#define HALITE_LIBVIRT_FILE_H

#include "halite/base/io.h"
#include "halite/format/libvirt-header.h"

#define HALITE_LIBVIRT_MAX_DATA_BYTES (UINT32_C(16) << 20) /* XML, cookie and padding. */

/* libvirt's save_image_format, with its numbers. */
enum halite_libvirt_format {
    HALITE_LIBVIRT_RAW,
    HALITE_LIBVIRT_GZIP,
    HALITE_LIBVIRT_BZIP2,
    HALITE_LIBVIRT_XZ,
    HALITE_LIBVIRT_LZOP,
    HALITE_LIBVIRT_ZSTD,
    HALITE_LIBVIRT_SPARSE,
};

const char *halite_libvirt_format_name(enum halite_libvirt_format format);

/* To write a new file, fill in the first four fields and leave the rest zero. */
struct halite_libvirt_header {
    bool was_running;
    enum halite_libvirt_format format;
    char *xml;
    char *cookie; /* Or NULL. */
    /* The least room to give the XML and cookie; 0 leaves 64 KiB spare for edits, like libvirt. */
    uint32_t data_bytes;
    uint8_t reserved[HALITE_LIBVIRT_RESERVED_BYTES];
};

/* Whether a file that starts with these bytes is libvirt's, finished or not. */
bool halite_libvirt_has_magic(const uint8_t *bytes, size_t length);

/* Reads exactly as far as the payload, starting with the magic. Refuses an unfinished file. */
struct halite_libvirt_header *halite_libvirt_header_read(const struct halite_input *input,
                                                         struct halite_error *err);
/* The same, but takes an unfinished file too. */
struct halite_libvirt_header *halite_libvirt_header_read_any(const struct halite_input *input,
                                                             struct halite_error *err);
/* For their results, strings included. */
void halite_libvirt_header_free(struct halite_libvirt_header *header);
DEFINE_AUTO(halite_libvirt_header)

/* Writes everything before the payload, marked as finished. */
bool halite_libvirt_header_write(int fd, const struct halite_libvirt_header *header,
                                 struct halite_error *err);

/* Where the payload starts, in the file that the header was read from or is written to. */
uint64_t halite_libvirt_payload_offset(const struct halite_libvirt_header *header);

#endif
