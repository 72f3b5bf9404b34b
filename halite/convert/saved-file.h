/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Finds the saved guest in a file, by content: looks behind libvirt's header, undoes compression,
 * and copies what cannot be read in place to a temporary file.
 */
#ifndef HALITE_SAVED_FILE_H
#define HALITE_SAVED_FILE_H

#include "halite/convert/libvirt-file.h"

enum halite_content {
    HALITE_CONTENT_IMAGE,
    HALITE_CONTENT_QEMU_STREAM,
};

struct halite_saved_file {
    struct halite_libvirt_header *libvirt; /* Or NULL. */
    const char *compressor;                /* Such as "xz", or NULL. */
    enum halite_content content;
    int fd;        /* Can be read at any offset. */
    uint64_t base; /* The content runs from here to the end. */
};

/* Reads from the position of `fd`, which may be a pipe and is borrowed for the call. */
struct halite_saved_file *halite_saved_file_open(int fd, struct halite_error *err);
void halite_saved_file_free(struct halite_saved_file *file);
DEFINE_AUTO(halite_saved_file)

#endif
