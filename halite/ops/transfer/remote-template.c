/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/remote-template.h"

struct history *remote_template_pull(const char *uri, const char *url,
                                     const struct pull_options *options, bool pulls_memory,
                                     struct remote_template **remote, struct halite_error *err)
{
    AUTO(remote_template) *t = g_new0(struct remote_template, 1);
    struct puller *puller = t->puller = puller_open(uri, url, options, err);

    if (puller && !pulls_memory &&
        remote_memory_can_be_served(puller->location, puller->manifest) &&
        !puller_is_local(puller) &&
        !(t->memory = remote_memory_open(puller->location, puller->manifest, err))) {
        return NULL;
    }
    if (!puller || !puller_fetch(puller, t->memory, err)) {
        return NULL;
    }
    if (t->memory) {
        t->image.reader = t->memory->reader;
        *remote = TAKE(t);
    }
    return TAKE(puller->history);
}

void remote_template_free(struct remote_template *remote)
{
    if (remote) {
        remote_memory_free(remote->memory);
        puller_free(remote->puller);
        g_free(remote);
    }
}
