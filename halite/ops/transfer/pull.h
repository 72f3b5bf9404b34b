/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Brings checkpoints from a remote into the catalogue. */
#ifndef HALITE_OPS_TRANSFER_PULL_H
#define HALITE_OPS_TRANSFER_PULL_H

#include "halite/ops/history/history.h"
#include "halite/ops/transfer/location.h"
#include "halite/read/reader.h"

/* Of every command that pulls. */
struct pull_options {
    const char *key_file, *disk_dir; /* Or NULL. */
    bool trust_definition;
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

/* Pulls the one that `url` names. Returns its catalogue, open for a change, with it selected. */
struct history *pull_one(const char *uri, const char *url, const struct pull_options *options,
                         struct halite_error *err);

/* The steps of that, for a restore. */
struct puller {
    struct location *location;
    virConnect *connection;
    char *disk_dir; /* Absolute, or NULL. */
    bool trusts_definition;
    GPtrArray *notes; /* Lines for the user. */

    /* Of the selected checkpoint. The manifest's record of it moves to the catalogue. */
    struct halite_manifest *manifest;
    char *id, *full_name;
    struct history *history;
};

/* Selects the checkpoint that `url` names. */
struct puller *puller_open(const char *uri, const char *url, const struct pull_options *options,
                           struct halite_error *err);
/* Whether the catalogue has it, with its memory. */
bool puller_is_local(const struct puller *puller);
/* Sets history->checkpoint. Unless `remote_image` is NULL, memory stays where that reads it. */
bool puller_fetch(struct puller *puller, const struct halite_reader *remote_image,
                  struct halite_error *err);
void puller_free(struct puller *puller);
DEFINE_AUTO(puller)

#endif
