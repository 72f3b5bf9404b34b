/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Brings checkpoints from a remote into the catalogue. */
#ifndef HALITE_OPS_TRANSFER_PULL_H
#define HALITE_OPS_TRANSFER_PULL_H

#include "halite/ops/transfer/import.h"

/* Of every command that pulls. */
struct pull_options {
    const char *key_file, *disk_dir; /* Or NULL. */
    bool trust_definition;
    uint32_t disks; /* An enum pull_disks. */
};

struct pull_result {
    const struct history *history; /* With the checkpoint. */
    bool is_new;
    uint64_t fetched_bytes;
    const GPtrArray *notes;
};

struct pull_request {
    const char *uri, *url;
    const char *only; /* DOMAIN, DOMAIN@NAME or NULL. */
    struct pull_options options;
    void (*pulled)(const struct pull_result *result); /* As each arrives, which may take hours. */
};

/* One that fails gets a note, and does not stop the others. */
bool pull_checkpoints(const struct pull_request *request, struct halite_error *err);

/* The steps of that, for a restore or a clone. */
struct puller {
    struct location *location;
    virConnect *connection;
    char *disk_dir; /* Absolute, or NULL. */
    bool trusts_definition, starts_guest;
    enum pull_disks disks;
    GPtrArray *notes; /* Lines for the user. */

    /* Of the selected checkpoint. */
    struct halite_manifest *manifest;
    char *full_name;
    char *id, *name; /* In the catalogue: others than the remote's, if it has a damaged copy. */
    struct history *history;
};

/* Selects the checkpoint that `url` names. */
struct puller *puller_open(const char *uri, const char *url, const struct pull_options *options,
                           struct halite_error *err);
/* Whether the catalogue has it, with its memory. */
bool puller_is_local(const struct puller *puller);
/* Sets history->checkpoint. Unless `memory` is NULL, that is loaded, and stays in the remote. */
bool puller_fetch(struct puller *puller, struct remote_memory *memory, struct halite_error *err);
void puller_free(struct puller *puller);
DEFINE_AUTO(puller)

#endif
