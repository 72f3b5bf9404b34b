/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Brings one checkpoint from a remote into the catalogue. */
#ifndef HALITE_TRANSFER_ARRIVAL_H
#define HALITE_TRANSFER_ARRIVAL_H

#include "halite/cli/domain/options.h"
#include "halite/cli/history/subject.h"
#include "halite/read/reader.h"
#include "halite/store/transfer/references.h"

struct arrival_request {
    struct halite_transfer *transfer;
    char *disk_dir; /* Absolute, or NULL. */
    bool trusts_definition;
    const struct halite_reader *remote_image; /* Unless NULL, memory stays where this reads it. */
    GPtrArray *notes;                         /* Gets lines for the user. */
};

/* Clear it even on failure. */
bool arrival_request_init(struct arrival_request *arrival, const struct domain_request *request,
                          struct halite_transfer *transfer, struct halite_error *err);
void arrival_request_clear(struct arrival_request *arrival);

/*
 * Fetches what `h`, which is open for a change, lacks of the checkpoint with this id, and sets
 * h->checkpoint. If that is new, the manifest gives its record to the catalogue.
 */
bool arrive(const struct arrival_request *request, struct history *h,
            struct halite_manifest *manifest, const char *id, struct halite_error *err);

#endif
