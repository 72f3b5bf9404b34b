/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/dispatch.h"

#include "halite/base/util.h"
#include "restore-daemon/engine/pool.h"

/* However busy the host, the fill keeps up this pace, at normal priority if it has to. */
#define MIN_PAGES_PER_MS 48u /* About 190 MiB/s. */

struct halite_dispatch {
    struct halite_blocks *blocks;
    const struct halite_engine_options *options;
    struct halite_pool *foreground, *background; /* There may be no background. */
    uint64_t started_us;
};
DEFINE_AUTO(halite_dispatch)

struct halite_dispatch *halite_dispatch_new(struct halite_blocks *blocks,
                                            struct halite_route *route,
                                            const struct halite_engine_options *options,
                                            int done_fd, struct halite_error *err)
{
    AUTO(halite_dispatch) *self = halite_alloc(1, sizeof(*self), err);

    if (!self || !(self->foreground = halite_pool_new(route, NULL, done_fd, err)) ||
        (options->demote && options->throttle &&
         !(self->background = halite_pool_new(route, options->demote, done_fd, err)))) {
        return NULL;
    }
    self->blocks = blocks;
    self->options = options;
    self->started_us = halite_now_us();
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
    for (struct halite_parcel *parcel; pool && (parcel = halite_pool_reap(pool));) {
        if (parcel->error.code == HALITE_OK) {
            halite_blocks_move(blocks, parcel->number, HALITE_BLOCK_DONE);
        } else if (!halite_blocks_fail(blocks, parcel->number, &parcel->error, 0, err)) {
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

/* Returns whether there are blocks left in that state. */
static bool feed(struct halite_blocks *blocks, enum halite_block_state state,
                 struct halite_pool *pool)
{
    for (uint32_t block; (block = halite_blocks_first(blocks, state)) != HALITE_NO_BLOCK;) {
        blocks->slots[block].parcel->is_cold = state == HALITE_BLOCK_COLD;
        if (!halite_pool_add(pool, blocks->slots[block].parcel)) {
            return true;
        }
        halite_blocks_move(blocks, block, HALITE_BLOCK_PLACING);
    }
    return false;
}

bool halite_dispatch_advance(struct halite_dispatch *dispatch)
{
    struct halite_blocks *blocks = dispatch->blocks;
    uint64_t due = (halite_now_us() - dispatch->started_us) / 1000 * MIN_PAGES_PER_MS;
    bool polite = dispatch->background && dispatch->options->throttle;

    feed(blocks, HALITE_BLOCK_URGENT, dispatch->foreground);
    if (!polite || blocks->stats.installed_pages < due) {
        feed(blocks, HALITE_BLOCK_COLD, dispatch->foreground);
        return false;
    }
    return feed(blocks, HALITE_BLOCK_COLD, dispatch->background);
}

bool halite_dispatch_is_stuck(const struct halite_dispatch *dispatch)
{
    return halite_pool_is_stuck(dispatch->foreground) ||
           (dispatch->background && halite_pool_is_stuck(dispatch->background));
}
