/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A clone passes through two pools: one starts it, which takes processors, and one finishes it,
 * which mostly waits for the guest. It belongs to one thread at a time.
 */
#include "halite/ops/clone/batch.h"

#include "halite/job/lock.h"
#include "halite/ops/clone/start.h"
#include "halite/ops/history/clone-list.h"
#include "halite/virt/clone-metadata.h"
#include "halite/virt/footprint.h"
#include "halite/virt/monitor.h"

enum {
    /* Together these leave some of libvirtd's 20 workers to others. */
    MAX_STARTERS = 8,
    FINISHERS = 8,
};

struct batch {
    const struct clone_options *options;
    const struct clone_template *t;
    GThreadPool *finishers;
};

static void clone_free(void *opaque)
{
    struct clone *clone = opaque;

    domain_lock_free(clone->lock);
    g_clear_pointer(&clone->domain, virDomainFree);
    g_clear_pointer(&clone->connection, virConnectClose);
    finish_clear(&clone->finish);
    identity_free(clone->identity);
    g_free(clone->name);
    g_free(clone);
}

static GPtrArray *clones_new(const GPtrArray *names)
{
    GPtrArray *clones = g_ptr_array_new_with_free_func(clone_free);

    /* Each clone has a few fds until the batch is over. */
    halite_raise_fd_limit();
    FOR_EACH (char, name, names) {
        struct clone *clone = g_new0(struct clone, 1);

        clone->name = g_strdup(name);
        finish_init(&clone->finish);
        g_ptr_array_add(clones, clone);
    }
    return clones;
}

static void fail(struct clone *clone)
{
    struct halite_error err;

    g_clear_pointer(&clone->domain, virDomainFree);
    if (clone->identity && clone->lock && !start_undo(clone->connection, clone->identity, &err)) {
        halite_error_advise(&clone->error, err.message);
    }
}

static void check_sharing(const struct batch *batch, struct clone *clone)
{
    struct footprint footprint;
    struct halite_error err;

    if (!footprint_find_template(clone->domain, &footprint, &err)) {
        lines_add(clone->finish.notes, "its memory may not be shared: %s", err.message);
        return;
    }
    clone->is_shared = footprint.is_shared;
    if (clone->is_shared || !clone->identity || batch->options->is_private) {
        return;
    }
    g_autoptr(json_object) info = monitor_call(clone->domain, "query-halite", NULL, -1, &err);

    lines_add(clone->finish.notes, "its memory is not shared: %s",
              json_text(json_object_object_get(info, "restore"), "reason"));
}

static void finish_one(void *opaque, void *context)
{
    const struct batch *batch = context;
    const struct clone_options *options = batch->options;
    struct clone *clone = opaque;
    int64_t started_us = g_get_monotonic_time();

    check_sharing(batch, clone);
    if ((!options->paused &&
         !finish_clone(clone->domain, options, &clone->finish, &clone->error)) ||
        (options->wait && !monitor_await_idle(clone->domain, &clone->error))) {
        fail(clone);
    } else if (clone->identity && !options->ephemeral) {
        clone_list_forget(clone->connection, clone->identity->uuid);
    }
    clone->finish_us = g_get_monotonic_time() - started_us;
    domain_lock_free(TAKE(clone->lock));
}

static void start_one(void *opaque, void *context)
{
    const struct batch *batch = context;
    struct clone *clone = opaque;
    int64_t started_us = g_get_monotonic_time();

    if ((clone->connection = virt_connect(batch->options->uri, &clone->error)) &&
        (clone->lock = domain_lock_take(clone->identity->uuid, &clone->error))) {
        clone->domain = start_clone(clone->connection, batch->t, clone->identity, batch->options,
                                    &clone->error);
    }
    clone->start_us = g_get_monotonic_time() - started_us;
    if (clone->domain) {
        g_thread_pool_push(batch->finishers, clone, NULL);
    } else {
        fail(clone);
    }
}

static bool name_all(struct clone_template *t, const GPtrArray *clones, const char *overlay_dir,
                     struct halite_error *err)
{
    g_autoptr(GHashTable) taken = string_set_new();
    g_autoptr(GPtrArray) uuids = g_ptr_array_new();

    FOR_EACH (struct clone, clone, clones) {
        if (!(clone->identity = identity_new(t, clone->name, overlay_dir, taken, err))) {
            return false;
        }
        g_ptr_array_add(uuids, clone->identity->uuid);
    }
    return template_pin(t, uuids, err);
}

GPtrArray *batch_make(struct clone_template *t, const GPtrArray *names,
                      const struct clone_options *options, struct halite_error *err)
{
    g_autoptr(GPtrArray) clones = clones_new(names);
    struct batch batch = { .options = options, .t = t };

    if (!name_all(t, clones, options->overlay_dir, err)) {
        return NULL;
    }
    GThreadPool *starters = g_thread_pool_new(
        start_one, &batch, (int)MIN(2 * halite_cpu_count(), MAX_STARTERS), false, NULL);

    batch.finishers = g_thread_pool_new(finish_one, &batch, FINISHERS, false, NULL);
    FOR_EACH (struct clone, clone, clones) {
        g_thread_pool_push(starters, clone, NULL);
    }
    struct halite_template_client *preloading = start_preloading(t, options);

    /* So that the service is ready to answer below. */
    if (options->ephemeral) {
        clone_list_watch(t->connection, false, IGNORE_ERROR);
    }
    g_thread_pool_free(starters, false, true);
    halite_template_client_free(preloading);
    template_release(t);
    if (options->ephemeral && !clone_list_watch(t->connection, true, err)) {
        progress_note(
            "%s; the files of clones that stop stay until a later halite command starts it",
            err->message);
    }
    g_thread_pool_free(batch.finishers, false, true);
    return g_steal_pointer(&clones);
}

static bool resume(struct clone *clone, const struct clone_options *options,
                   struct halite_error *err)
{
    g_autoptr(xmlDoc) live = (clone->domain = virt_open_domain(options->uri, clone->name, err))
                                 ? xml_of_domain(clone->domain, 0, err)
                                 : NULL;

    if (!live) {
        return false;
    }
    if (!xml_find(live, CLONE_MARK) || !xml_find(live, "/domain/@id")) {
        return halite_fail(err, HALITE_INVALID, "it is not a clone that is running or paused");
    }
    return virt_state(clone->domain) != VIR_DOMAIN_PAUSED ||
           (finish_check_paused(live, options, err) &&
            (virt_resume(clone->domain) || virt_fail(err, "cannot resume it")));
}

static void resume_one(void *opaque, void *context)
{
    struct clone *clone = opaque;

    if (resume(clone, ((const struct batch *)context)->options, &clone->error)) {
        finish_one(clone, context);
    } else {
        fail(clone);
    }
}

GPtrArray *batch_finish(const GPtrArray *names, const struct clone_options *options)
{
    GPtrArray *clones = clones_new(names);
    struct batch batch = { .options = options };
    GThreadPool *pool = g_thread_pool_new(resume_one, &batch, FINISHERS, false, NULL);

    FOR_EACH (struct clone, clone, clones) {
        g_thread_pool_push(pool, clone, NULL);
    }
    g_thread_pool_free(pool, false, true);
    return clones;
}
