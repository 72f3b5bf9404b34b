/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A pushed checkpoint's memory, given to a guest from where it is. */
#ifndef HALITE_OPS_TRANSFER_REMOTE_MEMORY_H
#define HALITE_OPS_TRANSFER_REMOTE_MEMORY_H

#include "halite/ops/transfer/location.h"
#include "halite/remote/remote-image.h"
#include "halite/virt/connection.h"

struct remote_memory {
    struct location *location; /* These two are borrowed. */
    const struct halite_manifest *manifest;
    struct halite_cache cache;
    struct halite_lock *lease;    /* NULL where hosts may only read. */
    int fetch_job;                /* Or -1. */
    struct halite_reader *reader; /* Once it is loaded. */
};

/* Whether a fetcher can serve it, and that is worth doing. */
bool remote_memory_can_be_served(const struct location *location,
                                 const struct halite_manifest *manifest);

/* Until it is freed, a lease keeps deletes from removing it. */
struct remote_memory *remote_memory_open(struct location *location,
                                         const struct halite_manifest *manifest,
                                         struct halite_error *err);
void remote_memory_free(struct remote_memory *memory);
DEFINE_AUTO(remote_memory)

/*
 * The fetcher starts to fill the cache at once. Until `fetch_job` is closed, it waits for QEMUs of
 * these `domains` to restore the index-only image. It then serves them until their restores are
 * over. Unless `shared_fd` is -1, it is of that image, whose template it serves too.
 */
bool remote_memory_start_fetcher(struct remote_memory *memory, virConnect *connection,
                                 const GPtrArray *domains, int shared_fd, struct halite_error *err);

/* Reads its index. */
bool remote_memory_load(struct remote_memory *memory, struct halite_error *err);

struct recover_request {
    const char *uri, *key_file; /* Or NULL. */
    const char *domain;
    bool is_pid;      /* `domain` is QEMU's process id. */
    const char *copy; /* A file or a URL. */
};

/* Gives a guest the rest of its memory from another copy. Returns QEMU's process id, or 0. */
pid_t recover_restore(const struct recover_request *request, struct halite_error *err);

#endif
