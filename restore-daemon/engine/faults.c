/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/faults.h"

#include "halite/base/util.h"
#include "halite/host/memfile.h"
#include "restore-daemon/engine/stage.h"

#define FAULT_BATCH 32u
/* More than any guest has threads. */
#define MAX_WAITERS 65536u
/* A guest that takes one fresh page soon takes its neighbours, and zero pages cost nothing. */
#define ZERO_WINDOW_PAGES 64u
/* A page that is staged brings its neighbours in the block, which costs less than their faults. */
#define STAGED_WINDOW_PAGES 16u
/* Each fault that leaves a block packed unpacks a unit of it again. */
#define MAX_FAULTS_A_BLOCK 64u
#define PACKED_WINDOW_PAGES 16u
/* So many in a row mean that the guest goes through the block. One buffer can take three. */
#define SWEEP_FAULTS 5u

struct waiter {
    uint32_t page;
    uint32_t thread_id;
    uint64_t since_us;
    struct halite_place place;
    bool is_noted; /* Its touch, if it waits for a whole frame. */
};

struct halite_faults {
    const struct halite_uffd_ram *ram;
    struct halite_placer placer;
    struct halite_blocks *blocks;
    struct halite_fetch *fetch;
    const struct halite_engine_options *options;

    struct waiter *waiters; /* The oldest first. */
    size_t waiter_count, waiter_capacity;

    pthread_mutex_t lock; /* Guards the touches. */
    struct halite_trace touches;
};

enum outcome {
    WAITING,
    ANSWERED,
    FATAL,
};

struct halite_faults *halite_faults_new(const struct halite_uffd_ram *ram,
                                        struct halite_placement *placement,
                                        struct halite_blocks *blocks, struct halite_fetch *fetch,
                                        const struct halite_engine_options *options,
                                        struct halite_error *err)
{
    AUTO_FREE struct halite_faults *faults = halite_alloc(1, sizeof(*faults), err);

    if (!faults || !(faults->placer.unpacker = halite_unpacker_new(err))) {
        return NULL;
    }
    faults->ram = ram;
    faults->placer.placement = placement;
    faults->blocks = blocks;
    faults->fetch = fetch;
    faults->options = options;
    pthread_mutex_init(&faults->lock, NULL);
    return TAKE(faults);
}

void halite_faults_free(struct halite_faults *faults)
{
    if (faults) {
        halite_unpacker_free(faults->placer.unpacker);
        halite_trace_clear(&faults->touches);
        pthread_mutex_destroy(&faults->lock);
        free(faults->waiters);
        free(faults);
    }
}

/* Placing a page wakes all who wait for it, and a thread that is woken early faults again. */
static bool is_awaited(const struct halite_faults *faults, uint32_t page)
{
    for (size_t i = 0; i < faults->waiter_count; i++) {
        if (faults->waiters[i].page == page) {
            return true;
        }
    }
    return false;
}

bool halite_faults_take(struct halite_faults *faults, struct halite_error *err)
{
    const struct halite_uffd_ram *ram = faults->ram;
    struct halite_fault taken[FAULT_BATCH];
    int count = halite_uffd_read(ram->uffd, taken, FAULT_BATCH, err);
    uint64_t now_us = halite_now_us();

    if (count < 0 || !halite_grow(&faults->waiters, &faults->waiter_capacity,
                                  faults->waiter_count + FAULT_BATCH, sizeof(struct waiter), err)) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        uint32_t page = halite_machine_page_mapped(ram->machine, ram->addresses, taken[i].address);

        if (page == HALITE_NO_PAGE) {
            return halite_fail(err, HALITE_INVALID, "a fault lies outside the image's RAM");
        }
        if (is_awaited(faults, page)) {
            continue;
        }
        if (faults->waiter_count == MAX_WAITERS) {
            return halite_fail(err, HALITE_UNSUPPORTED, "too many faults are waiting at once");
        }
        faults->waiters[faults->waiter_count++] = (struct waiter){
            .page = page,
            .thread_id = taken[i].thread_id,
            .since_us = now_us,
            .place.kind = HALITE_PLACE_UNKNOWN,
        };
    }
    return true;
}

static void note_touch(struct halite_faults *faults, const struct waiter *waiter)
{
    struct halite_touch touch = { waiter->page, waiter->thread_id };
    struct halite_error ignored; /* A touch that cannot be noted costs only order. */

    LOCK_GUARD(&faults->lock);
    if (faults->touches.count < faults->ram->machine->page_count) {
        halite_trace_add(&faults->touches, touch, &ignored);
    }
}

void halite_faults_take_touches(struct halite_faults *faults, struct halite_trace *touches)
{
    LOCK_GUARD(&faults->lock);
    halite_trace_take(touches, &faults->touches);
}

static const struct halite_failure *failure_of(const struct halite_faults *faults,
                                               const struct waiter *waiter)
{
    return waiter->place.kind == HALITE_PLACE_BLOCK
               ? faults->blocks->slots[waiter->place.extent.block].failure
               : halite_fetch_map_failure(faults->fetch, waiter->place.part);
}

/* Reads what the waiter lacks. However long that has been lost, each fault has its own tries. */
static enum outcome demand(struct halite_faults *faults, const struct waiter *waiter,
                           struct halite_error *err)
{
    const struct halite_failure *failure = failure_of(faults, waiter);

    if (failure && failure->latest_us >= waiter->since_us) {
        if (failure->latest_us - waiter->since_us >= failure->limit_ms * UINT64_C(1000) &&
            !halite_patience_covers(faults->options->patience, &failure->cause)) {
            *err = failure->cause;
            return FATAL;
        }
        if (halite_retry_wait_us(&failure->retry)) {
            return WAITING;
        }
    }
    if (waiter->place.kind == HALITE_PLACE_BLOCK) {
        halite_fetch_demand(faults->fetch, waiter->place.extent.block);
    } else {
        halite_fetch_demand_map(faults->fetch, waiter->place.part);
    }
    return WAITING;
}

/* The pages of the waiter's extent that are in the same aligned window, and the same RAM block. */
static struct halite_extent neighbours(const struct halite_faults *faults,
                                       const struct waiter *waiter, uint32_t window)
{
    const struct halite_ram_block *ram =
        halite_machine_block_of(faults->ram->machine, waiter->page);
    const struct halite_extent *extent = &waiter->place.extent;
    uint32_t start = waiter->page & ~(window - 1), first = MAX(start, extent->first_page);
    uint32_t end = MIN(start + window, MIN(extent->first_page + extent->page_count,
                                           ram->first_page + ram->page_count));

    return (struct halite_extent){ first, end - first, extent->block };
}

static enum outcome answer_with_zeros(struct halite_faults *faults, const struct waiter *waiter,
                                      struct halite_error *err)
{
    const struct halite_installer *installer = &faults->placer.placement->installer;
    struct halite_extent zeros = neighbours(
        faults, waiter,
        faults->options->record ? faults->blocks->info->memory_block_pages : ZERO_WINDOW_PAGES);

    faults->blocks->stats.zero_faults++;
    return installer->put(installer->opaque, zeros.first_page, zeros.page_count, NULL, err)
               ? ANSWERED
               : FATAL;
}

/* An installer has had the pages. That woke their waiters, unless it only staged them. */
static bool unstage(const struct halite_faults *faults, const struct waiter *waiter,
                    uint32_t window, struct halite_error *err)
{
    struct halite_extent pages = neighbours(faults, waiter, window);

    return !faults->options->stage ||
           halite_stage_serve(faults->options->stage, pages.first_page, pages.page_count, err);
}

/*
 * Where memory is unpacked on demand, a fault takes only its neighbours, since much of a block is
 * there to help it compress. It takes everything if the rest needs no more memory than the record
 * does, or if the guest goes through the block, though other vCPUs may fault in between.
 */
static bool leave_packed(const struct halite_faults *faults, const struct waiter *waiter)
{
    const struct halite_blocks *blocks = faults->blocks;
    const struct halite_block_info *info = &blocks->info->blocks[waiter->place.extent.block];
    struct halite_slot *slot = &blocks->slots[waiter->place.extent.block];
    uint64_t fault = blocks->stats.faults.count;
    uint32_t taken_pages =
        slot->taken_pages + neighbours(faults, waiter, PACKED_WINDOW_PAGES).page_count;
    bool follows = fault - slot->latest_fault <= MAX(faults->ram->machine->cpu_count, 1);
    uint8_t streak = follows ? slot->streak + 1 : 1;

    if (faults->options->unpack != HALITE_UNPACK_ON_DEMAND || !blocks->packed ||
        (slot->state != HALITE_BLOCK_COLD && slot->state != HALITE_BLOCK_PACKED) ||
        taken_pages + info->bytes / HALITE_PAGE_BYTES >= halite_block_info_pages(info) ||
        slot->fault_count == MAX_FAULTS_A_BLOCK || streak == SWEEP_FAULTS) {
        return false;
    }
    slot->streak = streak;
    slot->fault_count++;
    slot->taken_pages = (uint16_t)taken_pages;
    slot->latest_fault = fault;
    return true;
}

/* A pool may have the loaded block too. It may be far from this page, or starved: do not wait. */
static enum outcome answer_from_loaded(struct halite_faults *faults, const struct waiter *waiter,
                                       struct halite_error *err)
{
    struct halite_blocks *blocks = faults->blocks;
    uint32_t block = waiter->place.extent.block;
    struct halite_loaded_block *loaded = blocks->slots[block].loaded;
    bool ours = blocks->slots[block].state != HALITE_BLOCK_PLACING;
    bool record = faults->options->record, is_left = !record && leave_packed(faults, waiter);
    bool whole = !record && !is_left;
    struct halite_extent wanted = neighbours(
        faults, waiter, is_left ? PACKED_WINDOW_PAGES : blocks->info->memory_block_pages);
    struct halite_answer answer;
    struct halite_error cause;

    if ((record && !loaded->pages &&
         !halite_blocks_shelve(blocks, block, &faults->placer, &cause)) ||
        !halite_loaded_block_answer(loaded, &faults->placer, waiter->page, wanted, whole, &answer,
                                    &cause)) {
        if (cause.code == HALITE_IO) {
            *err = cause;
            return FATAL;
        }
        return !ours || halite_blocks_fail(blocks, block, &cause, 0, err) ? WAITING : FATAL;
    }
    if (loaded->is_cold && !ours && !unstage(faults, waiter, 1, err)) {
        return FATAL;
    }
    halite_fault_stats_add(&blocks->stats.faults, answer.woken_us - waiter->since_us);
    if (ours && whole && answer.is_whole) {
        halite_blocks_move(blocks, block, HALITE_BLOCK_DONE);
    } else if (ours && whole) {
        halite_blocks_move_first(blocks, block, HALITE_BLOCK_URGENT);
    }
    return ANSWERED;
}

static bool look_up(struct halite_faults *faults, struct waiter *waiter, struct halite_error *err)
{
    if (!halite_fetch_find(faults->fetch, waiter->page, &waiter->place, err)) {
        return false;
    }
    if (waiter->place.kind == HALITE_PLACE_BLOCK ||
        (waiter->place.kind == HALITE_PLACE_ZERO && faults->options->record)) {
        note_touch(faults, waiter);
    }
    return true;
}

/* The loop does it, since a pool would not while the engine records. */
static enum outcome place_block(struct halite_faults *faults, uint32_t block,
                                struct halite_error *err)
{
    struct halite_error cause;

    if (!halite_loaded_block_place(faults->blocks->slots[block].loaded, &faults->placer, &cause)) {
        return halite_blocks_fail(faults->blocks, block, &cause, 0, err) ? WAITING : FATAL;
    }
    halite_blocks_move(faults->blocks, block, HALITE_BLOCK_DONE);
    return ANSWERED;
}

/* Sees to the extent at part->page, and leaves it in part->place. */
static enum outcome advance_part(struct halite_faults *faults, struct waiter *part,
                                 struct halite_error *err)
{
    if (!halite_fetch_find(faults->fetch, part->page, &part->place, err)) {
        return FATAL;
    }
    if (part->place.kind != HALITE_PLACE_BLOCK) {
        return part->place.kind == HALITE_PLACE_ZERO ? ANSWERED : demand(faults, part, err);
    }
    if (!part->is_noted) {
        note_touch(faults, part);
        part->is_noted = true;
    }
    switch (faults->blocks->slots[part->place.extent.block].state) {
    case HALITE_BLOCK_ABSENT:
    case HALITE_BLOCK_FAILED:
        return demand(faults, part, err);
    case HALITE_BLOCK_READING:
    case HALITE_BLOCK_PLACING:
        return WAITING;
    case HALITE_BLOCK_DONE:
        return ANSWERED;
    default:
        return place_block(faults, part->place.extent.block, err);
    }
}

/*
 * A fault on hugetlb RAM needs every block that has pages in its frame, and asks for them all at
 * once. Unlike others it waits for a pool, whose late write would land in the guest's own page.
 */
static enum outcome advance_frame(struct halite_faults *faults, struct waiter *waiter,
                                  struct halite_error *err)
{
    uint32_t frame = waiter->page / HALITE_HUGE_PAGES;
    struct waiter part = *waiter;
    bool complete = true;

    for (part.page = frame * HALITE_HUGE_PAGES; part.page / HALITE_HUGE_PAGES == frame;
         part.page = part.place.extent.first_page + part.place.extent.page_count) {
        enum outcome outcome = advance_part(faults, &part, err);

        waiter->is_noted = part.is_noted;
        if (outcome == WAITING && (complete || failure_of(faults, &part))) {
            waiter->place = part.place;
        }
        if (outcome == FATAL || part.place.kind == HALITE_PLACE_UNKNOWN) {
            return outcome;
        }
        complete &= outcome == ANSWERED;
    }
    if (!complete) {
        return WAITING;
    }
    if (!halite_stage_settle(faults->options->stage, frame, err)) {
        return FATAL;
    }
    halite_memfile_answer(faults->ram->uffd, halite_uffd_address(faults->ram, waiter->page), true);
    if (waiter->is_noted) {
        halite_fault_stats_add(&faults->blocks->stats.faults, halite_now_us() - waiter->since_us);
    } else {
        faults->blocks->stats.zero_faults++;
    }
    return ANSWERED;
}

static enum outcome advance(struct halite_faults *faults, struct waiter *waiter,
                            struct halite_error *err)
{
    if (faults->options->stage && halite_stage_is_whole(faults->options->stage, waiter->page)) {
        return advance_frame(faults, waiter, err);
    }
    if (halite_discards_find(faults->placer.placement->discards, waiter->page, ZERO_WINDOW_PAGES,
                             &waiter->place.extent)) {
        return answer_with_zeros(faults, waiter, err);
    }
    if (waiter->place.kind == HALITE_PLACE_UNKNOWN && !look_up(faults, waiter, err)) {
        return FATAL;
    }
    if (waiter->place.kind == HALITE_PLACE_ZERO) {
        return answer_with_zeros(faults, waiter, err);
    }
    if (waiter->place.kind == HALITE_PLACE_UNKNOWN) {
        return demand(faults, waiter, err);
    }
    switch (faults->blocks->slots[waiter->place.extent.block].state) {
    case HALITE_BLOCK_ABSENT:
    case HALITE_BLOCK_FAILED:
        return demand(faults, waiter, err);
    case HALITE_BLOCK_READING:
        return WAITING;
    case HALITE_BLOCK_DONE:
        if (!unstage(faults, waiter, STAGED_WINDOW_PAGES, err)) {
            return FATAL;
        }
        halite_fault_stats_add(&faults->blocks->stats.faults, halite_now_us() - waiter->since_us);
        return ANSWERED;
    default:
        return answer_from_loaded(faults, waiter, err);
    }
}

bool halite_faults_advance(struct halite_faults *faults, struct halite_error *err)
{
    size_t kept = 0;

    for (size_t i = 0; i < faults->waiter_count; i++) {
        enum outcome outcome = advance(faults, &faults->waiters[i], err);

        if (outcome == FATAL) {
            return false;
        }
        if (outcome == WAITING) {
            faults->waiters[kept++] = faults->waiters[i];
        }
    }
    faults->waiter_count = kept;
    return true;
}

uint64_t halite_faults_waited_us(const struct halite_faults *faults,
                                 const struct halite_error **cause)
{
    const struct halite_failure *failure =
        faults->waiter_count ? failure_of(faults, faults->waiters) : NULL;

    *cause = failure ? &failure->cause : NULL;
    return faults->waiter_count ? halite_now_us() - faults->waiters->since_us + 1 : 0;
}
