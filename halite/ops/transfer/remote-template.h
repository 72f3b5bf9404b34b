/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A pushed checkpoint that new domains are started from, while its memory may stay in the bucket.
 */
#ifndef HALITE_OPS_TRANSFER_REMOTE_TEMPLATE_H
#define HALITE_OPS_TRANSFER_REMOTE_TEMPLATE_H

#include "halite/catalogue/image-file.h"
#include "halite/ops/transfer/pull.h"

/* Memory that is fetched for one guest cannot be shared with others. */
enum template_memory {
    MEMORY_PULL,
    MEMORY_LAZY_IF_NEW, /* A second command shows that sharing is worth the wait. */
    MEMORY_LAZY,
};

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
                                     const struct pull_options *options, enum template_memory how,
                                     struct remote_template **remote, struct halite_error *err);

/* For any thread. Returns as fetch_job_submit(). */
int remote_template_start_fetcher(const struct remote_template *remote, virConnect *connection,
                                  const char *domain, struct halite_error *err);

void remote_template_free(struct remote_template *remote);
DEFINE_AUTO(remote_template)

#endif
