/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* When a checkpoint of a domain last reached a remote. The record goes with the catalogue. */
#ifndef HALITE_CATALOGUE_LAST_PUSH_H
#define HALITE_CATALOGUE_LAST_PUSH_H

#include "halite/catalogue/entries.h"

#define HALITE_LAST_PUSH_FILE "last-push.json"

struct last_push {
    char *url, *name;
    uint64_t pushed_us;
};

/* NULL if there has been none. It needs no lock. */
struct last_push *last_push_read(const struct halite_catalogue *catalogue);
void last_push_free(struct last_push *push);
DEFINE_AUTO(last_push)

/* As of now. The catalogue must be open with HALITE_READ, at least. */
bool last_push_record(const struct halite_catalogue *catalogue, const char *url, const char *name,
                      struct halite_error *err);

#endif
