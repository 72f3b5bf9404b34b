/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The way in: reads the guest of a QEMU stream or of an image. */
#ifndef HALITE_IMPORT_H
#define HALITE_IMPORT_H

#include "halite/convert/guest.h"
#include "halite/read/load.h"

/* The stream runs from `base` to the end of the file, where its pages stay. `fd` is duplicated. */
struct halite_guest *halite_guest_read_stream(int fd, uint64_t base, struct halite_error *err);

/* `total_bytes` is what the loader will read, for progress. */
struct halite_guest *halite_guest_read_image(struct halite_loader *loader, uint64_t total_bytes,
                                             struct halite_error *err);

#endif
