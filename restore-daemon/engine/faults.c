/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Takes faults and answers them. A fault stays a waiter until its page is in place. */
#include "halite/format/record.h"
#include "halite/format/unpack.h"
#include "halite/host/uffd.h"
#include "restore-daemon/engine/engine-state.h"
#include "restore-daemon/engine/shelf.h"

#define FAULT_BATCH 32u
/* More than any guest has threads. */
#define MAX_WAITERS 65536u
/* A guest that takes one fresh page soon takes its neighbours, and zero pages cost nothing. */
#define ZERO_WINDOW_PAGES 64u

DEFINE_AUTO(halite_block)

enum outcome {
    OUTCOME_WAITING,
    OUTCOME_ANSWERED,
    OUTCOME_FAILED
};

static enum outcome answered_if(bool good)
{
    return good ? OUTCOME_ANSWERED : OUTCOME_FAILED;
}

/* Placing a page wakes all who wait for it, and a thread that is woken early faults again. */
static bool is_awaited(const struct halite_engine *engine, uint32_t page)
{
    for (size_t i = 0; i < engine->waiter_count; i++) {
        if (engine->waiters[i].page == page) {
            return true;
        }
    }
    return false;
}

bool halite_faults_take(struct halite_engine *engine, struct halite_error *err)
{
    struct halite_fault faults[FAULT_BATCH];
    int count = halite_uffd_read(engine->job.uffd, faults, FAULT_BATCH, err);
    uint64_t now_us = halite_now_us();

    if (count < 0 || !halite_grow(&engine->waiters, &engine->waiter_capacity,
                                  engine->waiter_count + FAULT_BATCH, sizeof(struct waiter), err)) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        uint32_t page =
            halite_machine_page_mapped(engine->machine, engine->job.addresses, faults[i].address);

        if (page == HALITE_NO_PAGE) {
            return halite_fail(err, HALITE_INVALID, "a fault lies outside the image's RAM");
        }
        if (is_awaited(engine, page)) {
            continue;
        }
        if (engine->waiter_count == MAX_WAITERS) {
            return halite_fail(err, HALITE_UNSUPPORTED, "too many faults are waiting at once");
        }
        engine->waiters[engine->waiter_count++] = (struct waiter){
            .page = page,
            .thread_id = faults[i].thread_id,
            .block = HALITE_NO_BLOCK,
            .since_us = now_us,
        };
    }
    return true;
}

static void note(struct halite_engine *engine, const struct waiter *waiter)
{
    struct halite_touch touch = { waiter->page, waiter->thread_id };
    struct halite_error ignored; /* A touch that cannot be noted costs only order. */

    pthread_mutex_lock(&engine->lock);
    if (engine->touches.count < engine->machine->page_count) {
        halite_trace_add(&engine->touches, touch, &ignored);
    }
    pthread_mutex_unlock(&engine->lock);
}

/* Answers a fault on a zero page, or else finds its block. */
static enum outcome look_up(struct halite_engine *engine, struct waiter *waiter,
                            struct halite_error *err)
{
    const struct halite_ram_block *ram = halite_machine_block_of(engine->machine, waiter->page);
    uint32_t window = engine->shelf ? engine->info->memory_block_pages : ZERO_WINDOW_PAGES;
    uint32_t first = waiter->page & ~(window - 1);
    uint32_t end = MIN(first + window, ram->first_page + ram->page_count);
    struct halite_extent extent;

    for (;; first = extent.first_page + extent.page_count) {
        if (!halite_reader_next_extent(engine->job.reader, first, &extent, err)) {
            bool retry = err->code == HALITE_IO && halite_now_us() - waiter->since_us <
                                                       engine->options.retry_ms * UINT64_C(1000);

            return retry ? OUTCOME_WAITING : OUTCOME_FAILED;
        }
        if (extent.first_page > waiter->page) {
            break;
        }
        if (waiter->page - extent.first_page < extent.page_count) {
            waiter->block = extent.block;
            note(engine, waiter);
            return OUTCOME_WAITING;
        }
    }
    if (engine->shelf) {
        note(engine, waiter);
    }
    return answered_if(
        engine->installer.put(engine, first, MIN(end, extent.first_page) - first, NULL, err));
}

static const struct halite_unit *find_unit(const struct halite_block *block, uint32_t page,
                                           uint32_t *slot, struct halite_error *err)
{
    const struct halite_unit *unit = halite_block_find(block, page, slot);

    if (!unit) {
        (void)halite_fail_malformed(err, "page map");
    }
    return unit;
}

/* Installs the faulting page and what the unit, whose pages are `bytes`, has of its memory block.
 */
static bool put_memory_block(struct halite_engine *engine, const struct halite_block *block,
                             const struct halite_unit *unit, uint32_t slot, uint32_t page,
                             const uint8_t *bytes, struct halite_error *err)
{
    const uint32_t *pages = block->pages + unit->first_slot;
    uint32_t size = engine->info->memory_block_pages;
    uint32_t first = slot - unit->first_slot, end = first + 1;

    /* A copy's neighbours in the unit are those of its original. */
    if (pages[first] == page) {
        while (first && page % size && pages[first - 1] == page - 1) {
            first--;
            page--;
        }
        while (end < unit->page_count && pages[end] % size && pages[end] == pages[end - 1] + 1) {
            end++;
        }
    }
    return engine->installer.put(engine, page, end - first, bytes + first * HALITE_PAGE_BYTES, err);
}

static void count_fault(struct halite_engine *engine, struct waiter *waiter)
{
    struct halite_engine_stats *stats = &engine->status.stats;

    if (waiter->counted) {
        return;
    }
    waiter->counted = true;
    pthread_mutex_lock(&engine->lock);
    if (waiter->block == HALITE_NO_BLOCK) {
        stats->zero_faults++;
    } else {
        halite_fault_stats_add(&stats->faults, halite_now_us() - waiter->since_us);
    }
    pthread_mutex_unlock(&engine->lock);
}

/* Wakes the vCPU, then installs the rest of the unit while it is at hand. */
static bool answer_from_record(struct halite_engine *engine, struct waiter *waiter,
                               const uint8_t *record, bool *whole, struct halite_error *err)
{
    AUTO(halite_block) *block =
        halite_reader_decode(engine->job.reader, waiter->block, record, err);
    uint32_t slot;
    const struct halite_unit *unit = block ? find_unit(block, waiter->page, &slot, err) : NULL;
    const uint8_t *bytes = unit ? halite_unpacker_expand(engine->unpacker, block, unit, err) : NULL;

    if (!bytes || !put_memory_block(engine, block, unit, slot, waiter->page, bytes, err)) {
        return false;
    }
    count_fault(engine, waiter);
    *whole = block->unit_count == 1;
    return halite_unit_deliver(block, unit, bytes, &engine->installer, err);
}

/* The pool may be at the same block. It could be far from this page, or starved, so do not wait. */
static enum outcome answer_loaded_locked(struct halite_engine *engine, struct waiter *waiter,
                                         struct halite_error *err)
{
    struct slot *slot = &engine->slots[waiter->block];
    struct fetch *fetch = slot->fetch;
    bool ours = slot->state == BLOCK_QUEUED, whole = false;

    if (ours) {
        halite_pool_claim_locked(engine, waiter->block);
    }
    fetch->references++;
    pthread_mutex_unlock(&engine->lock);
    bool good = answer_from_record(engine, waiter,
                                   halite_fetch_record(engine, fetch, waiter->block), &whole, err);

    pthread_mutex_lock(&engine->lock);
    halite_fetch_release_locked(engine, fetch);
    if (ours && good && whole) {
        halite_engine_settle_locked(engine, waiter->block, NULL);
    } else if (ours && good) {
        halite_pool_add_locked(engine, waiter->block, QUEUE_FOREGROUND, true);
    }
    return answered_if(good);
}

static bool answer_from_shelf(struct halite_engine *engine, const struct waiter *waiter,
                              const struct halite_shelved *shelved, struct halite_error *err)
{
    uint32_t slot;
    const struct halite_unit *unit = find_unit(shelved->block, waiter->page, &slot, err);

    return unit && put_memory_block(engine, shelved->block, unit, slot, waiter->page,
                                    shelved->bytes + unit->first_slot * HALITE_PAGE_BYTES, err);
}

static enum outcome advance(struct halite_engine *engine, struct waiter *waiter,
                            struct halite_error *err)
{
    enum outcome outcome = OUTCOME_WAITING;

    if (waiter->block == HALITE_NO_BLOCK) {
        outcome = look_up(engine, waiter, err);
        if (waiter->block == HALITE_NO_BLOCK) {
            return outcome;
        }
    }
    const struct halite_shelved *shelved =
        engine->shelf ? halite_shelf_find(engine->shelf, waiter->block) : NULL;

    if (shelved) {
        return answered_if(answer_from_shelf(engine, waiter, shelved, err));
    }
    pthread_mutex_lock(&engine->lock);
    enum block_state state = engine->slots[waiter->block].state;

    if (state == BLOCK_QUEUED || state == BLOCK_CLAIMED) {
        outcome = answer_loaded_locked(engine, waiter, err);
    } else if (state == BLOCK_DONE) {
        /* Installing the page woke its waiters. */
        outcome = OUTCOME_ANSWERED;
    } else if (state == BLOCK_LOST && waiter->fetched) {
        *err = engine->status.error;
        outcome = OUTCOME_FAILED;
    }
    pthread_mutex_unlock(&engine->lock);

    if (outcome == OUTCOME_WAITING) {
        waiter->fetched = state == BLOCK_READING || halite_fetch_demand(engine, waiter->block);
    }
    return outcome;
}

bool halite_faults_advance(struct halite_engine *engine, struct halite_error *err)
{
    size_t kept = 0;

    for (size_t i = 0; i < engine->waiter_count; i++) {
        struct waiter *waiter = &engine->waiters[i];

        switch (advance(engine, waiter, err)) {
        case OUTCOME_WAITING:
            engine->waiters[kept++] = *waiter;
            break;
        case OUTCOME_ANSWERED:
            count_fault(engine, waiter);
            break;
        case OUTCOME_FAILED:
            return false;
        }
    }
    engine->waiter_count = kept;
    return true;
}

bool halite_faults_shelve(struct halite_engine *engine, const struct fetch *fetch,
                          struct halite_error *err)
{
    for (size_t i = 0; i < engine->waiter_count; i++) {
        uint32_t number = engine->waiters[i].block;

        if (number - fetch->first_block >= fetch->block_count ||
            halite_shelf_find(engine->shelf, number)) {
            continue;
        }
        struct halite_block *block = halite_reader_decode(
            engine->job.reader, number, halite_fetch_record(engine, fetch, number), err);

        if (!block || !halite_shelf_add(engine->shelf, number, block, engine->unpacker, err)) {
            return false;
        }
    }
    return true;
}
