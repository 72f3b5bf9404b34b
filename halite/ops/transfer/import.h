/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Fetches the parts of one checkpoint that the catalogue lacks, and enters it there. */
#ifndef HALITE_OPS_TRANSFER_IMPORT_H
#define HALITE_OPS_TRANSFER_IMPORT_H

#include "halite/ops/history/history.h"
#include "halite/ops/transfer/remote-memory.h"

/* Whether a guest starts before its disks have arrived. */
enum pull_disks {
    DISKS_AUTO,
    DISKS_LAZY, /* Wherever that is possible, even without a hold. */
    DISKS_PULL,
};

struct import_request {
    struct location *location;
    const struct halite_manifest *manifest;
    struct history *history;
    const char *id, *name;        /* For the checkpoint in the catalogue. */
    struct remote_memory *memory; /* Unless NULL, it is loaded, and stays in the remote. */
    const char *disk_dir;         /* Absolute, or NULL. */
    bool trusts_definition;
    enum pull_disks disks;
    GPtrArray *notes; /* Gains lines for the user. */
};

/* That of a second copy, which is made where the first is damaged; for g_free(). */
#define second_copy_id(first_id) uuid_of_text(first_id)

/* After a failure, the caller reloads the catalogue and removes the files that it claims. */
bool import_checkpoint(const struct import_request *request, struct halite_error *err);

#endif
