/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/life.h"

#include "halite/base/util.h"
#include "halite/host/memfile.h"
#include "halite/read/source-peer.h"
#include "restore-daemon/engine/stage.h"

#define ORDER_IS_LOST "the image's access order is lost, so the next save may restore slower"

/* The first that suits is chosen. */
static const struct halite_backend *const backends[] = {
    &halite_backend_template,
    &halite_backend_fetched,
    &halite_backend_worker,
    &halite_backend_local,
};

bool halite_life_open(struct halite_restore *restore, int fd, struct halite_error *err)
{
    const struct halite_backend *const *backend = backends;

    while ((*backend)->suits && !(*backend)->suits(restore)) {
        backend++;
    }
    restore->backend = *backend;
    return (restore->backend->open ?: halite_backend_open_ancestors)(restore, fd, err);
}

static void route_discards(struct halite_restore *restore, struct halite_engine *engine)
{
    LOCK_GUARD(&restore->discard_lock);
    restore->packed_engine = engine;
}

static void let_go_of_ram(struct halite_restore *restore)
{
    close_fd(&restore->control_fd);
    route_discards(restore, NULL);
    if (restore->backend) {
        restore->backend->stop(restore);
    }
    halite_stage_free(TAKE(restore->options.engine.stage));
    halite_disk_shares_free(TAKE(restore->disk_shares));
    halite_client_free(TAKE(restore->client));
    if (restore->ram.addresses && restore->ram.uffd >= 0) {
        halite_uffd_for_all(&restore->ram, halite_uffd_unregister);
    }
    close_fd(&restore->ram.uffd);
    close_fd(&restore->uffd_holder_fd);
    if (restore->claimed.machine) {
        halite_memfile_end_restore(&restore->claimed);
        halite_memfile_release(&restore->claimed);
        restore->claimed.machine = NULL;
    }
}

static void let_go_of_image(struct halite_restore *restore)
{
    if (restore->reader) {
        halite_reader_close_source(restore->reader);
    }
    halite_source_free(TAKE(restore->copy));
    halite_source_free(TAKE(restore->source));
    halite_image_lock_free(TAKE(restore->image_lock));
}

static void finish_with_image(struct halite_restore *restore)
{
    if (restore->copy) {
        halite_source_release_peer(restore->copy);
    }
    let_go_of_image(restore);
    restore->shared_status.draft.waiting.code = HALITE_OK;
}

static void enter_packed(struct halite_restore *restore)
{
    struct halite_error err;

    close_fd(&restore->control_fd);
    if (!halite_learning_read(&restore->learning, restore->reader, halite_backend_source(restore),
                              &err)) {
        halite_backend_warn(restore, ORDER_IS_LOST, err);
    }
    finish_with_image(restore);
    route_discards(restore, restore->engine);
    restore->packed_us = halite_now_us();
    restore->shared_status.draft.is_packed = true;
    halite_backend_publish(restore);
}

static void conclude_order(struct halite_restore *restore)
{
    struct halite_error err;

    if (!restore->has_order &&
        !halite_learning_conclude(&restore->learning, restore->reader,
                                  halite_backend_source(restore), restore->window.started, &err)) {
        halite_backend_warn(restore, ORDER_IS_LOST, err);
    }
    restore->has_order = true;
}

static void enter_done(struct halite_restore *restore)
{
    let_go_of_ram(restore);
    conclude_order(restore);
    finish_with_image(restore);
    restore->shared_status.draft.is_done = true;
    halite_backend_publish(restore);
}

static void *run(void *opaque)
{
    struct halite_restore *restore = opaque;
    struct halite_error err;

    while (!restore->stopping) {
        enum halite_fill fill = restore->backend->poll(restore, &err);

        /* Whoever mapped a file of RAM now would turn its holes into the guest's zeros. */
        if (fill == HALITE_FILL_RUNNING &&
            !halite_memfile_keep_claim(&restore->claimed, &restore->claim_deadline_us, &err)) {
            fill = HALITE_FILL_FATAL;
        }
        if (restore->stopping) {
            break;
        }
        if (fill == HALITE_FILL_FATAL) {
            restore->options.fatal(err.message);
            break;
        }
        if (fill == HALITE_FILL_DONE) {
            enter_done(restore);
            break;
        }
        if (fill == HALITE_FILL_PACKED && !restore->shared_status.draft.is_packed) {
            enter_packed(restore);
        }
        if (fill == HALITE_FILL_PACKED && restore->save_is_near) {
            conclude_order(restore);
        }
    }
    return NULL;
}

bool halite_life_begin(struct halite_restore *restore, struct halite_error *err)
{
    if (!restore->backend->start(restore, err)) {
        return false;
    }
    if (restore->control_fd < 0 && (restore->control_fd = halite_control_listen(err)) < 0) {
        restore->options.warn(err->message);
    }
    halite_shared_status_publish(&restore->shared_status);
    restore->has_thread =
        halite_thread_start(&restore->thread, "halite-restore", run, restore, err);
    return restore->has_thread;
}

void halite_life_join(struct halite_restore *restore)
{
    if (restore->has_thread) {
        pthread_join(restore->thread, NULL);
        restore->has_thread = false;
    }
}

void halite_life_end(struct halite_restore *restore)
{
    restore->stopping = true;
    if (restore->has_thread) {
        halite_event_signal(restore->wake_fd);
    }
    halite_life_join(restore);
    let_go_of_ram(restore);
    let_go_of_image(restore);
}
