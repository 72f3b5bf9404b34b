/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/suspension.h"

#include "halite/base/util.h"
#include "halite/host/populated.h"

/* A fault waits for so many. */
#define FRAMES_AT_A_TIME 2u

enum phase {
    RUNNING,
    REQUESTED,
    SUSPENDED,
    RESUMED, /* The loop has yet to see it. */
};

enum readiness {
    SETTLING, /* The pools have blocks. */
    STEPPING,
    READY,
    NO_ROOM,
};

struct halite_suspension {
    struct halite_blocks *blocks;
    const struct halite_placement *placement;
    struct halite_stage *stage;
    const struct halite_uffd_ram *ram;
    int wake_fd;

    /* The loop's. */
    uint64_t *was_placed; /* A bit for each block, once RAM has been scanned. */

    /* The loop's, and the save's while SUSPENDED. */
    const uint8_t **records;
    struct halite_suspended_restore restore;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum phase phase;
    bool is_expected;
    enum readiness readiness;
    struct halite_error shortage;
};
DEFINE_AUTO(halite_suspension)

/* Under the lock, since the engine may be gone as soon as the loop has seen it. */
static void resume(void *opaque)
{
    struct halite_suspension *self = opaque;

    LOCK_GUARD(&self->lock);
    self->phase = RESUMED;
    halite_event_signal(self->wake_fd);
}

struct halite_suspension *halite_suspension_new(struct halite_blocks *blocks,
                                                const struct halite_placement *placement,
                                                struct halite_stage *stage,
                                                const struct halite_uffd_ram *ram, int wake_fd,
                                                struct halite_error *err)
{
    AUTO(halite_suspension) *self = halite_alloc(1, sizeof(*self), err);
    uint32_t count = blocks->info->block_count;

    if (!self) {
        return NULL;
    }
    *self = (struct halite_suspension){
        .blocks = blocks,
        .placement = placement,
        .stage = stage,
        .ram = ram,
        .wake_fd = wake_fd,
        .restore = { placement->reader, .uffd = ram->uffd, .resume = resume, .opaque = self },
    };
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    self->restore.records = self->records = halite_alloc(count, sizeof(*self->records), err);
    self->restore.unpacked = halite_bitmap_new(count, err);
    return self->records && self->restore.unpacked ? TAKE(self) : NULL;
}

void halite_suspension_free(struct halite_suspension *self)
{
    if (self) {
        pthread_cond_destroy(&self->changed);
        pthread_mutex_destroy(&self->lock);
        free((void *)self->records);
        free(self->was_placed);
        free(self->restore.unpacked);
        free(self);
    }
}

bool halite_suspension_is_wanted(struct halite_suspension *self)
{
    LOCK_GUARD(&self->lock);
    return self->is_expected || self->phase != RUNNING;
}

static bool is_quiet(const struct halite_blocks *blocks)
{
    for (enum halite_block_state state = 0; state < HALITE_BLOCK_STATES; state++) {
        if (state != HALITE_BLOCK_PACKED && state != HALITE_BLOCK_DONE &&
            halite_blocks_first(blocks, state) != HALITE_NO_BLOCK) {
            return false;
        }
    }
    return true;
}

/*
 * Only RAM can tell of which blocks a worker or a recording has placed pages. Once is enough: both
 * are over, and from now on a fault that leaves its block packed says so in the slot.
 */
static bool find_placed_blocks(struct halite_suspension *self, struct halite_error *err)
{
    const struct halite_machine *machine = self->ram->machine;
    AUTO_FREE struct halite_mapping *mappings =
        halite_alloc(machine->block_count, sizeof(*mappings), err);
    AUTO_FREE uint64_t *present = halite_bitmap_new(machine->page_count, err);
    struct halite_extent extent = { 0 };

    if (!mappings || !present ||
        !(self->was_placed = halite_bitmap_new(self->blocks->info->block_count, err))) {
        return false;
    }
    for (size_t i = 0; i < machine->block_count; i++) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): RAM that stays packed is this process's. */
        mappings[i] =
            (struct halite_mapping){ (uint8_t *)self->ram->addresses[i], .anonymous = true };
    }
    halite_ram_find_populated(&(struct halite_ram){ machine, mappings }, present);
    for (uint32_t word = 0; word < DIV_UP(machine->page_count, 64); word++) {
        for (uint64_t bits = present[word]; bits; bits &= bits - 1) {
            uint32_t page = word * 64 + (uint32_t)__builtin_ctzll(bits);

            if (page - extent.first_page >= extent.page_count) {
                extent = halite_suspended_restore_find(&self->restore, page);
            }
            if (extent.block != HALITE_NO_BLOCK) {
                bit_set(self->was_placed, extent.block);
            }
        }
    }
    return true;
}

/* Whether it is packed, but its record may have pages that are no longer the guest's. */
static bool is_outdated(const struct halite_suspension *self, uint32_t block)
{
    const struct halite_image_info *info = self->blocks->info;
    const struct halite_slot *slot = &self->blocks->slots[block];

    return slot->state == HALITE_BLOCK_PACKED &&
           (bit_test(self->was_placed, block) || slot->fault_count || slot->discarded_pages ||
            (block >= info->own_block_count &&
             info->refs->items[block - info->own_block_count].hidden_count));
}

static enum readiness unpack_outdated(struct halite_suspension *self, struct halite_error *err)
{
    uint32_t count = self->blocks->info->block_count;
    enum readiness readiness = READY;
    uint64_t bytes = 0;

    if (!self->was_placed && !find_placed_blocks(self, err)) {
        return NO_ROOM;
    }
    for (uint32_t i = 0; i < count; i++) {
        if (is_outdated(self, i)) {
            bytes += halite_block_info_pages(&self->blocks->info->blocks[i]) * HALITE_PAGE_BYTES;
        }
    }
    if (bytes && !halite_packed_has_room_to_unpack(bytes, err)) {
        return NO_ROOM;
    }
    for (uint32_t i = 0; i < count; i++) {
        if (is_outdated(self, i)) {
            /* Even if all its pages seem present, as they do where the kernel will not tell. */
            halite_blocks_move(self->blocks, i, HALITE_BLOCK_URGENT);
            readiness = STEPPING;
        }
    }
    return readiness;
}

/* Moves *page on to the next that is in a DONE block, and returns how many follow before `end`. */
static uint32_t find_done(const struct halite_suspension *self, uint32_t *page, uint32_t end)
{
    for (struct halite_extent extent; *page < end; *page = extent.first_page + extent.page_count) {
        extent = halite_suspended_restore_find(&self->restore, *page);
        if (extent.block != HALITE_NO_BLOCK &&
            self->blocks->slots[extent.block].state == HALITE_BLOCK_DONE) {
            return MIN(extent.first_page + extent.page_count, end) - *page;
        }
    }
    return 0;
}

/* Gives the guest the pages that have gathered in frames which packed blocks keep incomplete. */
static enum readiness empty_stage(struct halite_suspension *self, struct halite_error *err)
{
    uint32_t frame_count = self->stage ? self->ram->machine->page_count / HALITE_HUGE_PAGES : 0;

    for (uint32_t frame = 0, emptied = 0; frame < frame_count; frame++) {
        uint32_t page = frame * HALITE_HUGE_PAGES, end = page + HALITE_HUGE_PAGES;

        if (!halite_stage_holds(self->stage, frame)) {
            continue;
        }
        if (emptied++ == FRAMES_AT_A_TIME) {
            return STEPPING;
        }
        for (uint32_t count; (count = find_done(self, &page, end)); page += count) {
            if (!halite_stage_serve(self->stage, page, count, err)) {
                return NO_ROOM;
            }
        }
        halite_stage_forget(self->stage, frame);
    }
    return READY;
}

static enum readiness prepare(struct halite_suspension *self, struct halite_error *err)
{
    if (!is_quiet(self->blocks)) {
        return SETTLING;
    }
    enum readiness readiness = unpack_outdated(self, err);

    return readiness == READY ? empty_stage(self, err) : readiness;
}

static void list_records(struct halite_suspension *self)
{
    for (uint32_t i = 0; i < self->blocks->info->block_count; i++) {
        self->records[i] = self->blocks->slots[i].state == HALITE_BLOCK_PACKED
                               ? halite_packed_record(self->blocks->packed, i)
                               : NULL;
    }
}

/* A save gives back no page that is zero. So one that has been in the guest is zero if missing. */
static void forget_done_pages(struct halite_suspension *self)
{
    uint32_t page = 0, end = self->ram->machine->page_count;

    for (uint32_t count; (count = find_done(self, &page, end));) {
        while (count--) {
            halite_discards_add(self->placement->discards, page++);
        }
    }
}

bool halite_suspension_advance(struct halite_suspension *self)
{
    pthread_mutex_lock(&self->lock);
    bool has_work = self->phase == REQUESTED || (self->is_expected && self->readiness != READY);

    if (has_work) {
        self->readiness = prepare(self, &self->shortage);
    }
    bool more = has_work && self->readiness == STEPPING;
    bool is_hopeless = self->readiness == NO_ROOM || self->blocks->stats.lost_blocks ||
                       halite_blocks_are_done(self->blocks);

    if (self->phase == REQUESTED && (is_hopeless || self->readiness == READY)) {
        list_records(self);
        self->phase = is_hopeless ? RUNNING : SUSPENDED;
        pthread_cond_broadcast(&self->changed);
    }
    bool is_suspended = self->phase == SUSPENDED;

    pthread_mutex_unlock(&self->lock);
    if (is_suspended) {
        forget_done_pages(self);
    }
    return more;
}

bool halite_suspension_holds(struct halite_suspension *self)
{
    LOCK_GUARD(&self->lock);
    if (self->phase == RESUMED) {
        for (uint32_t i = 0; i < self->blocks->info->block_count; i++) {
            if (bit_test(self->restore.unpacked, i)) {
                bit_clear(self->restore.unpacked, i);
                halite_blocks_move(self->blocks, i, HALITE_BLOCK_DONE);
            }
        }
        /* Faults that the save took and could not answer come again. */
        halite_uffd_for_all(self->ram, halite_uffd_wake);
        halite_event_signal(self->wake_fd);
        self->phase = RUNNING;
        pthread_cond_broadcast(&self->changed);
    }
    return self->phase == SUSPENDED;
}

void halite_suspension_expect(struct halite_suspension *self, bool is_near)
{
    LOCK_GUARD(&self->lock);
    if (is_near != self->is_expected) {
        self->is_expected = is_near;
        self->readiness = SETTLING;
        halite_event_signal(self->wake_fd);
    }
}

int halite_suspension_is_prepared(struct halite_suspension *self, struct halite_error *err)
{
    LOCK_GUARD(&self->lock);
    int result = self->readiness == NO_ROOM ? -1 : self->readiness == READY;

    if (result < 0) {
        *err = self->shortage;
    }
    return result;
}

const struct halite_suspended_restore *halite_suspension_begin(struct halite_suspension *self)
{
    LOCK_GUARD(&self->lock);
    while (self->phase != RUNNING) {
        pthread_cond_wait(&self->changed, &self->lock);
    }
    self->phase = REQUESTED;
    halite_event_signal(self->wake_fd);
    while (self->phase == REQUESTED) {
        pthread_cond_wait(&self->changed, &self->lock);
    }
    return self->phase == SUSPENDED ? &self->restore : NULL;
}
