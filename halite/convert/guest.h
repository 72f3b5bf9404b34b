/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A saved guest on its way from one format to another. Its memory stays in a file. */
#ifndef HALITE_GUEST_H
#define HALITE_GUEST_H

#include "halite/convert/page-store.h"
#include "halite/convert/saved-file.h"
#include "halite/write/pack.h"

struct halite_guest {
    struct halite_machine *machine;
    struct halite_page_store *store;
    struct halite_trace trace;
};

/* The result does not depend on `file`. */
struct halite_guest *halite_guest_read(const struct halite_saved_file *file,
                                       halite_progress_fn *progress, struct halite_error *err);
void halite_guest_free(struct halite_guest *guest);

/* Appends a Halite image. */
bool halite_guest_write_image(const struct halite_guest *guest, int fd,
                              const struct halite_pack_options *options,
                              halite_progress_fn *progress, struct halite_error *err);

/* Appends a stream for stock QEMU. */
bool halite_guest_write_stream(const struct halite_guest *guest, int fd,
                               halite_progress_fn *progress, struct halite_error *err);

/* Writes guest-physical memory. With `is_new_file`, zeros become holes. */
bool halite_guest_write_raw(const struct halite_guest *guest, int fd, bool is_new_file,
                            halite_progress_fn *progress, struct halite_error *err);

#endif
