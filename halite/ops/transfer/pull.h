/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Brings one checkpoint from a remote into the catalogue. */
#ifndef HALITE_OPS_TRANSFER_PULL_H
#define HALITE_OPS_TRANSFER_PULL_H

#include "halite/ops/history/history.h"
#include "halite/ops/history/request.h"
#include "halite/read/reader.h"
#include "halite/remote/references.h"

struct pull_request {
    struct halite_transfer *transfer;
    char *disk_dir; /* Absolute, or NULL. */
    bool trusts_definition;
    const struct halite_reader *remote_image; /* Unless NULL, memory stays where this reads it. */
    GPtrArray *notes;                         /* Gets lines for the user. */
};

/* Clear it even on failure. */
bool pull_request_init(struct pull_request *pull, const struct domain_request *request,
                       struct halite_transfer *transfer, struct halite_error *err);
void pull_request_clear(struct pull_request *pull);

/*
 * Fetches what `h`, which is open for a change, lacks of the checkpoint with this id, and sets
 * h->checkpoint. If that is new, the manifest gives its record to the catalogue.
 */
bool pull_checkpoint(const struct pull_request *request, struct history *h,
                     struct halite_manifest *manifest, const char *id, struct halite_error *err);

#endif
