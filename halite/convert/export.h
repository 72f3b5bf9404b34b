/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Writes a guest: as an image, as a stock QEMU stream, or as raw guest-physical memory. */
#ifndef HALITE_EXPORT_H
#define HALITE_EXPORT_H

#include "halite/convert/guest.h"
#include "halite/write/pack.h"

/* Appends a Halite image. */
bool halite_guest_write_image(const struct halite_guest *guest, int fd,
                              const struct halite_pack_options *options, struct halite_error *err);

/* Appends a stream for stock QEMU. */
bool halite_guest_write_stream(const struct halite_guest *guest, int fd, struct halite_error *err);

/* Writes guest-physical memory. With `is_new_file`, zeros become holes. */
bool halite_guest_write_raw(const struct halite_guest *guest, int fd, bool is_new_file,
                            struct halite_error *err);

#endif
