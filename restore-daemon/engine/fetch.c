/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/fetch.h"

#include "halite/base/util.h"
#include "restore-daemon/engine/pace.h"

/* Large enough that a disk which manages 200 requests a second streams at its full rate. */
#define STREAM_BYTES MIB
/* Enough to keep a disk busy, and no more: a fault's read queues behind these. */
#define STREAM_DEPTH 2u
#define HURRY_DEPTH 8u
/* Read and not yet placed. Faults may go past it. */
#define BUFFER_BYTES (32 * MIB)
/* A fault's read takes in as much as a modest disk would transfer while the fault waits anyway. */
#define READAHEAD_BYTES_PER_US 100u
/* A page map up to this size is read at once; a larger one part by part, as faults need it. */
#define WHOLE_MAP_BYTES (2 * MIB)

enum kind {
    DEMAND, /* For a fault. */
    RETRY,
    HOT, /* The traced part of the image. */
    COLD,
    MAP,
    KINDS,
};

/* One read of adjacent blocks, or of parts of the page map. */
struct flight {
    const struct halite_read *read;
    enum kind kind;
    uint32_t first, end;
    uint64_t started_us;
};

struct halite_fetch {
    struct halite_blocks *blocks;
    const struct halite_image_info *info;
    struct halite_lookup *lookup;
    const struct halite_engine_options *options;
    struct halite_queue *queue; /* NULL once it has ended. */

    struct flight flights[HALITE_QUEUE_DEPTH];
    unsigned flight_count, in_flight[KINDS];
    uint32_t next_hot, next_cold, checked_parts;
    bool cold_is_due;
    uint64_t demand_latency_us; /* A moving average. */
    struct halite_pace pace;
    struct halite_retry outage; /* While no read works, only faults go faster than this. */
    struct halite_failure *map_failures[];
};

struct halite_fetch *halite_fetch_new(struct halite_blocks *blocks, struct halite_lookup *lookup,
                                      const struct halite_engine_options *options,
                                      struct halite_error *err)
{
    struct halite_fetch *fetch =
        halite_alloc(1, sizeof(*fetch) + blocks->info->part_count * sizeof(void *), err);

    if (fetch) {
        fetch->blocks = blocks;
        fetch->info = blocks->info;
        fetch->lookup = lookup;
        fetch->options = options;
        halite_pace_init(&fetch->pace, options);
    }
    return fetch;
}

void halite_fetch_free(struct halite_fetch *fetch)
{
    if (!fetch) {
        return;
    }
    for (uint32_t i = 0; i < fetch->info->part_count; i++) {
        free(fetch->map_failures[i]);
    }
    halite_queue_free(fetch->queue);
    free(fetch);
}

/* If it cannot start, the caller comes back later. */
static bool take_off(struct halite_fetch *fetch, struct flight flight, uint64_t offset,
                     uint64_t length)
{
    flight.started_us = halite_now_us();
    flight.read = halite_queue_submit(fetch->queue, offset, (uint32_t)length,
                                      flight.kind != DEMAND && flight.kind != MAP);
    if (flight.read) {
        fetch->flights[fetch->flight_count++] = flight;
        fetch->in_flight[flight.kind]++;
    }
    return flight.read;
}

static struct flight land(struct halite_fetch *fetch, const struct halite_read *read)
{
    struct flight *slot = fetch->flights;

    while (slot->read != read) {
        slot++;
    }
    struct flight flight = *slot;

    *slot = fetch->flights[--fetch->flight_count];
    fetch->in_flight[flight.kind]--;
    return flight;
}

static bool read_blocks(struct halite_fetch *fetch, enum kind kind, uint32_t first, uint32_t end)
{
    const struct halite_block_info *blocks = fetch->info->blocks;

    /* It has failed, so it comes alone. */
    if (fetch->blocks->slots[first].is_held) {
        halite_blocks_move(fetch->blocks, first, HALITE_BLOCK_URGENT);
        return true;
    }
    if (!take_off(fetch, (struct flight){ .kind = kind, .first = first, .end = end },
                  blocks[first].offset,
                  blocks[end - 1].offset + blocks[end - 1].bytes - blocks[first].offset)) {
        return false;
    }
    for (uint32_t block = first; block < end; block++) {
        halite_blocks_move(fetch->blocks, block, HALITE_BLOCK_READING);
    }
    fetch->blocks->stats.reads++;
    return true;
}

void halite_fetch_rewind(struct halite_fetch *fetch)
{
    fetch->next_hot = fetch->next_cold = 0;
}

static void drop_queue(struct halite_fetch *fetch)
{
    while (fetch->flight_count) {
        struct flight flight = land(fetch, fetch->flights[0].read);

        for (uint32_t block = flight.first; flight.kind != MAP && block < flight.end; block++) {
            halite_blocks_move(fetch->blocks, block,
                               fetch->blocks->slots[block].failure ? HALITE_BLOCK_FAILED
                                                                   : HALITE_BLOCK_ABSENT);
        }
    }
    halite_queue_free(TAKE(fetch->queue));
    fetch->outage = (struct halite_retry){ 0 };
}

void halite_fetch_use(struct halite_fetch *fetch, struct halite_queue *queue)
{
    uint64_t offset, length = halite_lookup_lacks(fetch->lookup, &offset);

    drop_queue(fetch);
    fetch->queue = queue;
    halite_fetch_rewind(fetch);
    if (length && length <= WHOLE_MAP_BYTES) {
        take_off(fetch, (struct flight){ .kind = MAP, .end = fetch->info->part_count }, offset,
                 length);
    }
}

int halite_fetch_ready_fd(const struct halite_fetch *fetch)
{
    return fetch->queue ? halite_queue_ready_fd(fetch->queue) : -1;
}

/* While recording, a block that is absent again after a read is not worth reading ahead. */
static bool is_wanted(const struct halite_fetch *fetch, uint32_t block)
{
    const struct halite_slot *slot = &fetch->blocks->slots[block];

    return slot->state == HALITE_BLOCK_ABSENT && !(fetch->options->record && slot->was_read);
}

/* The index lies between an image's own blocks and those that it borrows. */
static bool adjoins_previous(const struct halite_block_info *block)
{
    return block->offset == block[-1].offset + block[-1].bytes;
}

/* Grows [*first, *end) over wanted blocks, forwards and then backwards, to at most `bytes`. */
static void widen(const struct halite_fetch *fetch, uint32_t *first, uint32_t *end, uint64_t bytes,
                  bool backwards)
{
    const struct halite_block_info *blocks = fetch->info->blocks;
    uint64_t total = blocks[*first].bytes;

    while (*end < fetch->info->block_count && is_wanted(fetch, *end) &&
           adjoins_previous(&blocks[*end]) && total + blocks[*end].bytes <= bytes) {
        total += blocks[(*end)++].bytes;
    }
    while (backwards && *first && is_wanted(fetch, *first - 1) &&
           adjoins_previous(&blocks[*first]) && total + blocks[*first - 1].bytes <= bytes) {
        total += blocks[--*first].bytes;
    }
}

void halite_fetch_demand(struct halite_fetch *fetch, uint32_t block)
{
    struct halite_slot *slot = &fetch->blocks->slots[block];
    uint32_t first = block, end = block + 1;

    if (fetch->options->readahead && !slot->was_read && !slot->failure &&
        fetch->blocks->buffered_bytes < 2 * BUFFER_BYTES) {
        widen(fetch, &first, &end,
              MIN(fetch->demand_latency_us * READAHEAD_BYTES_PER_US, STREAM_BYTES), true);
    }
    fetch->blocks->stats.demand_blocks += !slot->was_demanded && !slot->was_read;
    slot->was_demanded = true;
    read_blocks(fetch, DEMAND, first, end);
}

void halite_fetch_demand_map(struct halite_fetch *fetch, uint32_t part)
{
    for (unsigned i = 0; i < fetch->flight_count; i++) {
        const struct flight *flight = &fetch->flights[i];

        if (flight->kind == MAP && flight->first <= part && part < flight->end) {
            return;
        }
    }
    take_off(fetch, (struct flight){ .kind = MAP, .first = part, .end = part + 1 },
             fetch->info->parts[part].offset, fetch->info->parts[part].bytes);
}

bool halite_fetch_ask_for_map(struct halite_fetch *fetch, uint32_t part)
{
    const struct halite_failure *failure = fetch->map_failures[part];

    if (!failure || (!failure->is_lost && !halite_retry_wait_us(&failure->retry))) {
        halite_fetch_demand_map(fetch, part);
    }
    return !failure || !failure->is_lost;
}

enum halite_fetch_ending halite_fetch_end(struct halite_fetch *fetch)
{
    uint32_t part = fetch->checked_parts;
    struct halite_place place;

    if (part == fetch->info->part_count) {
        drop_queue(fetch);
        return HALITE_FETCH_ENDED;
    }
    if (!halite_fetch_find(fetch, fetch->info->parts[part].number * HALITE_MAP_PART_PAGES, &place,
                           IGNORE_ERROR)) {
        return HALITE_FETCH_MAP_IS_LOST;
    }
    if (place.kind == HALITE_PLACE_UNKNOWN) {
        return halite_fetch_ask_for_map(fetch, part) ? HALITE_FETCH_WAITING
                                                     : HALITE_FETCH_MAP_IS_LOST;
    }
    fetch->checked_parts++;
    return HALITE_FETCH_CHECKING;
}

bool halite_fetch_find(struct halite_fetch *fetch, uint32_t page, struct halite_place *place,
                       struct halite_error *err)
{
    struct halite_error cause;

    return halite_lookup_find(fetch->lookup, page, place, &cause) ||
           halite_failure_note(&fetch->map_failures[place->part], &cause, 0, err);
}

const struct halite_failure *halite_fetch_map_failure(const struct halite_fetch *fetch,
                                                      uint32_t part)
{
    return fetch->map_failures[part];
}

/* Each by itself, so that one bad sector loses one block. Returns whether any is left. */
static bool retry_failed(struct halite_fetch *fetch)
{
    for (;;) {
        uint32_t block = halite_blocks_first(fetch->blocks, HALITE_BLOCK_FAILED);

        if (block == HALITE_NO_BLOCK) {
            return false;
        }
        if (fetch->in_flight[RETRY] >= (fetch->outage.since_us ? 1 : HURRY_DEPTH) ||
            fetch->blocks->buffered_bytes >= BUFFER_BYTES ||
            halite_retry_wait_us(&fetch->blocks->slots[block].failure->retry) ||
            !read_blocks(fetch, RETRY, block, block + 1)) {
            return true;
        }
    }
}

/* Moves a cursor to the next block of its kind to read. Returns whether there is one. */
static bool seek(const struct halite_fetch *fetch, uint32_t *cursor, bool hot)
{
    for (; *cursor < fetch->info->block_count; ++*cursor) {
        if (is_wanted(fetch, *cursor) && (!hot || halite_blocks_is_hot(fetch->blocks, *cursor))) {
            return true;
        }
    }
    return false;
}

/* Returns whether it waits for time to pass. */
static bool stream(struct halite_fetch *fetch)
{
    bool throttle = fetch->options->throttle;

    while (fetch->in_flight[HOT] + fetch->in_flight[COLD] <
               (throttle ? STREAM_DEPTH : HURRY_DEPTH) &&
           fetch->blocks->buffered_bytes < BUFFER_BYTES) {
        bool hot = seek(fetch, &fetch->next_hot, true);

        if (!hot && !seek(fetch, &fetch->next_cold, false)) {
            break;
        }
        uint32_t first = hot ? fetch->next_hot : fetch->next_cold, end = first + 1;

        if (!hot && throttle && !halite_pace_take_turn(&fetch->pace, fetch->in_flight[DEMAND])) {
            return true;
        }
        if (!hot && fetch->options->hand_over && !fetch->options->record) {
            fetch->cold_is_due = true;
            break;
        }
        widen(fetch, &first, &end, STREAM_BYTES, false);
        /* Late touches leave traced blocks among the others, which a worker would unpack too. */
        for (uint32_t block = first; hot && block < end; block++) {
            end = halite_blocks_is_hot(fetch->blocks, block) ? end : block;
        }
        if (!read_blocks(fetch, hot ? HOT : COLD, first, end)) {
            return true;
        }
    }
    return false;
}

bool halite_fetch_cold_is_due(const struct halite_fetch *fetch)
{
    return fetch->cold_is_due;
}

bool halite_fetch_advance(struct halite_fetch *fetch)
{
    halite_pace_share(&fetch->pace, fetch->in_flight[DEMAND] || fetch->in_flight[HOT]);
    if (halite_retry_wait_us(&fetch->outage)) {
        return true;
    }
    bool timed = retry_failed(fetch);

    return (fetch->options->fill && stream(fetch)) || timed;
}

static bool fail(struct halite_fetch *fetch, struct flight flight, struct halite_error *err)
{
    uint32_t limit_ms = flight.end - flight.first == 1 ? fetch->options->retry_ms : HALITE_NO_LIMIT;
    bool good = true;

    halite_retry_fail(&fetch->outage, HALITE_NO_LIMIT);
    for (uint32_t i = flight.first; good && i < flight.end; i++) {
        struct halite_error cause = flight.read->error;

        if (flight.kind == MAP) {
            halite_error_prefix(&cause, "the page map");
            good = halite_failure_note(&fetch->map_failures[i], &cause, limit_ms, err);
        } else {
            halite_error_prefix(&cause, "block %u", i);
            good = halite_blocks_fail(fetch->blocks, i, &cause, limit_ms, err);
        }
    }
    return good;
}

static bool take_result(struct halite_fetch *fetch, struct halite_read *taken,
                        struct halite_error *err)
{
    AUTO_FREE struct halite_read *read = taken;
    struct flight flight = land(fetch, read);

    if (read->error.code != HALITE_OK) {
        return fail(fetch, flight, err);
    }
    fetch->outage = (struct halite_retry){ 0 };
    if (flight.kind == MAP) {
        return halite_lookup_feed(fetch->lookup, read->offset, read->bytes, read->length, err);
    }
    if (flight.kind == DEMAND && !fetch->blocks->slots[flight.first].was_read) {
        uint64_t latency_us = halite_now_us() - flight.started_us;

        fetch->demand_latency_us = (7 * fetch->demand_latency_us + latency_us) / 8;
        halite_pace_note_demand(&fetch->pace, latency_us);
    }
    /* A fault takes its own block in any state. Its neighbours can wait packed like any other. */
    bool urgent = flight.kind == RETRY ||
                  (flight.kind == DEMAND && fetch->options->unpack == HALITE_UNPACK_AT_ONCE);

    return halite_blocks_arrive(fetch->blocks, flight.first, flight.end, TAKE(read), urgent, err);
}

bool halite_fetch_reap(struct halite_fetch *fetch, struct halite_error *err)
{
    for (struct halite_read *read; fetch->queue && (read = halite_queue_reap(fetch->queue));) {
        if (!take_result(fetch, read, err)) {
            return false;
        }
    }
    return true;
}
