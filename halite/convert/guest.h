/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A saved guest on its way from one format to another. Its memory stays in a file. */
#ifndef HALITE_GUEST_H
#define HALITE_GUEST_H

#include "halite/base/util.h"
#include "halite/convert/page-store.h"
#include "halite/guest/trace.h"
#include "halite/read/load.h"
#include "halite/write/pack.h"

struct halite_guest {
    struct halite_machine *machine;
    struct halite_page_store *store;
    struct halite_trace trace;
};

static inline void halite_guest_free(struct halite_guest *guest)
{
    if (guest) {
        halite_machine_free(guest->machine);
        halite_page_store_free(guest->store);
        halite_trace_clear(&guest->trace);
        free(guest);
    }
}
DEFINE_AUTO(halite_guest)

/* The stream runs from `base` to the end of the file, where its pages stay. `fd` is duplicated. */
struct halite_guest *halite_guest_read_stream(int fd, uint64_t base, struct halite_error *err);

/* `total_bytes` is what the loader will read, for progress. */
struct halite_guest *halite_guest_read_image(struct halite_loader *loader, uint64_t total_bytes,
                                             struct halite_error *err);

/* Appends a Halite image. */
bool halite_guest_write_image(const struct halite_guest *guest, int fd,
                              const struct halite_pack_options *options, struct halite_error *err);

/* Appends a stream for stock QEMU. */
bool halite_guest_write_stream(const struct halite_guest *guest, int fd, struct halite_error *err);

/* Writes guest-physical memory. With `is_new_file`, zeros become holes. */
bool halite_guest_write_raw(const struct halite_guest *guest, int fd, bool is_new_file,
                            struct halite_error *err);

#endif
