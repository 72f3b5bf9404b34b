/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Reads a QEMU stream. */
#ifndef HALITE_STREAM_READ_H
#define HALITE_STREAM_READ_H

#include "halite/convert/guest.h"

/*
 * Fills in an empty guest from the stream that runs from `base` to the end of the file. Its pages
 * stay where they are.
 */
bool halite_qemu_stream_read(int fd, uint64_t base, struct halite_guest *guest,
                             halite_progress_fn *progress, struct halite_error *err);

#endif
