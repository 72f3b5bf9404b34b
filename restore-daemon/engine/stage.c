/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/stage.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "halite/host/huge.h"
#include "halite/host/mover.h"
#include "halite/host/numa.h"
#include "halite/host/pagemap.h"
#include "restore-daemon/engine/hugetlb.h"

/* The first cold page for a frame decides between the last two. Settling leads to DIRECT. */
enum way {
    UNDECIDED,
    STAGED,
    DIRECT,
};

struct frame {
    atomic_uchar way;
    atomic_uint twice; /* Pages that the guest has while the frame is staged. */
    atomic_int unfilled;
};

/* No atomic here publishes anything: the engine's own hand-overs order the bytes. */
struct halite_stage {
    struct halite_ram ram;
    struct halite_uffd_ram registered;
    struct halite_installer guest;
    struct halite_hugetlb *hugetlb; /* Either this, or a mover and an area. */
    struct halite_mover *mover;
    int pagemap;
    uint8_t *area;
    size_t area_bytes;

    struct frame *frames;
    _Atomic int64_t spare_pages; /* How many more may be held twice. */
    _Atomic int64_t unfilled_pages, unfilled_limit;
};
DEFINE_AUTO(halite_stage)

static uint8_t *staged(const struct halite_stage *stage, uint32_t page)
{
    return stage->area + page * HALITE_PAGE_BYTES;
}

struct halite_stage *halite_stage_new(struct halite_ram ram, struct halite_uffd_ram registered,
                                      struct halite_error *err)
{
    AUTO(halite_stage) *stage = halite_alloc(1, sizeof(*stage), err);
    uint32_t frame_count = DIV_UP(ram.machine->page_count, HALITE_HUGE_PAGES);

    if (!stage) {
        return NULL;
    }
    stage->ram = ram;
    stage->registered = registered;
    stage->guest = halite_uffd_installer(&stage->registered);
    stage->pagemap = halite_pagemap_open();
    stage->area_bytes = frame_count * HALITE_HUGE_BYTES;
    stage->unfilled_limit = INT64_MAX;
    stage->spare_pages = halite_frames_allowance(ram.machine);
    if (!(stage->frames = halite_alloc(frame_count, sizeof(*stage->frames), err))) {
        return NULL;
    }
    if (halite_ram_is_hugetlb(&ram)) {
        stage->hugetlb = halite_hugetlb_new(ram, registered.uffd, err);
        return stage->hugetlb ? TAKE(stage) : NULL;
    }
    if (halite_ram_is_shared(&ram)) {
        return halite_fail_null(err, HALITE_UNSUPPORTED, "nothing can move into shared RAM");
    }
    if (!(stage->mover = halite_mover_new(registered.uffd, err)) ||
        !(stage->area = halite_frames_map(stage->area_bytes, err))) {
        return NULL;
    }
    for (size_t i = 0; i < ram.machine->block_count; i++) {
        const struct halite_ram_block *block = &ram.machine->blocks[i];
        size_t bytes = block->page_count / HALITE_HUGE_PAGES * HALITE_HUGE_BYTES;

        if (bytes && !halite_numa_copy_policy(staged(stage, block->first_page),
                                              ram.mappings[i].host, bytes, err)) {
            return NULL;
        }
    }
    return TAKE(stage);
}

void halite_stage_free(struct halite_stage *stage)
{
    if (stage) {
        halite_frames_unmap(stage->area, stage->area_bytes);
        halite_mover_free(stage->mover);
        halite_hugetlb_free(stage->hugetlb);
        close_fd(&stage->pagemap);
        free(stage->frames);
        free(stage);
    }
}

bool halite_stage_is_whole(const struct halite_stage *stage, uint32_t page)
{
    return stage->hugetlb && halite_hugetlb_has(stage->hugetlb, page / HALITE_HUGE_PAGES);
}

bool halite_stage_holds(const struct halite_stage *stage, uint32_t frame)
{
    return stage->hugetlb ? halite_hugetlb_state(stage->hugetlb, frame) == HALITE_HUGETLB_BEGUN
                          : stage->frames[frame].way == STAGED;
}

bool halite_stage_owes(const struct halite_stage *stage, uint32_t frame)
{
    return halite_stage_is_whole(stage, frame * HALITE_HUGE_PAGES)
               ? halite_hugetlb_state(stage->hugetlb, frame) != HALITE_HUGETLB_SETTLED
               : halite_stage_holds(stage, frame);
}

/* Returns whether that is within the allowance. */
static bool hold_twice(struct halite_stage *stage, uint32_t frame, uint32_t count)
{
    stage->frames[frame].twice += count;
    return atomic_fetch_sub(&stage->spare_pages, count) >= count;
}

static void add_unfilled(struct halite_stage *stage, uint32_t frame, int count)
{
    stage->frames[frame].unfilled += count;
    stage->unfilled_pages += count;
}

uint64_t halite_stage_unfilled_pages(const struct halite_stage *stage)
{
    int64_t pages = stage->unfilled_pages;

    return (uint64_t)MAX(pages, 0);
}

void halite_stage_limit_unfilled(struct halite_stage *stage, uint64_t pages)
{
    stage->unfilled_limit = (int64_t)MIN(pages, INT64_MAX);
}

void halite_stage_discard(struct halite_stage *stage, uint32_t first_page, uint32_t count)
{
    uint32_t frame = first_page / HALITE_HUGE_PAGES;

    if (halite_stage_holds(stage, frame)) {
        halite_frame_drop_part(staged(stage, first_page), count * HALITE_PAGE_BYTES);
    } else {
        stage->frames[frame].way = DIRECT;
    }
}

static void decide(struct halite_stage *stage, uint32_t frame)
{
    uint32_t first = frame * HALITE_HUGE_PAGES;
    const struct halite_ram_block *block = halite_machine_block_of(stage->ram.machine, first);
    const uint8_t *host = halite_ram_address(&stage->ram, first);
    struct halite_frame_pages present;
    unsigned char undecided = UNDECIDED;
    bool suits = first + HALITE_HUGE_PAGES <= block->first_page + block->page_count &&
                 (uintptr_t)host % HALITE_HUGE_BYTES == 0 &&
                 stage->unfilled_pages + HALITE_HUGE_PAGES <= stage->unfilled_limit &&
                 halite_pagemap_read_frame(stage->pagemap, host, &present) &&
                 (!present.count ||
                  (halite_mover_merges(stage->mover) && present.count <= stage->spare_pages));

    if (atomic_compare_exchange_strong(&stage->frames[frame].way, &undecided,
                                       suits ? STAGED : DIRECT) &&
        suits) {
        hold_twice(stage, frame, present.count);
        add_unfilled(stage, frame, HALITE_HUGE_PAGES);
    }
}

/* These three take pages of one frame. */
static bool put_direct(struct halite_stage *stage, uint32_t page, uint32_t count,
                       const uint8_t *bytes, struct halite_error *err)
{
    uint32_t frame = page / HALITE_HUGE_PAGES;

    if (!stage->guest.put(stage->guest.opaque, page, count, bytes, err)) {
        return false;
    }
    /* Past the allowance, a frame gives up its huge page rather than the host its memory. */
    if (halite_stage_holds(stage, frame) && !hold_twice(stage, frame, count)) {
        halite_frame_drop_part(staged(stage, page), count * HALITE_PAGE_BYTES);
    }
    return true;
}

static bool put_cold(struct halite_stage *stage, uint32_t page, uint32_t count,
                     const uint8_t *bytes, struct halite_error *err)
{
    uint32_t frame = page / HALITE_HUGE_PAGES;

    if (stage->frames[frame].way == UNDECIDED) {
        decide(stage, frame);
    }
    if (!bytes || !halite_stage_holds(stage, frame)) {
        return put_direct(stage, page, count, bytes, err);
    }
    memcpy(staged(stage, page), bytes, count * HALITE_PAGE_BYTES);
    add_unfilled(stage, frame, -(int)count);
    return true;
}

static bool put_in_place(struct halite_stage *stage, uint32_t page, uint32_t count,
                         const uint8_t *bytes, struct halite_error *err)
{
    return halite_stage_is_whole(stage, page)
               ? halite_hugetlb_put(stage->hugetlb, page, count, bytes, err)
               : stage->guest.put(stage->guest.opaque, page, count, bytes, err);
}

static bool put_by_frame(__typeof__(put_cold) *put, struct halite_stage *stage, uint32_t page,
                         uint32_t count, const uint8_t *bytes, struct halite_error *err)
{
    put = stage->hugetlb ? put_in_place : put;
    for (uint32_t done = 0, step; done < count; done += step) {
        step = MIN(count - done, HALITE_HUGE_PAGES - (page + done) % HALITE_HUGE_PAGES);
        if (!put(stage, page + done, step, bytes ? bytes + done * HALITE_PAGE_BYTES : NULL, err)) {
            return false;
        }
    }
    return true;
}

static bool install_direct(void *opaque, uint32_t page, uint32_t count, const uint8_t *bytes,
                           struct halite_error *err)
{
    return put_by_frame(put_direct, opaque, page, count, bytes, err);
}

static bool install_cold(void *opaque, uint32_t page, uint32_t count, const uint8_t *bytes,
                         struct halite_error *err)
{
    return put_by_frame(put_cold, opaque, page, count, bytes, err);
}

struct halite_installer halite_stage_direct_installer(struct halite_stage *stage)
{
    return (struct halite_installer){ .put = install_direct, .opaque = stage };
}

struct halite_installer halite_stage_cold_installer(struct halite_stage *stage)
{
    return (struct halite_installer){ .put = install_cold, .opaque = stage };
}

bool halite_stage_serve(struct halite_stage *stage, uint32_t first_page, uint32_t count,
                        struct halite_error *err)
{
    return !halite_stage_holds(stage, first_page / HALITE_HUGE_PAGES) ||
           put_direct(stage, first_page, count, staged(stage, first_page), err);
}

/* Copies what the guest lacks. Pages that were never staged are zero, and can stay missing. */
static bool copy_frame(const struct halite_stage *stage, uint32_t first, struct halite_error *err)
{
    struct halite_frame_pages ours, theirs;

    if (!halite_pagemap_read_frame(stage->pagemap, staged(stage, first), &ours) ||
        !halite_pagemap_read_frame(stage->pagemap, halite_ram_address(&stage->ram, first),
                                   &theirs)) {
        return stage->guest.put(stage->guest.opaque, first, HALITE_HUGE_PAGES, staged(stage, first),
                                err);
    }
    for (uint32_t start = 0, end; start < HALITE_HUGE_PAGES; start = end + 1) {
        for (end = start;
             end < HALITE_HUGE_PAGES && bit_test(ours.bits, end) && !bit_test(theirs.bits, end);) {
            end++;
        }
        if (end > start && !stage->guest.put(stage->guest.opaque, first + start, end - start,
                                             staged(stage, first + start), err)) {
            return false;
        }
    }
    return true;
}

void halite_stage_forget(struct halite_stage *stage, uint32_t frame)
{
    madvise(staged(stage, frame * HALITE_HUGE_PAGES), HALITE_HUGE_BYTES, MADV_DONTNEED);
    stage->frames[frame].way = DIRECT;
    stage->spare_pages += stage->frames[frame].twice;
    add_unfilled(stage, frame, -stage->frames[frame].unfilled);
}

bool halite_stage_settle(struct halite_stage *stage, uint32_t frame, struct halite_error *err)
{
    uint32_t first = frame * HALITE_HUGE_PAGES;

    if (stage->hugetlb) {
        return halite_hugetlb_settle(stage->hugetlb, frame, err);
    }
    if (!halite_mover_move(stage->mover, halite_ram_address(&stage->ram, first),
                           staged(stage, first)) &&
        !copy_frame(stage, first, err)) {
        return false;
    }
    halite_stage_forget(stage, frame);
    return true;
}
