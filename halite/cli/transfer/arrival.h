/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Brings one checkpoint from a remote into the catalogue. */
#ifndef HALITE_TRANSFER_ARRIVAL_H
#define HALITE_TRANSFER_ARRIVAL_H

#include "halite/cli/history/subject.h"
#include "halite/store/transfer/references.h"

struct arrival_request {
    struct halite_transfer *transfer;
    const char *disk_dir; /* Absolute, or NULL. */
    bool trusts_definition;
    GPtrArray *notes; /* Gets lines for the user. */
};

/*
 * `h` is open for a change, and lacks the checkpoint. The manifest gives its record to the
 * catalogue. After a failure, tidying the catalogue removes all that was made for it.
 */
bool arrive(const struct arrival_request *request, struct history *h,
            struct halite_manifest *manifest, struct halite_error *err);

#endif
