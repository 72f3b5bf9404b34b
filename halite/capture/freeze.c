/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A frozen page has two customers: the guest, which needs it *returned*, and the writer, which
 * needs it *saved*. A fault returns one memory block, by copying. Once all of a 2 MiB chunk is
 * saved, what is left of it goes *home* at once, if possible by moving the huge page back. A page
 * that both have had is dropped sooner, which splits the huge page, only past an allowance.
 *
 * Shared RAM is the other way round. Its pages never leave their file, where the writer reads them;
 * a fault copies a memory block out before it lets the guest at the original. So the guest's memory
 * is never at stake, and going home only maps it again. On hugetlb each copy is 2 MiB of ordinary
 * memory, of which such a host may have little: then faults wait for the writer, or the save fails.
 *
 * In a clone, a page that is missing is the template's rather than zero. So every page goes back,
 * and is shared again if it equals the template's.
 *
 * Memory that a restore has left packed is missing from the copy too. A fault, or the writer,
 * unpacks a block into the copy, and from there its pages go the way of all others.
 *
 * Threads: the fault thread, which takes no lock that a faulting thread can hold; the writer's
 * pool, through release(); and the owner. A chunk's state is under its lock; the other locks
 * nest inside that, but for the one that unpacking takes. Thawing sends every chunk home before it
 * stops the fault thread.
 */
#include "halite/capture/freeze.h"

#include <poll.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "halite/base/util.h"
#include "halite/capture/aside.h"
#include "halite/host/huge.h"
#include "halite/host/memfile.h"
#include "halite/host/meminfo.h"
#include "halite/host/mover.h"
#include "halite/host/populated.h"
#include "halite/host/template.h"

#define CHUNK_WORDS (HALITE_HUGE_PAGES / 64)
#define LOCK_COUNT 64u
#define FAULT_BATCH 16u
#define RETRY_WAIT_US 10000
/* Copies of hugetlb pages, past the first few, leave the host this much. */
#define FEW_HUGE_COPIES 4
#define HOST_RESERVE_BYTES (128 * MIB)
#define ROOM_PATIENCE_US 2000000
#define ROOM_POLL_US 500

struct chunk {
    uint64_t returned[CHUNK_WORDS];
    uint64_t saved[CHUNK_WORDS];
    uint64_t unpacked[CHUNK_WORDS];
    uint32_t kept; /* Pages that nobody needs, but that keep the huge page whole. */
    bool split;    /* Part of the copy has been dropped. */
    bool sparse;   /* It had holes at the instant, as a balloon leaves. */
    bool copied;   /* It is a hugetlb page, and a copy is held. */
    bool home;     /* The guest has all its data; pages that are still missing are zero. */
};

/* A chunk with its place in both mappings, while its lock is held. */
struct held {
    struct chunk *chunk;
    pthread_mutex_t *lock;
    uint32_t first_page, page_count;
    bool small, preallocated;
    uint8_t *guest, *frozen;
    const struct halite_mapping *shared; /* If it is of shared RAM, and not small. */
    uint64_t offset;                     /* In its RAM block. */
    const struct halite_template *tmpl;
    uint32_t tmpl_page;
};

struct halite_freeze {
    /* Constant once captured. */
    const struct halite_ram *ram;
    uint64_t *addresses;
    int uffd, stop_fd;
    uint32_t memory_block_pages;
    struct halite_aside *aside;
    struct halite_packed_memory *packed; /* Or NULL. */

    /* The owner's. `populated` is constant once surveyed, and the fault thread never reads it. */
    pthread_t fault_thread;
    bool has_thread, captured, surveyed;
    uint64_t *populated;

    struct chunk *chunks;
    pthread_mutex_t locks[LOCK_COUNT];
    atomic_bool trace_only;      /* Publishes nothing. */
    _Atomic int64_t spare_pages; /* Nor does this: how many more may be kept. */
    atomic_uint huge_copies;     /* Nor this. */
    atomic_bool is_lost;         /* Says that `loss` is worth a look. */

    pthread_mutex_t mover_lock;
    struct halite_mover *mover; /* Constant; or NULL where chunks are always copied. */

    pthread_mutex_t trace_lock;
    struct halite_trace touches;
    struct halite_fault_stats stats;
    struct halite_error loss; /* Why part of the instant could not be copied. */
};
DEFINE_AUTO(halite_freeze)

static struct held hold(struct halite_freeze *freeze, uint32_t page)
{
    const struct halite_ram_block *block = halite_machine_block_of(freeze->ram->machine, page);
    uint32_t number = page / HALITE_HUGE_PAGES, first = number * HALITE_HUGE_PAGES;
    const struct halite_mapping *copy =
        &halite_aside_copy(freeze->aside)->mappings[block - freeze->ram->machine->blocks];
    const struct halite_mapping *mapping =
        &freeze->ram->mappings[block - freeze->ram->machine->blocks];
    struct held held = {
        .chunk = &freeze->chunks[number],
        .lock = &freeze->locks[number % LOCK_COUNT],
        .first_page = first,
        .page_count = MIN(block->first_page + block->page_count - first, HALITE_HUGE_PAGES),
        .small = halite_aside_is_small(block),
        .preallocated = mapping->preallocated,
        .tmpl = mapping->tmpl,
        .tmpl_page = mapping->tmpl_page + first - block->first_page,
        .guest = halite_ram_address(freeze->ram, first),
        .frozen = halite_ram_address(halite_aside_copy(freeze->aside), first),
        .shared = copy->shared_fd >= 0 ? copy : NULL,
        .offset = (first - block->first_page) * HALITE_PAGE_BYTES,
    };

    pthread_mutex_lock(held.lock);
    return held;
}

static void let_go(struct held *held)
{
    pthread_mutex_unlock(held->lock);
}
#define HELD __attribute__((cleanup(let_go))) struct held

/* The copy is the only one there is, so this waits for whatever is wrong to pass. */
static void give(const struct halite_freeze *freeze, const struct held *held, uint32_t index,
                 uint32_t count, bool zeros)
{
    size_t offset = index * HALITE_PAGE_BYTES;
    const uint8_t *bytes = zeros ? NULL : held->frozen + offset;
    uint64_t address = (uintptr_t)held->guest + offset;

    while (held->tmpl ? !halite_template_give(held->tmpl, held->tmpl_page + index, count, bytes,
                                              freeze->uffd, address, IGNORE_ERROR)
                      : !halite_uffd_fill(freeze->uffd, address, bytes, count * HALITE_PAGE_BYTES,
                                          IGNORE_ERROR)) {
        usleep(RETRY_WAIT_US);
    }
}

static void drop(struct halite_freeze *freeze, const struct held *held, uint32_t index,
                 uint32_t count)
{
    uint8_t *start = held->frozen + index * HALITE_PAGE_BYTES;

    if (held->chunk->split || held->shared || held->tmpl) {
        madvise(start, count * HALITE_PAGE_BYTES, MADV_DONTNEED);
    } else if (freeze->mover && halite_mover_merges(freeze->mover) &&
               freeze->spare_pages >= count) {
        freeze->spare_pages -= count;
        held->chunk->kept += count;
    } else {
        halite_frame_drop_part(start, count * HALITE_PAGE_BYTES);
        held->chunk->split = true;
    }
}

static bool is_owed(const struct halite_freeze *freeze, const struct held *held, uint32_t index)
{
    return (bit_test(freeze->populated, held->first_page + index) ||
            bit_test(held->chunk->unpacked, index)) &&
           !bit_test(held->chunk->returned, index);
}

/* Zero pages stay missing, so that giving back populates nothing, unless RAM is to keep them. */
static bool needs_copying(const struct halite_freeze *freeze, const struct held *held,
                          uint32_t index)
{
    return is_owed(freeze, held, index) &&
           (held->preallocated || held->tmpl || bit_test(held->chunk->unpacked, index) ||
            !halite_page_is_zero(held->frozen + index * HALITE_PAGE_BYTES));
}

static bool move_home(struct halite_freeze *freeze, const struct held *held)
{
    LOCK_GUARD(&freeze->mover_lock);
    return freeze->mover && halite_mover_move(freeze->mover, held->guest, held->frozen);
}

static void copy_home(const struct halite_freeze *freeze, const struct held *held)
{
    for (uint32_t index = 0, end; index < held->page_count; index = end + 1) {
        for (end = index; end < held->page_count && needs_copying(freeze, held, end);) {
            end++;
        }
        give(freeze, held, index, end - index, false);
    }
}

/* This only spares the guest faults, now and after the thaw. */
static void map_home(const struct halite_freeze *freeze, const struct held *held)
{
    for (uint32_t index = 0, end; index < held->page_count; index = end + 1) {
        for (end = index; end < held->page_count && is_owed(freeze, held, end);) {
            end++;
        }
        halite_memfile_map(freeze->uffd, (uintptr_t)held->guest + index * HALITE_PAGE_BYTES,
                           (end - index) * HALITE_PAGE_BYTES, held->shared->hugetlb);
    }
    madvise(halite_aside_original(freeze->aside, held->first_page),
            held->page_count * HALITE_PAGE_BYTES, MADV_DONTNEED);
}

static void send_home(struct halite_freeze *freeze, const struct held *held)
{
    uint32_t owed = 0, returned = 0;

    if (held->chunk->home || held->small) {
        return;
    }
    for (uint32_t index = 0; index < held->page_count; index++) {
        owed += is_owed(freeze, held, index);
        returned += bit_test(held->chunk->returned, index);
    }
    held->chunk->sparse = owed && owed + returned < held->page_count;
    if (held->shared) {
        map_home(freeze, held);
    } else if (owed &&
               (owed + returned < HALITE_HUGE_PAGES || held->tmpl || !move_home(freeze, held))) {
        copy_home(freeze, held);
    }
    madvise(held->frozen, held->page_count * HALITE_PAGE_BYTES, MADV_DONTNEED);
    freeze->spare_pages += held->chunk->kept;
    freeze->huge_copies -= held->chunk->copied;
    held->chunk->home = true;
}

static bool all_saved(const struct halite_freeze *freeze, const struct held *held)
{
    for (uint32_t i = 0, word = held->first_page / 64; i < DIV_UP(held->page_count, 64);
         i++, word++) {
        uint64_t packed = freeze->packed ? freeze->packed->pages[word] : 0;

        if ((freeze->populated[word] | packed) & ~held->chunk->saved[i]) {
            return false;
        }
    }
    return true;
}

/* Releases consecutive pages of one chunk. */
static void release_run(struct halite_freeze *freeze, uint32_t page, uint32_t count)
{
    HELD held = hold(freeze, page);
    uint32_t first = page - held.first_page;

    for (uint32_t index = first; index < first + count; index++) {
        bit_set(held.chunk->saved, index);
    }
    if (all_saved(freeze, &held)) {
        send_home(freeze, &held);
        return;
    }
    for (uint32_t index = first, end; index < first + count; index = end + 1) {
        for (end = index; end < first + count && bit_test(held.chunk->returned, end);) {
            end++;
        }
        if (end > index) {
            drop(freeze, &held, index, end - index);
        }
    }
}

static void release(void *opaque, const uint32_t *pages, size_t count)
{
    for (size_t start = 0, end; start < count; start = end) {
        end = start + halite_page_run(pages + start, count - start);
        release_run(opaque, pages[start], (uint32_t)(end - start));
    }
}

/* The pages are of one chunk. If that is home, the writer has no more use for them. */
static bool put_unpacked(void *opaque, uint32_t page, uint32_t count, const uint8_t *bytes,
                         struct halite_error *err)
{
    struct halite_freeze *freeze = opaque;
    HELD held = hold(freeze, page);
    uint32_t first = page - held.first_page;

    (void)err;
    memcpy(held.frozen + first * HALITE_PAGE_BYTES, bytes, count * HALITE_PAGE_BYTES);
    for (uint32_t index = first; index < first + count; index++) {
        bit_set(held.chunk->unpacked, index);
    }
    if (held.chunk->home) {
        give(freeze, &held, first, count, false);
        madvise(held.frozen + first * HALITE_PAGE_BYTES, count * HALITE_PAGE_BYTES, MADV_DONTNEED);
    }
    return true;
}

/* The save will fail, so nothing more need be copied. */
static void lose(struct halite_freeze *freeze, const struct halite_error *cause)
{
    pthread_mutex_lock(&freeze->trace_lock);
    freeze->loss = *cause;
    pthread_mutex_unlock(&freeze->trace_lock);
    freeze->is_lost = true;
}

/* Better no save than a guest that the kernel kills. The writer needs the chunks' locks. */
static void await_room(struct halite_freeze *freeze)
{
    struct halite_error err;

    for (uint64_t since_us = halite_now_us();
         freeze->huge_copies > FEW_HUGE_COPIES && !freeze->is_lost &&
         halite_meminfo_available_bytes() < HOST_RESERVE_BYTES;
         usleep(ROOM_POLL_US)) {
        if (halite_now_us() - since_us > ROOM_PATIENCE_US) {
            halite_error_set(&err, HALITE_IO,
                             "the host has too little memory outside its hugetlb pool to keep a "
                             "copy of what the guest changes during the save; free some memory, "
                             "or pause the guest, and save it again");
            lose(freeze, &err);
        }
    }
}

/* Returns whether this is the guest's first touch of these pages, which it may then have. */
static bool copy_out(struct halite_freeze *freeze, const struct held *held, uint32_t first,
                     uint32_t count)
{
    size_t offset = first * HALITE_PAGE_BYTES;
    struct halite_error err;
    bool saved = true;

    if (held->chunk->home || bit_test(held->chunk->returned, first)) {
        return false;
    }
    for (uint32_t index = first; index < first + count; index++) {
        bit_set(held->chunk->returned, index);
        saved &= bit_test(held->chunk->saved, index);
    }
    if (saved || freeze->trace_only || freeze->is_lost) {
        return true;
    }
    if (!halite_memfile_read(held->shared, held->offset + offset, held->frozen + offset,
                             count * HALITE_PAGE_BYTES, &err)) {
        lose(freeze, &err);
    }
    held->chunk->copied = held->shared->hugetlb;
    freeze->huge_copies += held->chunk->copied;
    return true;
}

/* A page can fault again, since the kernel may unmap it at any time, as to swap it. */
static bool answer_shared(struct halite_freeze *freeze, const struct held *held, uint32_t index,
                          uint32_t first, uint32_t count)
{
    bool first_touch = copy_out(freeze, held, first, count);
    uintptr_t guest = (uintptr_t)held->guest;

    if (!first_touch || !halite_memfile_map(freeze->uffd, guest + first * HALITE_PAGE_BYTES,
                                            count * HALITE_PAGE_BYTES, held->shared->hugetlb)) {
        halite_memfile_answer(freeze->uffd, guest + index * HALITE_PAGE_BYTES,
                              held->shared->hugetlb);
    }
    return first_touch;
}

/* If this fails, the fault waits for the restore, which has a policy for lost memory. */
static bool unpack_memory_block(struct halite_freeze *freeze, uint32_t page)
{
    uint32_t first = page & ~(freeze->memory_block_pages - 1);
    struct halite_error err;

    for (page = first; freeze->packed && page < first + freeze->memory_block_pages; page++) {
        uint32_t block = halite_suspended_restore_find(freeze->packed->restore, page).block;

        if (!halite_packed_memory_unpack(freeze->packed, block, &err)) {
            lose(freeze, &err);
            return false;
        }
    }
    return true;
}

/* A guest that takes one fresh page soon takes its neighbours, if they are not packed. */
static void give_zeros(const struct halite_freeze *freeze, const struct held *held, uint32_t page)
{
    uint32_t first = page & ~63U, end = MIN(first + 64, held->first_page + held->page_count);

    if (freeze->packed) {
        struct halite_extent alike = halite_suspended_restore_find(freeze->packed->restore, page);

        first = MAX(first, alike.first_page);
        end = MIN(end, alike.first_page + alike.page_count);
    }
    give(freeze, held, page - held->first_page, 1, true);
    give(freeze, held, first - held->first_page, end - first, true);
}

/* Returns whether this is the guest's first touch of the memory block. */
static bool answer(struct halite_freeze *freeze, uint32_t page)
{
    HELD held = hold(freeze, page);
    uint32_t index = page - held.first_page;
    uint32_t first = index & ~(freeze->memory_block_pages - 1);
    uint32_t count = MIN(freeze->memory_block_pages, held.page_count - first);
    bool saved = true;

    if (held.shared) {
        return answer_shared(freeze, &held, index, first, count);
    }
    if (held.chunk->home) {
        give_zeros(freeze, &held, page);
        return false;
    }
    if (bit_test(held.chunk->returned, index)) {
        /* Another vCPU asked at the same time, or the kernel has unmapped a shared page. */
        if (held.tmpl) {
            give(freeze, &held, index, 1, true);
        }
        return false;
    }
    give(freeze, &held, first, count, false);
    for (index = first; index < first + count; index++) {
        bit_set(held.chunk->returned, index);
        saved &= bit_test(held.chunk->saved, index);
    }
    if (saved || freeze->trace_only) {
        drop(freeze, &held, first, count);
    }
    return true;
}

static void *serve_faults(void *opaque)
{
    struct halite_freeze *freeze = opaque;
    struct pollfd fds[] = { { freeze->uffd, POLLIN, 0 }, { freeze->stop_fd, POLLIN, 0 } };
    struct halite_fault faults[FAULT_BATCH];

    while (poll(fds, ARRAY_COUNT(fds), -1) < 0 || !fds[1].revents) {
        int count = halite_uffd_read(freeze->uffd, faults, FAULT_BATCH, IGNORE_ERROR);
        uint64_t start_us = halite_now_us();

        for (int i = 0; i < count; i++) {
            struct halite_touch touch = { halite_machine_page_mapped(freeze->ram->machine,
                                                                     freeze->addresses,
                                                                     faults[i].address),
                                          faults[i].thread_id };

            await_room(freeze);
            bool first_touch = touch.page != HALITE_NO_PAGE &&
                               unpack_memory_block(freeze, touch.page) &&
                               answer(freeze, touch.page);

            LOCK_GUARD(&freeze->trace_lock);
            if (first_touch) {
                /* A touch that cannot be noted costs only order. */
                halite_trace_add(&freeze->touches, touch, IGNORE_ERROR);
            }
            halite_fault_stats_add(&freeze->stats, halite_now_us() - start_us);
        }
    }
    return NULL;
}

struct halite_freeze *halite_freeze_new(const struct halite_ram *ram, int uffd,
                                        const struct halite_suspended_restore *restore,
                                        uint32_t memory_block_pages, struct halite_error *err)
{
    AUTO(halite_freeze) *freeze = halite_alloc(1, sizeof(*freeze), err);
    uint32_t page_count = ram->machine->page_count;

    if (!freeze) {
        return NULL;
    }
    freeze->ram = ram;
    freeze->uffd = uffd;
    freeze->memory_block_pages = memory_block_pages;
    freeze->mover = halite_mover_new(uffd, IGNORE_ERROR);
    freeze->spare_pages = halite_frames_allowance(ram->machine);
    pthread_mutex_init(&freeze->mover_lock, NULL);
    pthread_mutex_init(&freeze->trace_lock, NULL);
    for (size_t i = 0; i < LOCK_COUNT; i++) {
        pthread_mutex_init(&freeze->locks[i], NULL);
    }
    if ((freeze->stop_fd = halite_event_new(err)) < 0 ||
        !(freeze->addresses = halite_ram_addresses(ram, err)) ||
        !(freeze->populated = halite_bitmap_new(page_count, err)) ||
        !(freeze->chunks =
              halite_alloc(DIV_UP(page_count, HALITE_HUGE_PAGES), sizeof(struct chunk), err)) ||
        !(freeze->aside = halite_aside_new(ram, uffd, restore, err)) ||
        (restore &&
         !(freeze->packed = halite_packed_memory_new(
               restore, (struct halite_installer){ .put = put_unpacked, .opaque = freeze },
               err)))) {
        return NULL;
    }
    return TAKE(freeze);
}

bool halite_freeze_capture(struct halite_freeze *freeze, struct halite_error *err)
{
    if (!halite_memfile_claim(freeze->ram, err)) {
        return false;
    }
    freeze->captured = true;
    freeze->has_thread =
        halite_aside_move(freeze->aside, err) &&
        halite_thread_start(&freeze->fault_thread, "halite-faults", serve_faults, freeze, err);
    if (!freeze->has_thread) {
        halite_freeze_thaw(freeze);
    }
    return freeze->has_thread;
}

/* A clone's page can hold data without being mapped. */
static void survey_clone(struct halite_freeze *freeze)
{
    for (size_t i = 0; i < freeze->ram->machine->block_count; i++) {
        uint32_t count =
            freeze->ram->mappings[i].tmpl ? halite_aside_moved_pages(freeze->aside, i) : 0;

        while (count) {
            bit_set(freeze->populated, freeze->ram->machine->blocks[i].first_page + --count);
        }
    }
}

/* The copy seems to have a packed page if a fault has unpacked it, or the kernel will not tell. */
static void survey_packed(struct halite_freeze *freeze)
{
    halite_packed_memory_survey(freeze->packed);
    for (uint32_t i = 0; i < DIV_UP(freeze->ram->machine->page_count, 64); i++) {
        freeze->populated[i] &= ~freeze->packed->pages[i];
    }
}

/* Pages that the fault thread maps or drops meanwhile are zero or returned: either answer does. */
static void survey(struct halite_freeze *freeze)
{
    if (!freeze->surveyed) {
        halite_ram_find_populated(halite_aside_copy(freeze->aside), freeze->populated);
        survey_clone(freeze);
        if (freeze->packed) {
            survey_packed(freeze);
        }
        freeze->surveyed = true;
    }
}

/* Sends home the chunks that the writer has no more use for, or all. */
static void sweep(struct halite_freeze *freeze, bool all)
{
    survey(freeze);
    for (uint32_t page = 0; page < freeze->ram->machine->page_count; page += HALITE_HUGE_PAGES) {
        HELD held = hold(freeze, page);

        if (all || all_saved(freeze, &held)) {
            send_home(freeze, &held);
        }
    }
}

static const uint8_t *get_page(void *opaque, uint32_t page, uint8_t *scratch,
                               struct halite_error *err)
{
    const struct halite_freeze *freeze = opaque;

    (void)scratch;
    (void)err;
    return halite_ram_address(halite_aside_copy(freeze->aside), page);
}

static bool confirm(void *opaque, struct halite_error *err)
{
    struct halite_freeze *freeze = opaque;

    pthread_mutex_lock(&freeze->trace_lock);
    bool good = freeze->loss.code == HALITE_OK;

    if (!good) {
        *err = freeze->loss;
    }
    pthread_mutex_unlock(&freeze->trace_lock);
    return good && halite_memfile_is_still_ours(freeze->ram, err);
}

/* Under the lock, the guest cannot come by a page that it does not have. */
static const uint8_t *get_shared_page(void *opaque, uint32_t page, uint8_t *scratch,
                                      struct halite_error *err)
{
    struct halite_freeze *freeze = opaque;
    HELD held = hold(freeze, page);
    size_t offset = (page - held.first_page) * HALITE_PAGE_BYTES;

    if (freeze->is_lost && !confirm(freeze, err)) {
        return NULL;
    }
    if (!held.shared || bit_test(held.chunk->returned, page - held.first_page)) {
        return held.frozen + offset;
    }
    if (!held.shared->hugetlb) {
        return memcpy(scratch, halite_aside_original(freeze->aside, page), HALITE_PAGE_BYTES);
    }
    /* hugetlbfs does not tell its holes, and a mapping would fill them from the pool. */
    return halite_memfile_read(held.shared, held.offset + offset, scratch, HALITE_PAGE_BYTES, err)
               ? scratch
               : NULL;
}

struct halite_memory halite_freeze_memory(struct halite_freeze *freeze)
{
    sweep(freeze, false);
    return (struct halite_memory){
        .page = halite_ram_is_shared(freeze->ram) ? get_shared_page : get_page,
        .release = release,
        .populated = freeze->populated,
        .opaque = freeze,
        .confirm = confirm,
    };
}

struct halite_packed_memory *halite_freeze_packed(const struct halite_freeze *freeze)
{
    return freeze->packed;
}

void halite_freeze_trace_only(struct halite_freeze *freeze)
{
    freeze->trace_only = true;
    sweep(freeze, false);
}

void halite_freeze_take_touches(struct halite_freeze *freeze, struct halite_trace *touches)
{
    LOCK_GUARD(&freeze->trace_lock);
    halite_trace_take(touches, &freeze->touches);
}

struct halite_fault_stats halite_freeze_stats(struct halite_freeze *freeze)
{
    LOCK_GUARD(&freeze->trace_lock);
    return freeze->stats;
}

void halite_freeze_thaw(struct halite_freeze *freeze)
{
    if (freeze->captured) {
        sweep(freeze, true);
        halite_memfile_release(freeze->ram);
        freeze->captured = false;
    }
    if (freeze->has_thread) {
        halite_event_signal(freeze->stop_fd);
        pthread_join(freeze->fault_thread, NULL);
        freeze->has_thread = false;
    }
    halite_aside_free(TAKE(freeze->aside));
}

bool halite_freeze_was_sparse(const struct halite_freeze *freeze, uint32_t page)
{
    return freeze->chunks[page / HALITE_HUGE_PAGES].sparse;
}

void halite_freeze_free(struct halite_freeze *freeze)
{
    if (!freeze) {
        return;
    }
    halite_freeze_thaw(freeze);
    for (size_t i = 0; i < LOCK_COUNT; i++) {
        pthread_mutex_destroy(&freeze->locks[i]);
    }
    pthread_mutex_destroy(&freeze->mover_lock);
    pthread_mutex_destroy(&freeze->trace_lock);
    halite_mover_free(freeze->mover);
    halite_packed_memory_free(freeze->packed);
    halite_trace_clear(&freeze->touches);
    close_fd(&freeze->stop_fd);
    free(freeze->addresses);
    free(freeze->populated);
    free(freeze->chunks);
    free(freeze);
}
