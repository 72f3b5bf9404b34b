/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/restore.h"

#include "halite/ops/history/open.h"
#include "halite/ops/transfer/remote-memory.h"

/* A running guest is powered off only for an image that has been read whole, as from a file. */
static bool can_be_lazy(const struct puller *puller, const struct revert_request *request)
{
    return remote_memory_can_be_served(puller->location, puller->manifest) &&
           !puller_is_local(puller) && (!puller->history->live || request->skips_verify);
}

/* Sets *tries_whole if it failed, but may work with all memory pulled. */
static GPtrArray *restore_lazily(struct puller *puller, struct revert_request request,
                                 bool *tries_whole, struct halite_error *err)
{
    struct history *h = puller->history;
    AUTO(remote_memory) *memory = remote_memory_open(puller->location, puller->manifest, err);
    bool was_live = h->live; /* Then it is that guest which a failure leaves running. */
    bool has_reached_qemu = false;
    struct halite_error ignored;

    if (!memory) {
        return NULL;
    }
    if (!remote_memory_start_fetcher(memory, h->connection, h->catalogue->domain, err)) {
        progress_note("all of the guest's memory is fetched before it starts: %s", err->message);
        *tries_whole = true;
        return NULL;
    }
    if (!remote_memory_load(memory, err) || !puller_fetch(puller, memory->reader, err)) {
        return NULL;
    }
    request.image = &(struct image_file){ .reader = memory->reader };
    request.has_reached_qemu = &has_reached_qemu;
    GPtrArray *news = history_return(h, request, err);

    /* Only QEMU knows all that can make a restore eager, which takes the whole file. */
    if (!news && has_reached_qemu && history_refresh(h, &ignored) && (!h->live || was_live)) {
        progress_note("QEMU did not start with its memory in the bucket, so that is fetched first; "
                      "'halite doctor' says what keeps a restore from being lazy");
        *tries_whole = true;
    }
    return news;
}

static GPtrArray *pull_and_restore(struct puller *puller, struct revert_request request,
                                   struct halite_error *err)
{
    struct history *h = puller->history;

    request.connection = h->connection;
    /* The remote chooses the UUID, and so must not thereby choose whose state is replaced. */
    if (h->domain && !g_str_equal(virDomainGetName(h->domain), puller->manifest->domain)) {
        halite_error_set(err, HALITE_INVALID,
                         "%s has the UUID of this host's domain '%s'; to replace that one's "
                         "state, use 'halite pull', and restore it by this host's name",
                         puller->full_name, virDomainGetName(h->domain));
        return NULL;
    }
    if (h->live && !request.may_replace) {
        revert_fail_running(h->domain, err);
        return NULL;
    }
    bool tries_whole = !can_be_lazy(puller, &request);
    GPtrArray *news = tries_whole ? NULL : restore_lazily(puller, request, &tries_whole, err);

    return tries_whole && puller_fetch(puller, NULL, err) ? history_return(h, request, err) : news;
}

GPtrArray *restore_from_remote(const char *uri, const char *url, const struct pull_options *options,
                               struct revert_request request, struct history **history,
                               struct halite_error *err)
{
    AUTO(puller) *puller = puller_open(uri, url, options, err);
    GPtrArray *news = puller ? pull_and_restore(puller, request, err) : NULL;

    if (news) {
        g_ptr_array_extend_and_steal(news, g_steal_pointer(&puller->notes));
    }
    if (puller && puller->history->checkpoint) {
        *history = TAKE(puller->history);
    }
    return news;
}
