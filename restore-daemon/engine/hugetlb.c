/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/hugetlb.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "halite/base/util.h"
#include "halite/host/memfile.h"
#include "halite/host/numa.h"

struct frame {
    uint8_t *back; /* In the second mapping, or NULL if it is not hugetlb memory. Constant. */
    bool is_fresh; /* Its file had no page at all at the start. Constant. */
    atomic_uchar state;
    _Atomic uint64_t put[HALITE_HUGE_PAGES / 64];
};

/* No atomic here publishes anything: the engine's own hand-overs order the bytes. */
struct halite_hugetlb {
    struct halite_ram ram;
    int uffd;
    struct frame *frames;
    uint8_t *scratch; /* One frame, for settling. */
};
DEFINE_AUTO(halite_hugetlb)

static bool map_again(struct halite_hugetlb *hugetlb, size_t index, struct halite_error *err)
{
    const struct halite_ram_block *block = &hugetlb->ram.machine->blocks[index];
    const struct halite_mapping *mapping = &hugetlb->ram.mappings[index];
    struct frame *frames = &hugetlb->frames[block->first_page / HALITE_HUGE_PAGES];
    size_t bytes = block->page_count * HALITE_PAGE_BYTES;
    struct stat file;
    bool is_fresh = fstat(mapping->shared_fd, &file) == 0 && !file.st_blocks;
    uint8_t *back = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, mapping->shared_fd,
                         (off_t)mapping->shared_offset);

    if (back == MAP_FAILED) {
        return halite_fail_errno(
            err, errno, "cannot reserve %" PRIu64 " MiB of hugetlb pages (" HALITE_POOL_REMEDY ")",
            bytes / MIB);
    }
    for (size_t i = 0; i < bytes / HALITE_HUGE_BYTES; i++) {
        frames[i].back = back + i * HALITE_HUGE_BYTES;
        frames[i].is_fresh = is_fresh;
    }
    madvise(back, bytes, MADV_DONTFORK);
    madvise(back, bytes, MADV_DONTDUMP);
    return halite_numa_copy_policy(back, mapping->host, bytes, err);
}

struct halite_hugetlb *halite_hugetlb_new(struct halite_ram ram, int uffd, struct halite_error *err)
{
    AUTO(halite_hugetlb) *hugetlb = halite_alloc(1, sizeof(*hugetlb), err);

    if (!hugetlb ||
        !(hugetlb->frames = halite_alloc(DIV_UP(ram.machine->page_count, HALITE_HUGE_PAGES),
                                         sizeof(struct frame), err))) {
        return NULL;
    }
    hugetlb->ram = ram;
    hugetlb->uffd = uffd;
    for (size_t i = 0; i < ram.machine->block_count; i++) {
        if (ram.mappings[i].hugetlb && !map_again(hugetlb, i, err)) {
            return NULL;
        }
    }
    hugetlb->scratch = halite_alloc_pages(HALITE_HUGE_PAGES, err);
    return hugetlb->scratch ? TAKE(hugetlb) : NULL;
}

void halite_hugetlb_free(struct halite_hugetlb *hugetlb)
{
    if (!hugetlb) {
        return;
    }
    for (size_t i = 0; hugetlb->frames && i < hugetlb->ram.machine->block_count; i++) {
        const struct halite_ram_block *block = &hugetlb->ram.machine->blocks[i];
        uint8_t *back = hugetlb->frames[block->first_page / HALITE_HUGE_PAGES].back;

        if (back) {
            munmap(back, block->page_count * HALITE_PAGE_BYTES);
        }
    }
    halite_free_pages(hugetlb->scratch, HALITE_HUGE_PAGES);
    free(hugetlb->frames);
    free(hugetlb);
}

bool halite_hugetlb_has(const struct halite_hugetlb *hugetlb, uint32_t frame)
{
    return hugetlb->frames[frame].back;
}

enum halite_hugetlb_state halite_hugetlb_state(const struct halite_hugetlb *hugetlb, uint32_t frame)
{
    return hugetlb->frames[frame].state;
}

static bool begin(struct frame *frame, struct halite_error *err)
{
    unsigned char stale = HALITE_HUGETLB_STALE;

    if (frame->state == stale &&
        !halite_memfile_take_from_pool(frame->back, HALITE_HUGE_BYTES, err)) {
        return false;
    }
    atomic_compare_exchange_strong(&frame->state, &stale, HALITE_HUGETLB_BEGUN);
    return true;
}

bool halite_hugetlb_put(struct halite_hugetlb *hugetlb, uint32_t page, uint32_t count,
                        const uint8_t *bytes, struct halite_error *err)
{
    struct frame *frame = &hugetlb->frames[page / HALITE_HUGE_PAGES];
    uint32_t first = page % HALITE_HUGE_PAGES;

    if (!bytes || frame->state == HALITE_HUGETLB_SETTLED) {
        return true;
    }
    if (!begin(frame, err)) {
        return false;
    }
    memcpy(frame->back + first * HALITE_PAGE_BYTES, bytes, count * HALITE_PAGE_BYTES);
    for (uint32_t index = first; index < first + count; index++) {
        frame->put[index / 64] |= UINT64_C(1) << (index % 64);
    }
    return true;
}

/* Looks past the mappings, so that a hole stays one. */
static bool begin_unless_zero(struct halite_hugetlb *hugetlb, uint32_t number,
                              struct halite_error *err)
{
    uint32_t page = number * HALITE_HUGE_PAGES;
    const struct halite_ram_block *block = halite_machine_block_of(hugetlb->ram.machine, page);

    if (!halite_memfile_read(halite_ram_mapping(&hugetlb->ram, page),
                             (page - block->first_page) * HALITE_PAGE_BYTES, hugetlb->scratch,
                             HALITE_HUGE_BYTES, err)) {
        return false;
    }
    for (size_t at = 0; at < HALITE_HUGE_BYTES; at += HALITE_PAGE_BYTES) {
        if (!halite_page_is_zero(hugetlb->scratch + at)) {
            return begin(&hugetlb->frames[number], err);
        }
    }
    return true;
}

static void zero_the_rest(const struct frame *frame)
{
    for (uint32_t index = 0; index < HALITE_HUGE_PAGES; index++) {
        if (!(frame->put[index / 64] >> (index % 64) & 1)) {
            memset(frame->back + index * HALITE_PAGE_BYTES, 0, HALITE_PAGE_BYTES);
        }
    }
}

bool halite_hugetlb_settle(struct halite_hugetlb *hugetlb, uint32_t number,
                           struct halite_error *err)
{
    struct frame *frame = &hugetlb->frames[number];

    if (frame->state == HALITE_HUGETLB_STALE && !frame->is_fresh &&
        !begin_unless_zero(hugetlb, number, err)) {
        return false;
    }
    if (frame->state == HALITE_HUGETLB_BEGUN && !frame->is_fresh) {
        zero_the_rest(frame);
    }
    frame->state = HALITE_HUGETLB_SETTLED;
    halite_memfile_map(hugetlb->uffd,
                       (uintptr_t)halite_ram_address(&hugetlb->ram, number * HALITE_HUGE_PAGES),
                       HALITE_HUGE_BYTES, true);
    return true;
}
