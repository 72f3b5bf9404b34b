/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* The engine's life, and its loop. engine-state.h describes the threads. */
#include <poll.h>

#include "halite/format/unpack.h"
#include "halite/guest/installer.h"
#include "halite/host/uffd.h"
#include "restore-daemon/engine/engine-state.h"
#include "restore-daemon/engine/shelf.h"

#define TICK_MS 5

DEFINE_AUTO(halite_engine)

static void set_state_locked(struct halite_engine *engine, enum halite_engine_state state,
                             const struct halite_error *cause)
{
    if (engine->status.state == state || engine->status.state == HALITE_ENGINE_FATAL) {
        return;
    }
    engine->status.state = state;
    if (cause) {
        engine->status.error = *cause;
    }
    halite_event_signal(engine->event_fd);
}

void halite_engine_abort(struct halite_engine *engine, const struct halite_error *cause)
{
    pthread_mutex_lock(&engine->lock);
    set_state_locked(engine, HALITE_ENGINE_FATAL, cause);
    pthread_mutex_unlock(&engine->lock);
    engine->stopping = true;
    halite_event_signal(engine->wake_fd);
}

void halite_engine_settle_locked(struct halite_engine *engine, uint32_t block,
                                 const struct halite_error *cause)
{
    const struct halite_block_info *info = &engine->info->blocks[block];
    struct halite_engine_stats *stats = &engine->status.stats;
    struct slot *slot = &engine->slots[block];

    halite_fetch_release_locked(engine, TAKE(slot->fetch));
    slot->state = cause ? BLOCK_LOST : BLOCK_DONE;
    if (cause) {
        stats->lost_blocks++;
        engine->status.error = *cause;
        set_state_locked(engine, HALITE_ENGINE_DAMAGED, cause);
        halite_event_signal(engine->wake_fd);
        return;
    }
    stats->installed_pages += info->page_count + info->copy_count;
    if (++stats->installed_blocks == engine->info->block_count) {
        set_state_locked(engine, HALITE_ENGINE_DONE, NULL);
    }
}

static bool put_pages(void *opaque, uint32_t first_page, uint32_t count, const uint8_t *bytes,
                      struct halite_error *err)
{
    const struct halite_engine *engine = opaque;
    const struct halite_ram_block *block = halite_machine_block_of(engine->machine, first_page);
    uint64_t address = engine->job.addresses[block - engine->machine->blocks] +
                       (first_page - block->first_page) * HALITE_PAGE_BYTES;

    return halite_uffd_fill(engine->job.uffd, address, bytes, count * HALITE_PAGE_BYTES, err);
}

static void end_recording(struct halite_engine *engine)
{
    halite_shelf_free(TAKE(engine->shelf));
    /* What was read meanwhile was dropped, but the page cache should still have it. */
    engine->next_hot = engine->next_cold = 0;
    pthread_mutex_lock(&engine->lock);
    engine->status.recording = false;
    pthread_mutex_unlock(&engine->lock);
    halite_event_signal(engine->event_fd);
}

static bool serve(struct halite_engine *engine, struct halite_error *err)
{
    enum {
        FAULTS,
        READS,
        WAKE
    };
    struct pollfd fds[] = {
        [FAULTS] = { .fd = engine->job.uffd, .events = POLLIN },
        [READS] = { .fd = engine->job.source->ready_fd, .events = POLLIN },
        [WAKE] = { .fd = engine->wake_fd, .events = POLLIN },
    };

    while (!engine->stopping) {
        if (engine->shelf && (engine->stop_recording || engine->hurried)) {
            end_recording(engine);
        }
        if ((fds[FAULTS].revents && !halite_faults_take(engine, err)) ||
            !halite_fetch_reap(engine, err) || !halite_faults_advance(engine, err)) {
            return false;
        }
        bool timed = halite_fetch_advance(engine);

        timed |= halite_pool_promote(engine);
        poll(fds, ARRAY_COUNT(fds), timed || engine->waiter_count ? TICK_MS : -1);
        if (fds[WAKE].revents) {
            halite_event_clear(engine->wake_fd);
        }
    }
    return true;
}

static void *run_loop(void *opaque)
{
    struct halite_error err;

    if (!serve(opaque, &err)) {
        halite_engine_abort(opaque, &err);
    }
    halite_fetch_drain(opaque);
    return NULL;
}

struct halite_engine *halite_engine_start(const struct halite_engine_job *job,
                                          const struct halite_engine_options *options,
                                          struct halite_error *err)
{
    AUTO(halite_engine) *engine = halite_alloc(1, sizeof(*engine), err);

    if (!engine) {
        return NULL;
    }
    halite_reader_preload_index(job->reader);
    engine->job = *job;
    engine->options = *options;
    engine->started_us = engine->last_cold_us = halite_now_us();
    engine->machine = halite_reader_machine(job->reader);
    engine->info = halite_reader_info(job->reader);
    engine->installer = (struct halite_installer){ put_pages, engine };
    pthread_mutex_init(&engine->lock, NULL);
    for (size_t i = 0; i < QUEUE_COUNT; i++) {
        engine->queues[i].head = engine->queues[i].tail = HALITE_NO_BLOCK;
        pthread_cond_init(&engine->queues[i].has_work, NULL);
    }
    uint32_t block_count = engine->info->block_count;

    engine->status.recording = options->record && block_count;
    engine->event_fd = halite_event_new(err);
    engine->wake_fd = halite_event_new(err);
    if (engine->event_fd < 0 || engine->wake_fd < 0 ||
        !(engine->slots = halite_alloc(block_count, sizeof(*engine->slots), err)) ||
        !(engine->unpacker = halite_unpacker_new(err)) ||
        (engine->status.recording && !(engine->shelf = halite_shelf_new(block_count, err)))) {
        return NULL;
    }
    if (!block_count) {
        set_state_locked(engine, HALITE_ENGINE_DONE, NULL);
    }
    engine->has_loop = halite_thread_start(&engine->loop, "halite-engine", run_loop, engine, err);
    return engine->has_loop && halite_pool_start(engine, err) ? TAKE(engine) : NULL;
}

void halite_engine_free(struct halite_engine *engine)
{
    if (!engine) {
        return;
    }
    if (engine->has_loop) {
        engine->stopping = true;
        halite_event_signal(engine->wake_fd);
        pthread_join(engine->loop, NULL);
    }
    halite_pool_stop(engine);
    for (uint32_t i = 0; engine->slots && i < engine->info->block_count; i++) {
        halite_fetch_release_locked(engine, engine->slots[i].fetch);
    }
    for (size_t i = 0; i < QUEUE_COUNT; i++) {
        pthread_cond_destroy(&engine->queues[i].has_work);
    }
    pthread_mutex_destroy(&engine->lock);
    halite_shelf_free(engine->shelf);
    halite_unpacker_free(engine->unpacker);
    halite_trace_clear(&engine->touches);
    close_fd(&engine->event_fd);
    close_fd(&engine->wake_fd);
    free(engine->waiters);
    free(engine->slots);
    free(engine);
}

int halite_engine_event_fd(const struct halite_engine *engine)
{
    return engine->event_fd;
}

void halite_engine_status(struct halite_engine *engine, struct halite_engine_status *status,
                          struct halite_trace *touches)
{
    pthread_mutex_lock(&engine->lock);
    *status = engine->status;
    if (touches) {
        halite_trace_take(touches, &engine->touches);
    }
    pthread_mutex_unlock(&engine->lock);
}

void halite_engine_stop_recording(struct halite_engine *engine)
{
    engine->stop_recording = true;
    halite_event_signal(engine->wake_fd);
}

void halite_engine_hurry(struct halite_engine *engine)
{
    engine->hurried = true;
    halite_event_signal(engine->wake_fd);
}
