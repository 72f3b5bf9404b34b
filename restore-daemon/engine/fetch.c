/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What to read next, and what to do with the result. Faults come first, then the traced part of
 * the image, then the rest in file order.
 */
#include <errno.h>
#include <poll.h>

#include "halite/base/io.h"
#include "restore-daemon/engine/engine-state.h"

/* Large enough that a disk which manages 200 requests a second streams at its full rate. */
#define STREAM_BYTES MIB
/* Enough to keep a disk busy, and no more: a fault's read queues behind these. */
#define STREAM_DEPTH 2u
#define HURRY_DEPTH 8u
/* Read and not yet installed. Faults may go past it. */
#define BUFFER_BYTES (32 * MIB)
/* For this long the guest has the disk and the processors to itself for its first answers. */
#define HEAD_START_US 400000
/* Fill yields to faults, but for no longer than this at a time. */
#define COLD_PATIENCE_US 50000
/* For this long after another guest needed the disk, all engines together fill only at a trickle.
 */
#define SHARE_QUIET_US 500000
#define SHARE_TRICKLE_US 100000
#define SHARE_PATIENCE_US 2000000
/* A fault's read takes in as much as a modest disk would transfer while the fault waits anyway. */
#define READAHEAD_BYTES_PER_US 100u

const uint8_t *halite_fetch_record(const struct halite_engine *engine, const struct fetch *fetch,
                                   uint32_t block)
{
    return fetch->bytes + (engine->info->blocks[block].offset - fetch->offset);
}

void halite_fetch_release_locked(struct halite_engine *engine, struct fetch *fetch)
{
    if (!fetch || --fetch->references) {
        return;
    }
    if (engine->buffered_bytes >= BUFFER_BYTES) {
        halite_event_signal(engine->wake_fd);
    }
    engine->buffered_bytes -= fetch->length;
    free(fetch);
}

static unsigned total_in_flight(const struct halite_engine *engine)
{
    return engine->in_flight[FETCH_DEMAND] + engine->in_flight[FETCH_HOT] +
           engine->in_flight[FETCH_COLD];
}

/* Returns NULL if memory is short, and the caller comes back later. */
static struct fetch *fetch_new_locked(struct halite_engine *engine, enum fetch_kind kind,
                                      uint32_t first, uint32_t end)
{
    const struct halite_block_info *blocks = engine->info->blocks;
    uint32_t length =
        (uint32_t)(blocks[end - 1].offset + blocks[end - 1].bytes - blocks[first].offset);
    struct fetch *fetch = malloc(sizeof(*fetch) + length);

    if (!fetch) {
        return NULL;
    }
    *fetch = (struct fetch){
        .read = { blocks[first].offset, length, fetch->bytes, kind != FETCH_DEMAND, 0, NULL },
        .kind = kind,
        .first_block = first,
        .block_count = end - first,
        .offset = blocks[first].offset,
        .length = length,
        .references = 1,
        .started_us = halite_now_us(),
    };
    for (uint32_t block = first; block < end; block++) {
        engine->status.stats.lost_blocks -= engine->slots[block].state == BLOCK_LOST;
        engine->slots[block].state = BLOCK_READING;
    }
    engine->buffered_bytes += length;
    engine->status.stats.reads++;
    engine->in_flight[kind]++;
    return fetch;
}

static void submit(struct halite_engine *engine, struct fetch *fetch)
{
    engine->submitted++;
    engine->job.source->submit(engine->job.source, &fetch->read);
}

/* While recording, a block that is absent again after a read is not worth reading ahead. */
static bool is_wanted_locked(const struct halite_engine *engine, uint32_t block)
{
    const struct slot *slot = &engine->slots[block];

    return slot->state == BLOCK_ABSENT && !(engine->shelf && slot->was_read);
}

/* Grows [*first, *end) over wanted blocks, forwards and then backwards, to at most `bytes`. */
static void widen_locked(const struct halite_engine *engine, uint32_t *first, uint32_t *end,
                         uint64_t bytes, bool backwards)
{
    const struct halite_block_info *blocks = engine->info->blocks;
    uint64_t total = blocks[*first].bytes;

    while (*end < engine->info->block_count && is_wanted_locked(engine, *end) &&
           total + blocks[*end].bytes <= bytes) {
        total += blocks[(*end)++].bytes;
    }
    while (backwards && *first && is_wanted_locked(engine, *first - 1) &&
           total + blocks[*first - 1].bytes <= bytes) {
        total += blocks[--*first].bytes;
    }
}

bool halite_fetch_demand(struct halite_engine *engine, uint32_t block)
{
    uint32_t first = block, end = block + 1;
    struct slot *slot = &engine->slots[block];

    if (engine->submitted == HALITE_SOURCE_DEPTH) {
        return false;
    }
    pthread_mutex_lock(&engine->lock);
    if (engine->options.readahead && !slot->was_read && engine->buffered_bytes < 2 * BUFFER_BYTES) {
        widen_locked(engine, &first, &end,
                     MIN(engine->demand_latency_us * READAHEAD_BYTES_PER_US, STREAM_BYTES), true);
    }
    engine->status.stats.demand_blocks += !slot->was_demanded && !slot->was_read;
    slot->was_demanded = true;
    struct fetch *fetch = fetch_new_locked(engine, FETCH_DEMAND, first, end);

    pthread_mutex_unlock(&engine->lock);
    if (fetch) {
        submit(engine, fetch);
    }
    return fetch;
}

/* Moves a cursor to the next block of its kind to read. Returns whether there is one. */
static bool seek_locked(const struct halite_engine *engine, uint32_t *cursor, bool hot)
{
    for (; *cursor < engine->info->block_count; ++*cursor) {
        if (is_wanted_locked(engine, *cursor) &&
            (!hot || engine->info->blocks[*cursor].origin.kind == HALITE_ORIGIN_ACCESS)) {
            return true;
        }
    }
    return false;
}

static void update_share(struct halite_engine *engine)
{
    struct halite_disk_share *share = engine->options.share;
    uint64_t urgent_us = share ? share->urgent_us : 0;

    if (urgent_us != engine->own_urgent_us) {
        engine->others_urgent_us = urgent_us;
    }
    if (share && (engine->in_flight[FETCH_DEMAND] || engine->in_flight[FETCH_HOT])) {
        share->urgent_us = engine->own_urgent_us = halite_now_us();
    }
}

static bool cold_must_wait(struct halite_engine *engine, uint64_t now_us)
{
    struct halite_disk_share *share = engine->options.share;
    uint64_t waited_us = now_us - engine->last_cold_us;

    if ((engine->options.head_start && now_us - engine->started_us < HEAD_START_US) ||
        (engine->in_flight[FETCH_DEMAND] && waited_us < COLD_PATIENCE_US)) {
        return true;
    }
    if (!share || now_us - engine->others_urgent_us >= SHARE_QUIET_US) {
        return false;
    }
    if (now_us - share->cold_us < SHARE_TRICKLE_US && waited_us < SHARE_PATIENCE_US) {
        return true;
    }
    share->cold_us = now_us;
    return false;
}

static struct fetch *next_stream_locked(struct halite_engine *engine, bool *timed)
{
    unsigned streaming = engine->in_flight[FETCH_HOT] + engine->in_flight[FETCH_COLD];
    bool hot = seek_locked(engine, &engine->next_hot, true);
    bool polite = !hot && engine->options.throttle && !engine->hurried;
    unsigned depth = engine->hurried || !engine->options.throttle ? HURRY_DEPTH : STREAM_DEPTH;

    if ((!hot && !seek_locked(engine, &engine->next_cold, false)) || streaming >= depth ||
        engine->buffered_bytes >= BUFFER_BYTES || engine->submitted == HALITE_SOURCE_DEPTH) {
        return NULL;
    }
    uint64_t now_us = halite_now_us();

    if (polite && cold_must_wait(engine, now_us)) {
        *timed = true;
        return NULL;
    }
    uint32_t first = hot ? engine->next_hot : engine->next_cold, end = first + 1;

    widen_locked(engine, &first, &end, STREAM_BYTES, false);
    engine->last_cold_us = now_us;
    struct fetch *fetch = fetch_new_locked(engine, hot ? FETCH_HOT : FETCH_COLD, first, end);

    *timed |= !fetch;
    return fetch;
}

bool halite_fetch_advance(struct halite_engine *engine)
{
    bool timed = engine->retries;

    update_share(engine);
    for (struct fetch **link = &engine->retries; *link;) {
        struct fetch *fetch = *link;

        if (engine->submitted < HALITE_SOURCE_DEPTH && halite_now_us() >= fetch->retry_at_us) {
            *link = fetch->next_retry;
            submit(engine, fetch);
        } else {
            link = &fetch->next_retry;
        }
    }
    while (engine->options.fill || engine->hurried) {
        pthread_mutex_lock(&engine->lock);
        struct fetch *fetch = next_stream_locked(engine, &timed);

        pthread_mutex_unlock(&engine->lock);
        if (!fetch) {
            break;
        }
        submit(engine, fetch);
    }
    return timed;
}

static void retry_later(struct halite_engine *engine, struct fetch *fetch, uint64_t since_us)
{
    uint64_t now_us = halite_now_us();

    fetch->failing_since_us = since_us;
    fetch->retry_at_us = now_us + halite_read_retry_wait_us(now_us - since_us);
    fetch->next_retry = engine->retries;
    engine->retries = fetch;
}

static void retire_locked(struct halite_engine *engine, struct fetch *fetch)
{
    engine->in_flight[fetch->kind]--;
    halite_fetch_release_locked(engine, fetch);
}

/* Retries each block by itself, so that one bad sector loses one block. */
static void fail(struct halite_engine *engine, struct fetch *fetch)
{
    uint64_t now_us = halite_now_us();
    uint64_t since_us = fetch->failing_since_us ? fetch->failing_since_us : now_us;
    bool expired = now_us - since_us >= engine->options.retry_ms * UINT64_C(1000);
    struct halite_error cause;

    if (!expired && fetch->block_count == 1) {
        retry_later(engine, fetch, since_us);
        return;
    }
    pthread_mutex_lock(&engine->lock);
    for (uint32_t i = 0, block = fetch->first_block; i < fetch->block_count; i++, block++) {
        struct fetch *single =
            fetch->block_count > 1 ? fetch_new_locked(engine, fetch->kind, block, block + 1) : NULL;

        if (single) {
            retry_later(engine, single, since_us);
            continue;
        }
        if (fetch->read.result) {
            halite_error_set_errno(&cause, -fetch->read.result,
                                   "block %u: cannot read it, after trying for %u ms", block,
                                   engine->options.retry_ms);
        } else {
            halite_error_set(&cause, HALITE_CORRUPT, "block %u: the image has been cut short",
                             block);
        }
        halite_engine_settle_locked(engine, block, &cause);
    }
    retire_locked(engine, fetch);
    pthread_mutex_unlock(&engine->lock);
}

static bool complete(struct halite_engine *engine, struct fetch *fetch, struct halite_error *err)
{
    bool good = !engine->shelf || halite_faults_shelve(engine, fetch, err);

    if (fetch->kind == FETCH_DEMAND && !engine->slots[fetch->first_block].was_read) {
        engine->demand_latency_us =
            (7 * engine->demand_latency_us + halite_now_us() - fetch->started_us) / 8;
    }
    pthread_mutex_lock(&engine->lock);
    for (uint32_t i = 0, block = fetch->first_block; i < fetch->block_count; i++, block++) {
        struct slot *slot = &engine->slots[block];
        bool hot = engine->info->blocks[block].origin.kind == HALITE_ORIGIN_ACCESS;

        engine->status.stats.read_bytes += slot->was_read ? 0 : engine->info->blocks[block].bytes;
        slot->was_read = true;
        if (engine->shelf) {
            slot->state = BLOCK_ABSENT;
            continue;
        }
        slot->fetch = fetch;
        fetch->references++;
        halite_pool_add_locked(
            engine, block, hot || fetch->kind == FETCH_DEMAND ? QUEUE_FOREGROUND : QUEUE_BACKGROUND,
            false);
    }
    retire_locked(engine, fetch);
    pthread_mutex_unlock(&engine->lock);
    return good;
}

bool halite_fetch_reap(struct halite_engine *engine, struct halite_error *err)
{
    struct halite_source *source = engine->job.source;

    for (struct halite_read *read; engine->submitted && (read = source->reap(source));) {
        struct fetch *fetch = (struct fetch *)read;

        engine->submitted--;
        if (read->result <= 0) {
            fail(engine, fetch);
        } else if ((uint32_t)read->result < read->length) {
            read->offset += (uint32_t)read->result;
            read->buffer += read->result;
            read->length -= (uint32_t)read->result;
            submit(engine, fetch);
        } else if (!complete(engine, fetch, err)) {
            return false;
        }
    }
    return true;
}

void halite_fetch_drain(struct halite_engine *engine)
{
    struct halite_source *source = engine->job.source;

    while (total_in_flight(engine)) {
        struct fetch *fetch = engine->retries;

        if (fetch) {
            engine->retries = fetch->next_retry;
        } else if (!(fetch = (struct fetch *)source->reap(source))) {
            poll(&(struct pollfd){ .fd = source->ready_fd, .events = POLLIN }, 1, -1);
            continue;
        }
        pthread_mutex_lock(&engine->lock);
        retire_locked(engine, fetch);
        pthread_mutex_unlock(&engine->lock);
    }
}
