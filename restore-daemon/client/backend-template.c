/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Makes a clone's RAM a mapping of a template that halited fills. If that process fails, an engine
 * in this process supplies the rest, through the template client, which goes on taking the faults.
 * A clone of an index-only image keeps a fetcher of its own for that.
 */
#include "halite/base/util.h"
#include "restore-daemon/client/backend.h"
#include "restore-daemon/client/template-client.h"

static bool suits(const struct halite_restore *restore)
{
    return restore->options.shares;
}

static bool is_fetched(const struct halite_restore *restore)
{
    return halite_backend_fetched.suits(restore);
}

static bool open_template(struct halite_restore *restore, int fd, struct halite_error *err)
{
    struct halite_restore_options *options = &restore->options;
    struct halite_restore_status *draft = &restore->shared_status.draft;
    struct halite_error why = draft->daemon_error;

    if (!(is_fetched(restore) ? halite_backend_fetched.open
                              : halite_backend_open_ancestors)(restore, fd, err)) {
        return false;
    }
    /* It outlives the restore, since the mapping does. */
    restore->backend_data = restore->template_client =
        restore->client ? halite_template_client_join(&options->daemon, fd, restore->reader,
                                                      &options->engine, options->io_uring, &why)
                        : NULL;
    if (!restore->template_client) {
        draft->unshared = why;
        halite_error_prefix(&draft->unshared, "the clone's memory is private");
        options->warn(draft->unshared.message);
        restore->backend = is_fetched(restore) ? &halite_backend_fetched : &halite_backend_worker;
        return true;
    }
    /* These take RAM that is the guest's own. */
    options->record_ms = 0;
    options->huge_fill = false;
    options->engine.unpack = HALITE_UNPACK_AT_ONCE;
    return true;
}

static bool register_ram(struct halite_restore *restore, struct halite_error *err)
{
    return halite_template_client_start(restore->backend_data, restore->claimed.mappings,
                                        restore->ram, err);
}

static bool start(struct halite_restore *restore, struct halite_error *err)
{
    struct halite_restore_status *draft = &restore->shared_status.draft;

    halite_client_free(TAKE(restore->client));
    draft->in_daemon = true;
    draft->is_warming = halite_template_client_is_warming(restore->backend_data);
    draft->worker_pid = halite_template_client_server_pid(restore->backend_data);
    return !is_fetched(restore) || halite_fetched_await(restore, err);
}

static enum halite_fill poll_daemon(struct halite_restore *restore, struct halite_error *err)
{
    struct halite_template_client *client = restore->backend_data;
    struct halite_engine_status status;

    if (halite_template_client_poll(client, restore->hurried, &status, err)) {
        restore->shared_status.draft.is_warming = halite_template_client_is_warming(client);
        halite_backend_report(restore, &status, &restore->touches);
        if (status.state == HALITE_ENGINE_DONE) {
            return HALITE_FILL_DONE;
        }
        halite_backend_wait(restore, -1, -1);
        if (!restore->was_offered) {
            return HALITE_FILL_RUNNING;
        }
    }
    int relay_fd = halite_template_client_take_over(client, &restore->options.engine.installer);

    return halite_local_take_over(restore, "template", relay_fd, err);
}

static enum halite_fill poll_template(struct halite_restore *restore, struct halite_error *err)
{
    if (!halite_template_client_check(restore->backend_data, err)) {
        return HALITE_FILL_FATAL;
    }
    enum halite_fill fill =
        restore->engine ? halite_local_poll(restore, err) : poll_daemon(restore, err);

    return fill == HALITE_FILL_DONE && !halite_template_client_finish(restore->backend_data, err)
               ? HALITE_FILL_FATAL
               : fill;
}

static void stop(struct halite_restore *restore)
{
    halite_local_stop(restore);
    if (restore->backend_data) {
        halite_template_client_stop(TAKE(restore->backend_data));
    }
}

const struct halite_backend halite_backend_template = {
    .suits = suits,
    .open = open_template,
    .register_ram = register_ram,
    .start = start,
    .poll = poll_template,
    .stop = stop,
};
