/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/remote-template.h"

#include "halite/ops/transfer/remote-memory.h"

static bool can_be_lazy(const struct puller *puller, enum template_memory how)
{
    return remote_memory_can_be_served(puller->location, puller->manifest) &&
           (how == MEMORY_LAZY
                ? !puller_is_local(puller)
                : how == MEMORY_LAZY_IF_NEW &&
                      !halite_catalogue_find(puller->history->catalogue, puller->id));
}

struct history *remote_template_pull(const char *uri, const char *url,
                                     const struct pull_options *options, enum template_memory how,
                                     struct remote_template **remote, struct halite_error *err)
{
    AUTO(remote_template) *t = g_new0(struct remote_template, 1);
    struct puller *puller = t->puller = puller_open(uri, url, options, err);

    if (puller && can_be_lazy(puller, how)) {
        if (!(t->memory = remote_memory_open(puller->location, puller->manifest, err)) ||
            !remote_memory_load(t->memory, err)) {
            return NULL;
        }
        t->image.reader = t->memory->reader;
    }
    if (!puller || !puller_fetch(puller, t->image.reader, err)) {
        return NULL;
    }
    if (t->memory) {
        *remote = TAKE(t);
    }
    return TAKE(puller->history);
}

int remote_template_start_fetcher(const struct remote_template *remote, virConnect *connection,
                                  const char *domain, struct halite_error *err)
{
    struct remote_memory own = *remote->memory;

    remote_memory_start_fetcher(&own, connection, domain, err);
    return own.fetch_job;
}

void remote_template_free(struct remote_template *remote)
{
    if (remote) {
        remote_memory_free(remote->memory);
        puller_free(remote->puller);
        g_free(remote);
    }
}
