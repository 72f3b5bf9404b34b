/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The engine's life, and its loop.
 *
 * One thread, the loop, owns all state. It takes faults (faults.c), starts reads and takes their
 * results (fetch.c), hands whole blocks to pools (dispatch.c), and moves in the frames that they
 * have completed (frames.c). It never waits for storage or for a pool. `lock` guards only the
 * status that it publishes. A discard stops the loop and the pools between two steps (discards.h),
 * and meanwhile has their state.
 */
#include "restore-daemon/engine/engine.h"

#include <errno.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "restore-daemon/engine/dispatch.h"
#include "restore-daemon/engine/faults.h"
#include "restore-daemon/engine/frames.h"
#include "restore-daemon/engine/suspension.h"

#define TICK_MS 5
#define WAITING_US 1000000

struct halite_engine {
    /* Constant once the loop starts. */
    struct halite_uffd_ram ram;
    struct halite_placement placement;
    int event_fd;                         /* To the owner. */
    int wake_fd;                          /* To the loop. */
    struct halite_suspension *suspension; /* If it packs. */
    enum halite_unpack usual_unpack;      /* While no save is near. */

    /*
     * The owner's. The loop is not joined: a thread that has used io_uring cannot exit while
     * storage holds one of its reads.
     */
    bool has_loop;
    sem_t loop_over;

    /* Requests to the loop. Only the queue publishes anything. */
    atomic_bool hurried, unpack_all, stop_recording, stopping;
    _Atomic(struct halite_queue *) next_queue;

    /* The loop's. */
    struct halite_engine_options options;
    struct halite_queue *first_queue; /* Until it starts, since a read dies with its submitter. */
    struct halite_blocks *blocks;
    struct halite_fetch *fetch;
    struct halite_faults *faults;
    struct halite_dispatch *dispatch;
    struct halite_frames *frames; /* If there is a stage. */
    bool has_left, has_all;

    pthread_mutex_t lock;
    struct halite_engine_status status;
};
DEFINE_AUTO(halite_engine)

static void obey(struct halite_engine *engine)
{
    struct halite_engine_options *options = &engine->options;
    struct halite_queue *queue = atomic_exchange(&engine->next_queue, NULL);

    if (queue) {
        halite_fetch_use(engine->fetch, queue);
        options->patience = HALITE_WAIT_FOR_ANYTHING;
    }
    if (engine->hurried) {
        options->fill = true;
        options->throttle = false;
    }
    if (engine->unpack_all) {
        options->unpack = HALITE_UNPACK_AT_ONCE;
    } else if (options->unpack != HALITE_UNPACK_AT_ONCE) {
        options->unpack = halite_suspension_is_wanted(engine->suspension) ? HALITE_UNPACK_ON_DEMAND
                                                                          : engine->usual_unpack;
    }
    if (options->record && (engine->stop_recording || engine->hurried)) {
        options->record = false;
        /* The guest needs little of these blocks, so they wait like any other if they can. */
        halite_blocks_move_all(engine->blocks, HALITE_BLOCK_SHELVED,
                               options->hand_over || options->unpack != HALITE_UNPACK_AT_ONCE
                                   ? HALITE_BLOCK_ABSENT
                                   : HALITE_BLOCK_URGENT);
        halite_fetch_rewind(engine->fetch);
    }
}

/* Returns whether a fault is waiting. With `fatal`, this is the last status. */
static bool publish(struct halite_engine *engine, const struct halite_error *fatal)
{
    const struct halite_blocks *blocks = engine->blocks;
    struct halite_engine_status *status = &engine->status;
    const struct halite_error *cause = NULL;
    uint64_t waited_us = fatal ? 0 : halite_faults_waited_us(engine->faults, &cause);
    bool waiting = waited_us >= WAITING_US;
    enum halite_engine_state state = HALITE_ENGINE_RUNNING;

    if (fatal) {
        state = HALITE_ENGINE_FATAL;
        cause = fatal;
    } else if (engine->frames ? halite_frames_are_settled(engine->frames)
                              : halite_blocks_are_done(blocks)) {
        state = HALITE_ENGINE_DONE;
    } else if (engine->has_left) {
        state = HALITE_ENGINE_LEFT;
    } else if (blocks->stats.lost_blocks) {
        state = HALITE_ENGINE_DAMAGED;
        cause = waiting && cause ? cause : &blocks->latest_loss;
    }
    pthread_mutex_lock(&engine->lock);
    bool changed = state != status->state || engine->options.record != status->recording ||
                   engine->has_all != status->has_all;

    status->state = state;
    status->recording = engine->options.record;
    status->waiting = waiting;
    status->has_hot = !blocks->hot_left;
    status->has_all = engine->has_all;
    status->packed_bytes = halite_blocks_packed_pages(blocks) * HALITE_PAGE_BYTES;
    status->pulse += !halite_dispatch_is_stuck(engine->dispatch);
    status->unpacked_units = engine->placement.unpacked_units;
    status->stats = blocks->stats;
    if (cause) {
        status->error = *cause;
    } else {
        status->error.code = HALITE_OK;
    }
    pthread_mutex_unlock(&engine->lock);
    if (changed) {
        halite_event_signal(engine->event_fd);
    }
    return waited_us;
}

/* Waits for the pools. What was read or asked for and not placed is the next engine's to redo. */
static bool leave(struct halite_engine *engine, struct halite_error *err)
{
    while (!engine->stopping && !engine->has_left) {
        halite_event_clear(engine->wake_fd);
        if (!halite_dispatch_reap(engine->dispatch, err)) {
            return false;
        }
        engine->has_left =
            halite_blocks_first(engine->blocks, HALITE_BLOCK_PLACING) == HALITE_NO_BLOCK;
        publish(engine, NULL);
        poll(&(struct pollfd){ engine->wake_fd, POLLIN, 0 }, 1, engine->has_left ? 0 : TICK_MS);
    }
    return true;
}

/* Stops reading, once the image has nothing more to give. */
static void finish_reading(struct halite_engine *engine, bool *more, bool *timed)
{
    const struct halite_blocks *blocks = engine->blocks;

    if (!blocks->held_count ||
        blocks->held_count + blocks->stats.installed_blocks < blocks->info->block_count) {
        return;
    }
    switch (halite_fetch_end(engine->fetch)) {
    case HALITE_FETCH_CHECKING:
        *more = true;
        break;
    case HALITE_FETCH_MAP_IS_LOST:
        /* A fault needs the map, but whole blocks can do without. */
        engine->options.unpack = HALITE_UNPACK_AT_ONCE;
        *timed = true;
        break;
    case HALITE_FETCH_WAITING:
        *timed = true;
        break;
    case HALITE_FETCH_ENDED:
        engine->has_all = true;
        break;
    }
}

static bool is_time_to_leave(const struct halite_engine *engine)
{
    return halite_fetch_cold_is_due(engine->fetch) && !engine->blocks->hot_left;
}

/* One turn of the loop. Gives how long it may sleep before the next, as poll() takes that. */
static bool turn(struct halite_engine *engine, bool has_faults, int *timeout_ms,
                 struct halite_error *err)
{
    obey(engine);
    if ((has_faults && !halite_faults_take(engine->faults, err)) ||
        !halite_fetch_reap(engine->fetch, err) || !halite_faults_advance(engine->faults, err) ||
        !halite_dispatch_reap(engine->dispatch, err)) {
        return false;
    }
    if (engine->options.record) {
        /* No fault wanted these. They were read so that the page cache has them. */
        halite_blocks_move_all(engine->blocks, HALITE_BLOCK_URGENT, HALITE_BLOCK_ABSENT);
        halite_blocks_move_all(engine->blocks, HALITE_BLOCK_COLD, HALITE_BLOCK_ABSENT);
    }
    bool timed = halite_fetch_advance(engine->fetch), more = false, more_frames = false;

    if (is_time_to_leave(engine)) {
        return true;
    }
    if (!halite_dispatch_advance(engine->dispatch, &more, &timed, err) ||
        (engine->frames && !halite_frames_advance(engine->frames, &more_frames, err))) {
        return false;
    }
    finish_reading(engine, &more, &timed);
    more |= engine->has_all && !more_frames && halite_suspension_advance(engine->suspension);
    timed |= publish(engine, NULL);
    *timeout_ms = more || more_frames ? 0 : timed ? TICK_MS : -1;
    return true;
}

static bool serve(struct halite_engine *engine, struct halite_error *err)
{
    enum {
        FAULTS,
        READS,
        WAKE
    };
    struct pollfd fds[] = {
        [FAULTS] = { .fd = engine->ram.uffd, .events = POLLIN },
        [READS] = { .events = POLLIN },
        [WAKE] = { .fd = engine->wake_fd, .events = POLLIN },
    };

    halite_fetch_use(engine->fetch, TAKE(engine->first_queue));
    while (!engine->stopping) {
        int timeout_ms = 0;

        halite_discards_block(engine->placement.discards);
        bool good = turn(engine, fds[FAULTS].revents, &timeout_ms, err);

        while (engine->suspension && halite_suspension_holds(engine->suspension) &&
               !engine->stopping) {
            publish(engine, NULL);
            poll(&fds[WAKE], 1, -1);
            halite_event_clear(engine->wake_fd);
        }
        halite_discards_unblock(engine->placement.discards);
        if (!good || is_time_to_leave(engine)) {
            return good && leave(engine, err);
        }
        fds[READS].fd = halite_fetch_ready_fd(engine->fetch);
        poll(fds, ARRAY_COUNT(fds), timeout_ms);
        if (fds[WAKE].revents) {
            halite_event_clear(engine->wake_fd);
        }
    }
    return true;
}

static void *run_loop(void *opaque)
{
    struct halite_engine *engine = opaque;
    struct halite_error err;

    if (!serve(engine, &err)) {
        halite_discards_block(engine->placement.discards);
        publish(engine, &err);
        halite_discards_unblock(engine->placement.discards);
    }
    sem_post(&engine->loop_over);
    return NULL;
}

static bool build(struct halite_engine *engine, struct halite_error *err)
{
    struct halite_placement *placement = &engine->placement;
    const struct halite_reader *reader = placement->reader;
    bool packs = engine->options.unpack != HALITE_UNPACK_AT_ONCE;

    engine->event_fd = halite_event_new(err);
    engine->wake_fd = halite_event_new(err);
    return engine->event_fd >= 0 && engine->wake_fd >= 0 &&
           (engine->blocks = halite_blocks_new(halite_reader_info(reader), packs, err)) &&
           (!packs ||
            ((placement->discards = halite_discards_new(engine->ram.machine, &placement->installer,
                                                        &placement->cold_installer, err)) &&
             (engine->suspension =
                  halite_suspension_new(engine->blocks, placement, engine->options.stage,
                                        &engine->ram, engine->wake_fd, err)))) &&
           (engine->fetch = halite_fetch_new(engine->blocks, halite_reader_lookup(reader),
                                             &engine->options, err)) &&
           (engine->faults = halite_faults_new(&engine->ram, placement, engine->blocks,
                                               engine->fetch, &engine->options, err)) &&
           (engine->dispatch = halite_dispatch_new(engine->blocks, placement, &engine->options,
                                                   engine->wake_fd, err)) &&
           (!engine->options.stage ||
            (engine->frames = halite_frames_new(engine->options.stage, engine->ram.machine,
                                                engine->blocks, engine->fetch, err)));
}

struct halite_engine *halite_engine_start(const struct halite_reader *reader,
                                          struct halite_queue *queue, struct halite_uffd_ram ram,
                                          const struct halite_engine_options *options,
                                          struct halite_error *err)
{
    AUTO(halite_queue) *own = queue;
    AUTO(halite_engine) *engine = halite_alloc(1, sizeof(*engine), err);
    pthread_t loop;

    if (!engine) {
        return NULL;
    }
    engine->ram = ram;
    engine->placement.reader = reader;
    engine->placement.installer = engine->placement.cold_installer =
        options->installer.put ? options->installer : halite_uffd_installer(&engine->ram);
    if (options->stage) {
        engine->placement.installer = halite_stage_direct_installer(options->stage);
        engine->placement.cold_installer = halite_stage_cold_installer(options->stage);
    }
    engine->options = *options;
    engine->usual_unpack = options->unpack;
    engine->options.record &= halite_reader_info(reader)->block_count > 0;
    engine->status.recording = engine->options.record;
    pthread_mutex_init(&engine->lock, NULL);
    sem_init(&engine->loop_over, 0, 0);
    if (!build(engine, err)) {
        return NULL;
    }
    if (options->took_over) {
        halite_blocks_skip_hot(engine->blocks);
    }
    engine->first_queue = TAKE(own);
    engine->has_loop = halite_thread_start(&loop, "halite-engine", run_loop, engine, err);
    if (!engine->has_loop) {
        return NULL;
    }
    pthread_detach(loop);
    return TAKE(engine);
}

void halite_engine_retire(struct halite_engine *engine)
{
    if (engine->has_loop) {
        engine->stopping = true;
        halite_event_signal(engine->wake_fd);
        (void)TEMP_FAILURE_RETRY(sem_wait(&engine->loop_over));
        engine->has_loop = false;
    }
}

void halite_engine_free(struct halite_engine *engine)
{
    if (!engine) {
        return;
    }
    halite_engine_retire(engine);
    halite_dispatch_free(engine->dispatch);
    halite_frames_free(engine->frames);
    halite_faults_free(engine->faults);
    halite_fetch_free(engine->fetch);
    halite_suspension_free(engine->suspension);
    halite_blocks_free(engine->blocks);
    halite_discards_free(engine->placement.discards);
    halite_queue_free(engine->first_queue);
    halite_queue_free(engine->next_queue);
    pthread_mutex_destroy(&engine->lock);
    close_fd(&engine->event_fd);
    close_fd(&engine->wake_fd);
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
    pthread_mutex_unlock(&engine->lock);
    if (touches) {
        halite_faults_take_touches(engine->faults, touches);
    }
    halite_event_signal(engine->wake_fd);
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

void halite_engine_unpack(struct halite_engine *engine)
{
    if (!atomic_exchange(&engine->unpack_all, true)) {
        halite_event_signal(engine->wake_fd);
    }
}

void halite_engine_discard(struct halite_engine *engine, uint32_t first_page, uint32_t count,
                           uint8_t *host)
{
    struct halite_lookup *lookup = halite_reader_lookup(engine->placement.reader);
    uint32_t end = first_page + count;
    struct halite_error ignored; /* The whole map has been checked. */
    struct halite_place place;

    halite_discards_begin(engine->placement.discards);
    uint32_t held_count = engine->blocks->held_count;

    for (uint32_t page = first_page; page < end; page++) {
        if (halite_discards_add(engine->placement.discards, page) &&
            halite_lookup_find(lookup, page, &place, &ignored) &&
            place.kind == HALITE_PLACE_BLOCK) {
            halite_blocks_discard_page(engine->blocks, place.extent.block);
        }
    }
    for (uint32_t page = first_page, step; engine->options.stage && page < end; page += step) {
        step = MIN(end - page, HALITE_HUGE_PAGES - page % HALITE_HUGE_PAGES);
        halite_stage_discard(engine->options.stage, page, step);
    }
    madvise(host, count * HALITE_PAGE_BYTES, MADV_DONTNEED);
    if (engine->blocks->held_count != held_count) {
        halite_event_signal(engine->wake_fd);
    }
    halite_discards_unblock(engine->placement.discards);
}

struct halite_suspension *halite_engine_suspension(const struct halite_engine *engine)
{
    return engine->suspension;
}

void halite_engine_switch(struct halite_engine *engine, struct halite_queue *queue)
{
    halite_queue_free(atomic_exchange(&engine->next_queue, queue));
    halite_event_signal(engine->wake_fd);
}
