/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/life.h"

#include <errno.h>
#include <poll.h>

#include "halite/base/util.h"
#include "halite/host/memfile.h"
#include "halite/read/source-peer.h"
#include "restore-daemon/engine/stage.h"

#define TICK_MS 10
#define PACKED_TICK_MS 250
/* Later faults say little of what a guest needs first, and there may be no end to them. */
#define PACKED_LEARNING_US 5000000
#define STUCK_US 2000000
#define FIRST_FEED_US 20000000
#define ORDER_IS_LOST "the image's access order is lost"

static void warn(struct halite_restore *restore, const char *context, struct halite_error cause)
{
    halite_error_prefix(&cause, "%s", context);
    restore->options.warn(cause.message);
}

static void publish(struct halite_restore *restore)
{
    if (halite_shared_status_publish(&restore->shared_status)) {
        restore->options.changed(restore->options.opaque);
    }
    if (restore->shared_status.draft.waiting.code != HALITE_OK && restore->options.waiting) {
        restore->options.waiting();
    }
}

/* Takes in a report from either engine. */
static void absorb(struct halite_restore *restore, const struct halite_engine_status *status,
                   struct halite_trace *touches)
{
    const char *trace_path = restore->options.trace_path;
    bool was_recording = restore->shared_status.draft.recording;
    /* Then nobody would answer faults while the file is written. */
    bool may_hand_over = restore->options.engine.hand_over && !restore->engine &&
                         status->state != HALITE_ENGINE_DONE;
    struct halite_error err;

    halite_learning_add(&restore->learning, touches, was_recording);
    restore->trace_is_due |= was_recording && !status->recording && trace_path;
    if (restore->trace_is_due && !may_hand_over) {
        restore->trace_is_due = false;
        if (!halite_learning_write(&restore->learning, trace_path, &err)) {
            warn(restore, "no trace file was written", err);
        }
    }
    halite_shared_status_update(&restore->shared_status, status);
    publish(restore);
}

/* Returns another copy of the image, if the caller offers one. */
static struct halite_source *answer_call(struct halite_restore *restore)
{
    const struct halite_image_info *info = halite_reader_info(restore->reader);
    struct halite_control_report report;
    struct halite_error ignored; /* The caller sees us hang up. */

    halite_shared_status_report(&restore->shared_status, info, &report);
    bool is_feed, is_hungry = info->is_index_only && !restore->copy;
    int socket = halite_control_answer(restore->control_fd, &report, is_hungry, &is_feed);

    if (socket >= 0 && !is_feed) {
        restore->hurried = true;
    }
    return socket < 0 ? NULL : halite_source_from_peer(socket, info->image_bytes, 0, &ignored);
}

/* Waits a tick, or for one of the fds. Returns whether `copy` has changed. */
static bool tick(struct halite_restore *restore, int fd, int other_fd)
{
    enum {
        WAKE,
        CALL,
        COPY
    };
    struct pollfd fds[] = {
        [WAKE] = { restore->wake_fd, POLLIN, 0 },
        [CALL] = { restore->control_fd, POLLIN, 0 },
        [COPY] = { restore->copy ? restore->copy->fd : -1, POLLRDHUP, 0 },
        { fd, POLLIN, 0 },
        { other_fd, POLLIN, 0 },
    };

    poll(fds, ARRAY_COUNT(fds), TICK_MS);
    if (fds[WAKE].revents) {
        halite_event_clear(restore->wake_fd);
    }
    struct halite_source *offer = fds[CALL].revents ? answer_call(restore) : NULL;

    if (halite_image_lock_check(restore->image_lock, &restore->options.daemon) ||
        restore->claim_deadline_us) {
        restore->hurried = true;
    }
    if (restore->shared_status.draft.guarded && !restore->image_lock->guarded) {
        restore->options.warn("the image's guard has died, and until halited is back a writer can "
                              "be held only for a while");
    }
    restore->shared_status.draft.guarded = restore->image_lock->guarded;
    if (!offer && !fds[COPY].revents) {
        return false;
    }
    halite_source_free(restore->copy);
    restore->copy = offer;
    return true;
}

static enum state watch_worker(struct halite_restore *restore)
{
    struct halite_engine_status status;
    struct halite_trace touches;
    enum halite_worker_client_news news;

    /* So that the engine which follows knows from the start whether the host is idle. */
    if (restore->options.engine.unpack == HALITE_UNPACK_WHEN_IDLE) {
        halite_idle_time_cpus(&restore->options.engine.idle, 0);
    }
    if (tick(restore, restore->client->socket, restore->client->pidfd)) {
        halite_error_set(&restore->cause, HALITE_CANCELLED,
                         "another copy of the image was offered");
        return TAKEOVER;
    }
    while ((news = halite_worker_client_poll(&restore->worker, &status, &touches,
                                             &restore->cause)) == HALITE_WORKER_CLIENT_REPORT) {
        absorb(restore, &status, &touches);
        if (status.state == HALITE_ENGINE_DONE) {
            return DETACH;
        }
        if (status.state == HALITE_ENGINE_LEFT) {
            return HANDOVER;
        }
    }
    return news == HALITE_WORKER_CLIENT_QUIET &&
                   halite_worker_client_command(&restore->worker, restore->hurried,
                                                !halite_window_is_open(&restore->window),
                                                &restore->cause)
               ? WORKER
               : TAKEOVER;
}

static enum state watch_template(struct halite_restore *restore)
{
    struct halite_engine_status status;

    if (!halite_template_client_check(restore->template_client, &restore->cause)) {
        return FATAL;
    }
    if (!halite_template_client_poll(restore->template_client, restore->hurried, &status,
                                     &restore->cause)) {
        return ORPHAN;
    }
    restore->shared_status.draft.is_warming =
        halite_template_client_is_warming(restore->template_client);
    absorb(restore, &status, &restore->touches);
    if (status.state == HALITE_ENGINE_DONE) {
        return DETACH;
    }
    if (tick(restore, -1, -1)) {
        halite_error_set(&restore->cause, HALITE_CANCELLED,
                         "another copy of the image was offered");
        return ORPHAN;
    }
    return SHARE;
}

static struct halite_source *current_source(const struct halite_restore *restore)
{
    return restore->copy ? restore->copy : restore->source;
}

/* Only a guest that is meant to stay packed does so in a hurry. */
static bool is_to_unpack_all(const struct halite_restore *restore)
{
    return restore->wanted_whole ||
           (restore->hurried && restore->options.engine.unpack != HALITE_UNPACK_ON_DEMAND);
}

static bool start_engine(struct halite_restore *restore, struct halite_error *err)
{
    struct halite_engine_options options = restore->options.engine;
    struct halite_uffd_ram ram = restore->ram;
    struct halite_queue *queue =
        halite_queue_new(current_source(restore), restore->options.io_uring, err);

    options.record = restore->shared_status.draft.recording;
    options.hand_over = false;
    if (is_to_unpack_all(restore)) {
        options.unpack = HALITE_UNPACK_AT_ONCE;
    }
    /* A fault on hugetlb RAM may have to wait for a pool, and so may a discard. */
    bool demotes = options.stage && !halite_ram_is_hugetlb(&restore->claimed) &&
                   options.unpack == HALITE_UNPACK_AT_ONCE;

    options.demote = demotes ? halite_thread_demote : NULL;
    if (restore->copy && !halite_reader_info(restore->reader)->is_index_only) {
        options.patience = HALITE_WAIT_FOR_ANYTHING;
    }
    if (restore->template_client) {
        halite_template_client_take_over(restore->template_client, &ram, &options);
    }
    restore->engine =
        queue ? halite_engine_start(restore->reader, queue, ram, &options, err) : NULL;
    return restore->engine;
}

static enum state relieve_worker(struct halite_restore *restore)
{
    struct halite_engine_options *options = &restore->options.engine;

    halite_client_free(TAKE(restore->client));
    restore->shared_status.earlier = restore->shared_status.draft.stats;
    options->took_over = true;
    options->head_start = false;
    options->share = halite_disk_share_of(restore->worker.shares, restore->image_lock->fd);
    /* Faults that the worker took and never answered come again. */
    halite_uffd_for_all(&restore->ram, halite_uffd_wake);
    return start_engine(restore, &restore->cause) ? ENGINE : FATAL;
}

static enum state take_over_from(struct halite_restore *restore, const char *whom)
{
    struct halite_restore_status *draft = &restore->shared_status.draft;

    /* Submitting to io_uring can itself wait for a disk that hangs, and may be what silenced it. */
    restore->options.io_uring &= restore->cause.os_errno != ETIMEDOUT;
    restore->shared_status.earlier = draft->stats;
    draft->in_daemon = draft->is_warming = false;
    draft->daemon_error = restore->cause;
    halite_error_prefix(&draft->daemon_error, "QEMU took over from halited's %s", whom);
    restore->options.warn(draft->daemon_error.message);
    publish(restore);
    return start_engine(restore, &restore->cause) ? ENGINE : FATAL;
}

static enum state take_over(struct halite_restore *restore)
{
    /* The worker may yet place pages, so none may be taken away. */
    halite_stage_free(TAKE(restore->options.engine.stage));
    restore->stray_pidfd = take_fd(&restore->client->pidfd);
    halite_client_free(TAKE(restore->client));
    return take_over_from(restore, "worker");
}

static enum state leave_template(struct halite_restore *restore)
{
    return take_over_from(restore, "template");
}

/* Faults that a worker took and never answered come again. Until it has gone, it may take more. */
static void wake_for_stray_worker(struct halite_restore *restore)
{
    bool gone = poll(&(struct pollfd){ restore->stray_pidfd, POLLIN, 0 }, 1, 0) > 0;

    halite_uffd_for_all(&restore->ram, halite_uffd_wake);
    if (gone) {
        close_fd(&restore->stray_pidfd);
    }
}

static void switch_source(struct halite_restore *restore)
{
    struct halite_error err;
    struct halite_queue *queue =
        halite_queue_new(current_source(restore), restore->options.io_uring, &err);

    if (queue) {
        halite_engine_switch(restore->engine, queue);
    } else {
        halite_source_free(TAKE(restore->copy));
        warn(restore, "cannot change to another copy of the image", err);
    }
}

/* Passes on requests, and takes in a report. Returns FATAL, DETACH, or else `state`. */
static enum state hear_engine(struct halite_restore *restore, enum state state,
                              struct halite_engine_status *status)
{
    bool unpacks_all = is_to_unpack_all(restore);

    if (unpacks_all) {
        halite_engine_unpack(restore->engine);
    }
    if (restore->hurried) {
        halite_engine_hurry(restore->engine);
    } else if (restore->shared_status.draft.recording && !halite_window_is_open(&restore->window)) {
        halite_engine_stop_recording(restore->engine);
    }
    halite_event_clear(halite_engine_event_fd(restore->engine));
    halite_engine_status(restore->engine, status, &restore->touches);
    if (status->state == HALITE_ENGINE_FATAL) {
        restore->cause = status->error;
        return FATAL;
    }
    if (restore->template_client &&
        !halite_template_client_check(restore->template_client, &restore->cause)) {
        return FATAL;
    }
    if (!restore->pulse_us || status->pulse != restore->pulse) {
        restore->pulse = status->pulse;
        restore->pulse_us = halite_now_us();
    }
    status->waiting |= halite_now_us() - restore->pulse_us > STUCK_US;
    if (state == PACKED && halite_now_us() - restore->released_us > PACKED_LEARNING_US) {
        restore->touches.count = 0;
    }
    absorb(restore, status, &restore->touches);
    return status->state == HALITE_ENGINE_DONE ? DETACH : state;
}

static enum state watch_engine(struct halite_restore *restore)
{
    struct halite_engine_status status;

    if (restore->stray_pidfd >= 0) {
        wake_for_stray_worker(restore);
    }
    if (tick(restore, halite_engine_event_fd(restore->engine), -1)) {
        switch_source(restore);
    }
    enum state next = hear_engine(restore, ENGINE, &status);

    if (next != ENGINE || !status.has_all) {
        return next;
    }
    /* A worker that is frozen could yet swallow a fault, or undo a discard. */
    if (restore->stray_pidfd >= 0) {
        restore->wanted_whole = true;
        return ENGINE;
    }
    return RELEASE;
}

static enum state watch_packed(struct halite_restore *restore)
{
    struct halite_engine_status status;
    struct pollfd fds[] = {
        { restore->wake_fd, POLLIN, 0 },
        { halite_engine_event_fd(restore->engine), POLLIN, 0 },
    };

    poll(fds, ARRAY_COUNT(fds), PACKED_TICK_MS);
    halite_event_clear(restore->wake_fd);
    return hear_engine(restore, PACKED, &status);
}

static void placement_discards(struct halite_restore *restore, struct halite_engine *engine)
{
    pthread_mutex_lock(&restore->discard_lock);
    restore->packed_engine = engine;
    pthread_mutex_unlock(&restore->discard_lock);
}

static void let_go_of_ram(struct halite_restore *restore)
{
    close_fd(&restore->control_fd);
    placement_discards(restore, NULL);
    halite_engine_free(TAKE(restore->engine));
    if (restore->template_client) {
        halite_template_client_stop(restore->template_client);
    }
    halite_stage_free(TAKE(restore->options.engine.stage));
    halite_disk_shares_free(TAKE(restore->worker.shares));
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

static enum state release(struct halite_restore *restore)
{
    struct halite_error err;

    close_fd(&restore->control_fd);
    if (!halite_learning_read(&restore->learning, restore->reader, current_source(restore), &err)) {
        warn(restore, ORDER_IS_LOST, err);
    }
    finish_with_image(restore);
    placement_discards(restore, restore->engine);
    restore->released_us = halite_now_us();
    restore->shared_status.draft.is_packed = true;
    publish(restore);
    return PACKED;
}

static enum state detach(struct halite_restore *restore)
{
    struct halite_error err;

    if (restore->template_client &&
        !halite_template_client_settle(restore->template_client, &restore->cause)) {
        return FATAL;
    }
    let_go_of_ram(restore);
    if (!halite_learning_conclude(&restore->learning, restore->reader, current_source(restore),
                                  restore->window.started, &err)) {
        warn(restore, ORDER_IS_LOST, err);
    }
    finish_with_image(restore);
    restore->shared_status.draft.is_done = true;
    publish(restore);
    return OVER;
}

static enum state give_up(struct halite_restore *restore)
{
    restore->options.fatal(restore->cause.message);
    return OVER;
}

static void *run(void *opaque)
{
    static enum state (*const steps[])(struct halite_restore *) = {
        [WORKER] = watch_worker,  [HANDOVER] = relieve_worker, [TAKEOVER] = take_over,
        [ENGINE] = watch_engine,  [DETACH] = detach,           [FATAL] = give_up,
        [SHARE] = watch_template, [ORPHAN] = leave_template,   [RELEASE] = release,
        [PACKED] = watch_packed,
    };
    struct halite_restore *restore = opaque;

    while (restore->state != OVER && !restore->stopping) {
        restore->state = steps[restore->state](restore);
        /* Whoever mapped the file now would turn its holes into the guest's zeros. */
        if ((restore->state == WORKER || restore->state == ENGINE) &&
            !halite_memfile_hold_out(&restore->claimed, &restore->claim_deadline_us,
                                     &restore->cause)) {
            restore->state = FATAL;
        }
    }
    return NULL;
}

static bool start_worker(struct halite_restore *restore)
{
    struct halite_restore_status *draft = &restore->shared_status.draft;

    /* A worker can only copy small pages. Its guard on the image stays. */
    if (restore->client && halite_ram_is_hugetlb(&restore->claimed)) {
        halite_client_free(TAKE(restore->client));
    }
    restore->worker.client = restore->client;
    restore->worker.silence.timeout_ms = restore->options.daemon.timeout_ms;
    draft->in_daemon =
        restore->client &&
        halite_worker_client_start(&restore->worker, restore->reader, restore->source->base,
                                   restore->ram, &restore->options.engine,
                                   restore->options.io_uring, &draft->daemon_error);
    if (draft->in_daemon) {
        draft->worker_pid = restore->client->pid;
    } else {
        halite_client_free(TAKE(restore->client));
    }
    return draft->in_daemon;
}

static enum state start_sharing(struct halite_restore *restore)
{
    struct halite_restore_status *draft = &restore->shared_status.draft;

    halite_client_free(TAKE(restore->client));
    draft->in_daemon = true;
    draft->is_warming = halite_template_client_is_warming(restore->template_client);
    draft->worker_pid = halite_template_client_server_pid(restore->template_client);
    return SHARE;
}

bool halite_life_await_feed(struct halite_restore *restore, struct halite_error *err)
{
    uint64_t start_us = halite_now_us();

    halite_client_free(TAKE(restore->client));
    halite_error_set(&restore->shared_status.draft.daemon_error, HALITE_UNSUPPORTED,
                     "the memory comes from a bucket");
    if ((restore->control_fd = halite_control_listen(err)) < 0) {
        return false;
    }
    while (!restore->copy && halite_now_us() - start_us < FIRST_FEED_US) {
        tick(restore, -1, -1);
    }
    return restore->copy || halite_fail_index_only(err);
}

bool halite_life_begin(struct halite_restore *restore, struct halite_error *err)
{
    restore->state = restore->template_client ? start_sharing(restore)
                     : start_worker(restore)  ? WORKER
                                              : ENGINE;
    if (restore->state == ENGINE && !start_engine(restore, err)) {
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
