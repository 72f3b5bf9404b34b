/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * The threads that decompress and install whole blocks. Where the engine may lower a thread's
 * priority, cold memory has threads of its own, and fills in the time that the guest leaves.
 */
#include "halite/format/unpack.h"
#include "restore-daemon/engine/engine-state.h"

/* However busy the host, the fill keeps up this pace, at normal priority if it has to. */
#define MIN_PAGES_PER_MS 48u /* About 190 MiB/s. */
#define PROMOTION_BLOCKS 16u

DEFINE_AUTO(halite_block)
DEFINE_AUTO(halite_unpacker)

static bool has_background(const struct halite_engine *engine)
{
    return engine->options.demote && engine->options.throttle;
}

void halite_pool_add_locked(struct halite_engine *engine, uint32_t block, enum queue_id id,
                            bool first)
{
    struct queue *queue = &engine->queues[id];
    struct slot *slot = &engine->slots[block];

    slot->state = BLOCK_QUEUED;
    slot->queue = (uint8_t)id;
    slot->previous = first ? HALITE_NO_BLOCK : queue->tail;
    slot->next = first ? queue->head : HALITE_NO_BLOCK;
    *(slot->previous == HALITE_NO_BLOCK ? &queue->head : &engine->slots[slot->previous].next) =
        block;
    *(slot->next == HALITE_NO_BLOCK ? &queue->tail : &engine->slots[slot->next].previous) = block;
    if (!has_background(engine) || engine->hurried) {
        queue = &engine->queues[QUEUE_FOREGROUND];
    }
    pthread_cond_signal(&queue->has_work);
}

void halite_pool_claim_locked(struct halite_engine *engine, uint32_t block)
{
    struct slot *slot = &engine->slots[block];
    struct queue *queue = &engine->queues[slot->queue];

    *(slot->previous == HALITE_NO_BLOCK ? &queue->head : &engine->slots[slot->previous].next) =
        slot->next;
    *(slot->next == HALITE_NO_BLOCK ? &queue->tail : &engine->slots[slot->next].previous) =
        slot->previous;
    slot->state = BLOCK_CLAIMED;
}

bool halite_pool_promote(struct halite_engine *engine)
{
    uint64_t due = (halite_now_us() - engine->started_us) / 1000 * MIN_PAGES_PER_MS;
    const struct queue *background = &engine->queues[QUEUE_BACKGROUND];

    pthread_mutex_lock(&engine->lock);
    /* Only while the foreground has nothing, so that what was promoted before has been counted. */
    uint64_t pages = engine->queues[QUEUE_FOREGROUND].head == HALITE_NO_BLOCK
                         ? engine->status.stats.installed_pages
                         : due;

    for (unsigned i = 0; i < PROMOTION_BLOCKS && pages < due && background->head != HALITE_NO_BLOCK;
         i++) {
        uint32_t block = background->head;

        pages += engine->info->blocks[block].page_count;
        halite_pool_claim_locked(engine, block);
        halite_pool_add_locked(engine, block, QUEUE_FOREGROUND, false);
    }
    bool has_work = background->head != HALITE_NO_BLOCK;

    pthread_mutex_unlock(&engine->lock);
    return has_work;
}

static uint32_t wait_for_block_locked(struct halite_engine *engine, enum queue_id id)
{
    while (!engine->pool_stopping) {
        uint32_t block = engine->queues[id].head;

        if (block == HALITE_NO_BLOCK && (!has_background(engine) || engine->hurried)) {
            block = engine->queues[QUEUE_BACKGROUND].head;
        }
        if (block != HALITE_NO_BLOCK) {
            halite_pool_claim_locked(engine, block);
            return block;
        }
        pthread_cond_wait(&engine->queues[id].has_work, &engine->lock);
    }
    return HALITE_NO_BLOCK;
}

static bool install(struct halite_engine *engine, uint32_t number, const struct fetch *fetch,
                    struct halite_unpacker *unpacker, struct halite_error *err)
{
    AUTO(halite_block) *block = halite_reader_decode(
        engine->job.reader, number, halite_fetch_record(engine, fetch, number), err);

    return block && (halite_unpacker_run(unpacker, block, &engine->installer, err) ||
                     halite_fail_prefix(err, "block %u", number));
}

static void work(struct halite_engine *engine, enum queue_id id)
{
    struct halite_error err;
    AUTO(halite_unpacker) *unpacker = halite_unpacker_new(&err);

    if (!unpacker) {
        halite_engine_abort(engine, &err);
        return;
    }
    pthread_mutex_lock(&engine->lock);
    for (uint32_t block; (block = wait_for_block_locked(engine, id)) != HALITE_NO_BLOCK;) {
        const struct fetch *fetch = engine->slots[block].fetch;

        pthread_mutex_unlock(&engine->lock);
        bool good = install(engine, block, fetch, unpacker, &err);

        pthread_mutex_lock(&engine->lock);
        halite_engine_settle_locked(engine, block, good ? NULL : &err);
    }
    pthread_mutex_unlock(&engine->lock);
}

static void *run_foreground(void *opaque)
{
    work(opaque, QUEUE_FOREGROUND);
    return NULL;
}

static void *run_background(void *opaque)
{
    struct halite_engine *engine = opaque;

    engine->options.demote();
    work(engine, QUEUE_BACKGROUND);
    return NULL;
}

bool halite_pool_start(struct halite_engine *engine, struct halite_error *err)
{
    unsigned cpus = halite_cpu_count(), each = MIN(cpus, POOL_MAX_THREADS);

    for (; engine->pool_count < (has_background(engine) ? 2 * each : each); engine->pool_count++) {
        bool background = engine->pool_count >= each;

        if (!halite_thread_start(&engine->pool[engine->pool_count],
                                 background ? "halite-fill" : "halite-install",
                                 background ? run_background : run_foreground, engine, err)) {
            return false;
        }
    }
    return true;
}

void halite_pool_stop(struct halite_engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    engine->pool_stopping = true;
    for (size_t i = 0; i < QUEUE_COUNT; i++) {
        pthread_cond_broadcast(&engine->queues[i].has_work);
    }
    pthread_mutex_unlock(&engine->lock);
    while (engine->pool_count) {
        pthread_join(engine->pool[--engine->pool_count], NULL);
    }
}
