/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The files of a disk that is being fetched. Its lowest layer, the base, is a raw file that fills.
 * On that lies the stub, an empty qcow2 image with a feature that only Halite's QEMU knows, so that
 * nothing reads the base before it is complete. docs/internals/lazy-disks.md has the format.
 */
#ifndef HALITE_DISK_STUB_H
#define HALITE_DISK_STUB_H

#include "halite/disk/model.h"

#define HALITE_STUB_SOCKETS "/run/halite-disks"

/* What follows the disk's data in a base that is incomplete. */
enum {
    HALITE_TRAILER_AT_VERSION = 0,
    HALITE_TRAILER_AT_COUNT = 8,
    HALITE_TRAILER_AT_FAILURE = 16,
    HALITE_TRAILER_AT_FLAGS = 512, /* One byte for each chunk, and then their map. */
};

struct halite_trailer {
    uint64_t chunk_count, present_count;
    bool has_map;
    char failure[HALITE_TRAILER_AT_FLAGS - HALITE_TRAILER_AT_FAILURE]; /* Of the fetch, or "". */
};

/* `flags`, unless it is NULL, gets `chunk_count` bytes for g_free(). */
bool halite_trailer_read(int base_fd, uint64_t disk_bytes, struct halite_trailer *trailer,
                         uint8_t **flags, struct halite_error *err);
void halite_trailer_set_failure(int base_fd, uint64_t disk_bytes, const char *text);

char *halite_stub_base(const char *stub);

/* Makes the base, and then the stub. */
bool halite_stub_create(const char *stub, uint64_t disk_bytes, uint64_t chunk_count,
                        struct halite_error *err);

/* Where QEMU asks for the data. NULL unless it is a stub whose base is incomplete. */
char *halite_stub_socket(const char *stub);
/* Fails unless it is such a stub. */
bool halite_stub_query(const char *stub, struct halite_trailer *trailer, struct halite_error *err);

/* Whether all of the disk is in the base. */
bool halite_base_is_filled(int base_fd, uint64_t disk_bytes);
/* Then this makes ordinary layers of the two. It can be repeated after a crash. */
bool halite_stub_finish(const char *stub, int base_fd, uint64_t disk_bytes,
                        struct halite_error *err);

/* The stub of a whole chain of struct halite_layer, if its base is incomplete; or NULL. */
const char *halite_chain_find_stub(const GPtrArray *layers);
/* Waits until there is none. Fails only if it is interrupted. */
bool halite_chain_await(const GPtrArray *layers, struct halite_error *err);
/* The same, for as long as `find` sets *found, which is NULL, to a path for g_free(). */
typedef bool halite_stub_finder(const void *opaque, char **found, struct halite_error *err);
bool halite_stub_await(halite_stub_finder *find, const void *opaque, struct halite_error *err);
/* Stamps its layers. An incomplete base gets the stamp that it will have. */
void halite_chain_stamp(const GPtrArray *layers);

#endif
