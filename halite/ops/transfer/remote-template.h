/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A pushed checkpoint that new domains are started from, while its memory may stay in the bucket.
 */
#ifndef HALITE_OPS_TRANSFER_REMOTE_TEMPLATE_H
#define HALITE_OPS_TRANSFER_REMOTE_TEMPLATE_H

#include "halite/catalogue/image-file.h"
#include "halite/ops/transfer/pull.h"
#include "halite/ops/transfer/remote-memory.h"

struct remote_template {
    struct puller *puller;
    struct remote_memory *memory;
    struct image_file image; /* Its reader reads the bucket. */
};

/*
 * Pulls the checkpoint that `url` names. Returns its catalogue, open for a change, with it
 * selected. Sets *remote only if that has an index-only image.
 */
struct history *remote_template_pull(const char *uri, const char *url,
                                     const struct pull_options *options, bool pulls_memory,
                                     struct remote_template **remote, struct halite_error *err);

void remote_template_free(struct remote_template *remote);
DEFINE_AUTO(remote_template)

#endif
