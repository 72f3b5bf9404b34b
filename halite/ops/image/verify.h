/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Reads every byte of an image or a checkpoint, here or at a remote. */
#ifndef HALITE_OPS_IMAGE_VERIFY_H
#define HALITE_OPS_IMAGE_VERIFY_H

#include "halite/text/json.h"

struct verify_request {
    const char *uri, *key_file;
    bool skips_disks;

    /* For a URL. */
    const char *domain;     /* Only its checkpoints; or NULL. */
    uint32_t share_percent; /* Only so much, from where the last run ended; or 0. */
};

/*
 * Appends to the array a result for each image or checkpoint that the operand means, as
 * halite-verify(1) describes. Each failure is also a note, as soon as it is found.
 */
void verify_run(const struct verify_request *request, const char *operand, json_object *results);

#endif
