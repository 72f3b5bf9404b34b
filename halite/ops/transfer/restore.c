/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/transfer/restore.h"

#include "halite/ops/history/open.h"
#include "halite/ops/transfer/remote-memory.h"

/* A running guest is powered off only for an image that has been read whole, as from a file. */
static bool can_be_lazy(const struct puller *puller, const struct restore_request *request)
{
    return remote_memory_can_be_served(puller->location, puller->manifest) &&
           !puller_is_local(puller) && (!puller->history->live || request->no_verify);
}

/* Sets *tries_whole if it failed, but may work with all memory pulled. */
static struct restore_result *restore_lazily(struct puller *puller,
                                             const struct restore_request *request,
                                             bool *tries_whole, struct halite_error *err)
{
    struct history *h = puller->history;
    AUTO(remote_memory) *memory = remote_memory_open(puller->location, puller->manifest, err);
    bool was_live = h->live; /* Then it is that guest which a failure leaves running. */
    g_autoptr(GPtrArray) domains = g_ptr_array_new();

    if (!memory) {
        return NULL;
    }
    g_ptr_array_add(domains, h->catalogue->domain);
    if (!remote_memory_start_fetcher(memory, h->connection, domains, -1, err)) {
        progress_note("all of the guest's memory is fetched before it starts: %s", err->message);
        *tries_whole = true;
        return NULL;
    }
    if (!puller_fetch(puller, memory, err)) {
        return NULL;
    }
    struct memory_source source = { .image = &(struct image_file){ .reader = memory->reader } };
    struct restore_result *result = restore_checkpoint(h, request, &source, err);

    /* Only QEMU knows all that can make a restore eager, which takes the whole file. */
    if (!result && source.was_used && history_refresh(h, IGNORE_ERROR) && (!h->live || was_live)) {
        progress_note("QEMU did not start with its memory in the bucket, so that is fetched first; "
                      "'halite doctor' says what keeps a restore from being lazy");
        *tries_whole = true;
    }
    return result;
}

static struct restore_result *pull_and_restore(struct puller *puller,
                                               const struct restore_request *request,
                                               struct halite_error *err)
{
    struct history *h = puller->history;

    /* The remote chooses the UUID, and so must not thereby choose whose state is replaced. */
    if (h->domain && !g_str_equal(virDomainGetName(h->domain), puller->manifest->domain)) {
        return halite_fail_null(err, HALITE_INVALID,
                                "%s has the UUID of this host's domain '%s'; to replace that one's "
                                "state, use 'halite pull', and restore it by this host's name",
                                puller->full_name, virDomainGetName(h->domain));
    }
    if (!restore_check_not_running(h, request, err)) {
        return NULL;
    }
    if (h->live && !request->no_verify) {
        puller->disks = DISKS_PULL;
    }
    bool tries_whole = !can_be_lazy(puller, request);
    struct restore_result *result =
        tries_whole ? NULL : restore_lazily(puller, request, &tries_whole, err);

    return tries_whole && puller_fetch(puller, NULL, err)
               ? restore_checkpoint(h, request, NULL, err)
               : result;
}

struct restore_result *restore_from_remote(const struct restore_request *request, const char *url,
                                           const struct pull_options *options,
                                           struct halite_error *err)
{
    AUTO(puller) *puller = puller_open(request->uri, url, options, err);
    struct restore_result *result = puller ? pull_and_restore(puller, request, err) : NULL;

    if (result) {
        g_ptr_array_extend_and_steal(result->notes, g_steal_pointer(&puller->notes));
    }
    return result;
}
