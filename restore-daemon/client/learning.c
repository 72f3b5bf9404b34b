/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/client/learning.h"

#include <poll.h>

#include "halite/base/output.h"
#include "halite/base/util.h"
#include "halite/guest/trace-aging.h"
#include "halite/guest/trace-file.h"
#include "halite/read/queue.h"

#define ENOUGH_TOUCHES 4096u
#define PATIENCE_MS 5000
#define SLOWEST_BYTES_PER_MS 1000
/*
 * So many adjacent blocks make a region: if missed in any order, and if one after the other.
 * Linux misses shorter runs all over its code and slabs, and uses a fifth of what they hold.
 */
#define REGION_BLOCKS 16u
#define SCAN_BLOCKS 4u

struct block {
    size_t fault; /* The number of the first on it, from 1; or 0. Traced blocks have none. */
    bool in_region;
};

/* A page that the order lacked, and the number of the fault that stands for it. */
struct find {
    size_t fault;
    uint32_t page;
};

struct misses {
    struct halite_reader *reader;
    const struct halite_image_info *info;
    struct block *blocks;
    struct find *finds;
    size_t find_count, find_capacity;
};

void halite_learning_clear(struct halite_learning *learning)
{
    halite_trace_clear(&learning->recorded);
    halite_trace_clear(&learning->missed);
    halite_trace_clear(&learning->order);
}

void halite_learning_add(struct halite_learning *learning, struct halite_trace *touches,
                         bool recorded)
{
    halite_trace_name_cpus(touches, learning->cpu_threads);
    halite_trace_append(recorded ? &learning->recorded : &learning->missed, learning->machine,
                        touches, learning->machine, IGNORE_ERROR);
}

bool halite_learning_has_enough(const struct halite_learning *learning)
{
    return learning->recorded.count >= ENOUGH_TOUCHES;
}

bool halite_learning_write(const struct halite_learning *learning, const char *path,
                           struct halite_error *err)
{
    AUTO(halite_output) *output = halite_output_open(path, err);

    return output &&
           halite_trace_file_write(halite_output_fd(output), &learning->recorded, learning->machine,
                                   err) &&
           halite_output_commit(output, err);
}

/* Returns a whole read, for the caller to free. */
static struct halite_read *read_soon(struct halite_source *source, uint64_t offset, uint64_t length,
                                     struct halite_error *err)
{
    AUTO(halite_queue) *queue = halite_queue_new(source, false, err);
    AUTO_FREE struct halite_read *read = NULL;

    if (!queue) {
        return NULL;
    }
    if (length > UINT32_MAX || !halite_queue_submit(queue, offset, (uint32_t)length, false)) {
        return halite_fail_null(err, HALITE_UNSUPPORTED, "its index is too large to read at once");
    }
    struct pollfd ready = { halite_queue_ready_fd(queue), POLLIN, 0 };

    while (!(read = halite_queue_reap(queue))) {
        if (poll(&ready, 1, PATIENCE_MS + (int)(length / SLOWEST_BYTES_PER_MS)) == 0) {
            return halite_fail_null(err, HALITE_IO, "its storage does not answer");
        }
    }
    if (read->error.code != HALITE_OK) {
        *err = read->error;
        return NULL;
    }
    return TAKE(read);
}

/* After this, the reader has all of the page map and waits for no read. */
static bool read_page_map(struct halite_reader *reader, struct halite_source *source,
                          struct halite_error *err)
{
    struct halite_lookup *lookup = halite_reader_lookup(reader);
    uint64_t offset, length = halite_lookup_lacks(lookup, &offset);
    AUTO_FREE struct halite_read *read = length ? read_soon(source, offset, length, err) : NULL;

    return !length || (read && halite_lookup_feed(lookup, offset, read->bytes, length, err));
}

bool halite_learning_read(struct halite_learning *learning, const struct halite_reader *reader,
                          struct halite_source *source, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);

    if (learning->has_read) {
        return true;
    }
    learning->has_read = true;
    AUTO_FREE struct halite_read *stored =
        read_soon(source, info->trace_offset, info->trace_bytes, err);

    return stored && halite_reader_decode_trace(reader, stored->bytes, &learning->order, err);
}

static bool add_find(struct misses *misses, struct find find, struct halite_error *err)
{
    return APPEND(misses->finds, misses->find_count, misses->find_capacity, find, err);
}

/* Marks each run of at least `length` missed blocks. */
static void mark_runs(struct misses *misses, uint32_t length, bool in_sequence)
{
    struct block *blocks = misses->blocks;

    for (uint32_t first = 0, end; first < misses->info->block_count; first = end) {
        end = first + 1;
        while (blocks[first].fault && end < misses->info->block_count &&
               blocks[end].fault > (in_sequence ? blocks[end - 1].fault : 0)) {
            end++;
        }
        for (uint32_t block = first; end - first >= length && block < end; block++) {
            blocks[block].in_region = true;
        }
    }
}

/* A fault on a traced block only outran the reads. */
static bool find_faults(struct misses *misses, const struct halite_trace *faults,
                        struct halite_error *err)
{
    for (size_t i = 0; i < faults->count; i++) {
        struct find find = { i + 1, faults->touches[i].page };
        uint32_t block;

        if (!halite_reader_find(misses->reader, find.page, &block, err)) {
            return false;
        }
        if (block == HALITE_NO_BLOCK ||
            misses->info->blocks[block].origin.kind == HALITE_ORIGIN_ACCESS) {
            continue;
        }
        if (!misses->blocks[block].fault) {
            misses->blocks[block].fault = find.fault;
        }
        if (!add_find(misses, find, err)) {
            return false;
        }
    }
    return true;
}

static bool find_regions(struct misses *misses, struct halite_error *err)
{
    for (uint32_t page = 0;;) {
        struct halite_extent extent;

        if (!halite_reader_next_extent(misses->reader, page, &extent, err)) {
            return false;
        }
        if (extent.block == HALITE_NO_BLOCK) {
            return true;
        }
        struct block block = misses->blocks[extent.block];
        uint32_t end = extent.first_page + extent.page_count;

        for (page = extent.first_page; block.in_region && page < end;
             page = (page | (misses->info->memory_block_pages - 1)) + 1) {
            if (!add_find(misses, (struct find){ block.fault, page }, err)) {
                return false;
            }
        }
        page = end;
    }
}

static int compare_finds(const void *left, const void *right)
{
    const struct find *a = left, *b = right;

    return a->fault != b->fault ? (a->fault > b->fault) - (a->fault < b->fault)
                                : (a->page > b->page) - (a->page < b->page);
}

static bool interpret(struct misses *misses, const struct halite_trace *faults,
                      enum halite_evidence *evidence, struct halite_error *err)
{
    size_t missed = 0, in_regions = 0;

    if (!find_faults(misses, faults, err)) {
        return false;
    }
    mark_runs(misses, REGION_BLOCKS, false);
    mark_runs(misses, SCAN_BLOCKS, true);
    for (uint32_t block = 0; block < misses->info->block_count; block++) {
        missed += misses->blocks[block].fault != 0;
        in_regions += misses->blocks[block].in_region;
    }
    *evidence = 4 * in_regions > 3 * missed ? HALITE_SAW_MOVE : HALITE_SAW_MISSES;
    if (in_regions && !find_regions(misses, err)) {
        return false;
    }
    if (misses->finds) {
        qsort(misses->finds, misses->find_count, sizeof(*misses->finds), compare_finds);
    }
    return true;
}

/*
 * Appends to `lacked` what the order should gain from the faults of a restore that does not record,
 * in order of need. Reads the page map.
 *
 * A fault brings in its whole locality block, so it hides all other touches there. Most often those
 * are few, and the fault stands for its memory block alone. But where block after block is missed,
 * the guest uses the whole region, and each fault stands for all that it brought in.
 */
static bool interpret_misses(struct halite_reader *reader, const struct halite_trace *faults,
                             struct halite_trace *lacked, enum halite_evidence *evidence,
                             struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    AUTO_FREE struct block *blocks = halite_alloc(info->block_count, sizeof(*blocks), err);
    struct misses misses = { .reader = reader, .info = info, .blocks = blocks };
    bool good = blocks && interpret(&misses, faults, evidence, err);

    for (size_t i = 0; good && i < misses.find_count; i++) {
        struct find find = misses.finds[i];

        good = halite_trace_add(
            lacked, (struct halite_touch){ find.page, faults->touches[find.fault - 1].cpu }, err);
    }
    free(misses.finds);
    return good;
}

bool halite_learning_conclude(struct halite_learning *learning, struct halite_reader *reader,
                              struct halite_source *source, bool guest_ran,
                              struct halite_error *err)
{
    struct halite_trace *order = &learning->order, lacked = { 0 };
    uint32_t size = halite_reader_info(reader)->memory_block_pages;
    struct halite_news recorded = { &learning->recorded, HALITE_SAW_ALL, size };
    struct halite_news missed = { &lacked, HALITE_SAW_MISSES, size };
    bool good = halite_learning_read(learning, reader, source, err);

    /* What devices and the monitor touch in a paused guest says nothing of its work. */
    if (guest_ran) {
        good &= halite_trace_age(order, learning->machine, recorded, err) &&
                (!learning->missed.count || read_page_map(reader, source, err)) &&
                interpret_misses(reader, &learning->missed, &lacked, &missed.evidence, err) &&
                halite_trace_age(order, learning->machine, missed, err);
    }
    halite_trace_clear(&lacked);
    return good;
}
