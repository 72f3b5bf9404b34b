/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A frame goes through its extents in the page map, and waits in the list of the first block that
 * is not DONE; so the whole restore looks at each extent about twice. A frame whose map is lost
 * is in no list, and is found by the sweep that follows the last block.
 */
#include "restore-daemon/engine/frames.h"

#include "halite/base/util.h"

#define FRAMES_AT_A_TIME (HALITE_MAP_PART_PAGES / HALITE_HUGE_PAGES)

struct frame {
    SLIST_ENTRY(frame) link;
    uint32_t page; /* Those before it in the frame are zero or DONE. */
};
SLIST_HEAD(frame_list, frame);

struct halite_frames {
    struct halite_stage *stage;
    const struct halite_blocks *blocks;
    struct halite_fetch *fetch;

    struct frame *frames;
    uint32_t frame_count, page_count;
    uint32_t enlisted_count, swept_count;
    struct frame_list *waiting; /* By block. */
    struct frame_list complete;
    const struct halite_slot *latest_done; /* Whose list has been gone through. */
};
DEFINE_AUTO(halite_frames)

struct halite_frames *halite_frames_new(struct halite_stage *stage,
                                        const struct halite_machine *machine,
                                        const struct halite_blocks *blocks,
                                        struct halite_fetch *fetch, struct halite_error *err)
{
    AUTO(halite_frames) *self = halite_alloc(1, sizeof(*self), err);

    if (!self) {
        return NULL;
    }
    self->stage = stage;
    self->blocks = blocks;
    self->fetch = fetch;
    self->page_count = machine->page_count;
    self->frame_count = DIV_UP(self->page_count, HALITE_HUGE_PAGES);
    if (!(self->frames = halite_alloc(self->frame_count, sizeof(*self->frames), err)) ||
        !(self->waiting = halite_alloc(blocks->info->block_count, sizeof(*self->waiting), err))) {
        return NULL;
    }
    return TAKE(self);
}

void halite_frames_free(struct halite_frames *frames)
{
    if (frames) {
        free(frames->frames);
        free(frames->waiting);
        free(frames);
    }
}

/* Puts a frame in its next list. Returns false if it is worth asking again once a read has ended.
 */
static bool enlist(struct halite_frames *self, struct frame *frame)
{
    uint32_t number = (uint32_t)(frame - self->frames);
    uint32_t end = MIN((number + 1) * HALITE_HUGE_PAGES, self->page_count);
    struct halite_error ignored; /* The sweep finds the frame. */
    struct halite_place place;

    for (; frame->page < end; frame->page = place.extent.first_page + place.extent.page_count) {
        if (!halite_fetch_find(self->fetch, frame->page, &place, &ignored)) {
            return true;
        }
        if (place.kind == HALITE_PLACE_UNKNOWN) {
            return !halite_fetch_ask_for_map(self->fetch, place.part);
        }
        if (place.kind == HALITE_PLACE_BLOCK &&
            self->blocks->slots[place.extent.block].state != HALITE_BLOCK_DONE) {
            SLIST_INSERT_HEAD(&self->waiting[place.extent.block], frame, link);
            return true;
        }
    }
    if (halite_stage_holds(self->stage, number)) {
        SLIST_INSERT_HEAD(&self->complete, frame, link);
    }
    return true;
}

/* Returns whether there are more to do at once. */
static bool enlist_new(struct halite_frames *self)
{
    for (unsigned i = 0; i < FRAMES_AT_A_TIME; i++, self->enlisted_count++) {
        if (self->enlisted_count == self->frame_count) {
            return false;
        }
        struct frame *frame = &self->frames[self->enlisted_count];

        frame->page = self->enlisted_count * HALITE_HUGE_PAGES;
        if (!enlist(self, frame)) {
            return false;
        }
    }
    return true;
}

static void follow_blocks(struct halite_frames *self)
{
    const struct halite_slot *slot = self->latest_done
                                         ? TAILQ_NEXT(self->latest_done, link)
                                         : TAILQ_FIRST(&self->blocks->by_state[HALITE_BLOCK_DONE]);

    for (; slot; slot = TAILQ_NEXT(slot, link)) {
        struct frame_list *list = &self->waiting[slot - self->blocks->slots];

        for (struct frame *frame; (frame = SLIST_FIRST(list));) {
            SLIST_REMOVE_HEAD(list, link);
            enlist(self, frame);
        }
        self->latest_done = slot;
    }
}

bool halite_frames_advance(struct halite_frames *frames, bool *more, struct halite_error *err)
{
    if (halite_blocks_are_done(frames->blocks)) {
        while (frames->swept_count < frames->frame_count &&
               !halite_stage_owes(frames->stage, frames->swept_count)) {
            frames->swept_count++;
        }
        *more = frames->swept_count < frames->frame_count;
        return !*more || halite_stage_settle(frames->stage, frames->swept_count, err);
    }
    *more = enlist_new(frames);
    follow_blocks(frames);
    struct frame *frame = SLIST_FIRST(&frames->complete);

    if (!frame) {
        return true;
    }
    SLIST_REMOVE_HEAD(&frames->complete, link);
    *more |= !SLIST_EMPTY(&frames->complete);
    return halite_stage_settle(frames->stage, (uint32_t)(frame - frames->frames), err);
}

bool halite_frames_are_settled(const struct halite_frames *frames)
{
    return frames->swept_count == frames->frame_count;
}
