/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/dispatch.h"

#include <limits.h>

#include "halite/base/util.h"
#include "halite/host/huge.h"
#include "restore-daemon/engine/pool.h"
#include "restore-daemon/engine/stage.h"

/* However busy the host, a fill at low priority keeps up this pace, at normal priority if need be.
 */
#define MIN_PAGES_PER_MS 48u /* About 190 MiB/s. */
/* A fault waits for so many. */
#define PACKS_AT_A_TIME 4u
#define ALL_THREADS UINT_MAX

struct halite_dispatch {
    struct halite_blocks *blocks;
    const struct halite_engine_options *options;
    struct halite_pool *foreground, *background; /* There may be no background. */
    uint64_t started_us;

    const struct halite_reader *reader;
    uint64_t excess_pages;
    struct halite_idle_time idle;
};
DEFINE_AUTO(halite_dispatch)

/*
 * Packed blocks and the unfilled part of staged frames both stand for memory that is still to come.
 * Together they may be larger than that only by so many pages, so that what hardly compresses is
 * not held twice. It is more where zero pages leave room within the guest's size.
 */
static uint64_t excess_allowance(const struct halite_blocks *blocks,
                                 const struct halite_machine *machine)
{
    uint64_t stored = MIN(blocks->stored_pages, machine->page_count);

    return halite_frames_allowance(machine) + MIN(stored, machine->page_count - stored) / 8;
}

struct halite_dispatch *halite_dispatch_new(struct halite_blocks *blocks,
                                            struct halite_placement *placement,
                                            const struct halite_engine_options *options,
                                            int done_fd, struct halite_error *err)
{
    AUTO(halite_dispatch) *self = halite_alloc(1, sizeof(*self), err);

    if (!self || !(self->foreground = halite_pool_new(placement, NULL, done_fd, err)) ||
        (options->demote && options->throttle &&
         !(self->background = halite_pool_new(placement, options->demote, done_fd, err)))) {
        return NULL;
    }
    self->blocks = blocks;
    self->options = options;
    self->started_us = halite_now_us();
    self->reader = placement->reader;
    self->idle = options->idle;
    self->excess_pages = excess_allowance(blocks, halite_reader_machine(placement->reader));
    return TAKE(self);
}

void halite_dispatch_free(struct halite_dispatch *dispatch)
{
    if (dispatch) {
        halite_pool_free(dispatch->foreground);
        halite_pool_free(dispatch->background);
        free(dispatch);
    }
}

static bool reap(struct halite_blocks *blocks, struct halite_pool *pool, struct halite_error *err)
{
    for (struct halite_loaded_block *loaded; pool && (loaded = halite_pool_reap(pool));) {
        if (loaded->error.code == HALITE_OK) {
            halite_blocks_move(blocks, loaded->number, HALITE_BLOCK_DONE);
        } else if (!halite_blocks_fail(blocks, loaded->number, &loaded->error, 0, err)) {
            return false;
        }
    }
    return true;
}

bool halite_dispatch_reap(struct halite_dispatch *dispatch, struct halite_error *err)
{
    return reap(dispatch->blocks, dispatch->foreground, err) &&
           reap(dispatch->blocks, dispatch->background, err);
}

static bool has_any(const struct halite_blocks *blocks, enum halite_block_state state)
{
    return halite_blocks_first(blocks, state) != HALITE_NO_BLOCK;
}

/* Returns whether there was a block in that state, and a thread for it. */
static bool feed_one(struct halite_blocks *blocks, enum halite_block_state state,
                     struct halite_pool *pool, unsigned width)
{
    uint32_t block = halite_blocks_first(blocks, state);

    if (block == HALITE_NO_BLOCK) {
        return false;
    }
    blocks->slots[block].loaded->is_cold = state != HALITE_BLOCK_URGENT;
    if (!halite_pool_add(pool, blocks->slots[block].loaded, width)) {
        return false;
    }
    halite_blocks_move(blocks, block, HALITE_BLOCK_PLACING);
    return true;
}

static void feed(struct halite_blocks *blocks, enum halite_block_state state,
                 struct halite_pool *pool, unsigned width)
{
    while (feed_one(blocks, state, pool, width)) {
    }
}

static uint64_t pages_to_come(const struct halite_blocks *blocks)
{
    return blocks->stored_pages - blocks->stats.installed_pages;
}

static bool has_room_to_pack(const struct halite_dispatch *self)
{
    uint64_t to_come = pages_to_come(self->blocks);
    uint64_t unfilled =
        self->options->stage ? halite_stage_unfilled_pages(self->options->stage) : 0;

    return halite_blocks_packed_pages(self->blocks) <
           self->excess_pages + to_come - MIN(unfilled, to_come);
}

static void limit_stage(const struct halite_dispatch *self)
{
    uint64_t packed = halite_blocks_packed_pages(self->blocks);
    uint64_t room = self->excess_pages + pages_to_come(self->blocks);

    halite_stage_limit_unfilled(
        self->options->stage, packed <= self->excess_pages ? UINT64_MAX : room - MIN(packed, room));
}

/* A block for which there is no room is unpacked, however busy the host. */
static bool pack_some(struct halite_dispatch *self, bool *more, struct halite_error *err)
{
    struct halite_blocks *blocks = self->blocks;

    for (unsigned i = 0; i < PACKS_AT_A_TIME && has_any(blocks, HALITE_BLOCK_COLD); i++) {
        uint32_t block = halite_blocks_first(blocks, HALITE_BLOCK_COLD);
        struct halite_error cause;

        if (!has_room_to_pack(self)) {
            feed(blocks, HALITE_BLOCK_COLD, self->foreground, ALL_THREADS);
            return true;
        }
        AUTO(halite_block) *checked =
            halite_reader_decode(self->reader, block, blocks->slots[block].loaded->record, &cause);

        if (checked) {
            halite_blocks_pack(blocks, block);
        } else if (!halite_blocks_fail(blocks, block, &cause, 0, err)) {
            return false;
        }
        /* Even after the last, since there is now room to read more. */
        *more = true;
    }
    return true;
}

/* How many threads may unpack cold blocks. Faults count as work too, and use up the floor. */
static unsigned find_width(struct halite_dispatch *self)
{
    if (self->options->unpack != HALITE_UNPACK_WHEN_IDLE) {
        return self->options->unpack == HALITE_UNPACK_AT_ONCE ? ALL_THREADS : 0;
    }
    halite_idle_time_note_faults(&self->idle, self->blocks->stats.faults.total_us);
    return halite_idle_time_cpus(&self->idle,
                                 halite_thread_cpu_us() + halite_pool_cpu_us(self->foreground));
}

static bool advance_packing(struct halite_dispatch *self, bool *more, bool *timed,
                            struct halite_error *err)
{
    struct halite_blocks *blocks = self->blocks;
    bool is_paced = self->options->unpack == HALITE_UNPACK_WHEN_IDLE;
    unsigned width = find_width(self);

    if (!width && !pack_some(self, more, err)) {
        return false;
    }
    if (self->options->stage) {
        limit_stage(self);
    }
    if (width) {
        feed(blocks, HALITE_BLOCK_COLD, self->foreground, width);
        feed(blocks, HALITE_BLOCK_PACKED, self->foreground, width);
    } else if (is_paced && !has_any(blocks, HALITE_BLOCK_PLACING) &&
               halite_idle_time_take_step(&self->idle)) {
        feed_one(blocks, HALITE_BLOCK_PACKED, self->foreground, 1);
    }
    *timed |= is_paced && has_any(blocks, HALITE_BLOCK_PACKED);
    return true;
}

bool halite_dispatch_advance(struct halite_dispatch *dispatch, bool *more, bool *timed,
                             struct halite_error *err)
{
    struct halite_blocks *blocks = dispatch->blocks;
    uint64_t due = (halite_now_us() - dispatch->started_us) / 1000 * MIN_PAGES_PER_MS;
    bool polite =
        dispatch->background && dispatch->options->throttle && blocks->stats.installed_pages >= due;

    feed(blocks, HALITE_BLOCK_URGENT, dispatch->foreground, ALL_THREADS);
    if (blocks->packed) {
        return advance_packing(dispatch, more, timed, err);
    }
    feed(blocks, HALITE_BLOCK_COLD, polite ? dispatch->background : dispatch->foreground,
         ALL_THREADS);
    *timed |= polite && has_any(blocks, HALITE_BLOCK_COLD);
    return true;
}

bool halite_dispatch_is_stuck(const struct halite_dispatch *dispatch)
{
    return halite_pool_is_stuck(dispatch->foreground) ||
           (dispatch->background && halite_pool_is_stuck(dispatch->background));
}
