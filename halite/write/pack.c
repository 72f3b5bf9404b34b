/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/write/pack.h"

#include <stdatomic.h>

#include "halite/base/util.h"
#include "halite/write/borrow.h"
#include "halite/write/duplicates.h"
#include "halite/write/plan.h"

#define STEP_PAGES 256u

struct halite_packer {
    const struct halite_machine *machine;
    const struct halite_memory *memory;
    struct halite_pack_options options;
    uint32_t memory_block_pages;
    struct halite_appender *appender;
    struct halite_writer *writer;

    struct halite_page_set *pages; /* Those that may hold data. */
    struct halite_plan *plan;
    uint64_t *pending;              /* By rank in `pages`: it has no place yet. */
    struct halite_page_set *placed; /* Each memory block by its first page. */
    struct halite_trace trace;
    bool stepping;
    uint32_t *next_copy;
    struct halite_block_refs refs;
    uint32_t *sources;                /* As from halite_borrow(), or NULL. */
    struct halite_block_reuse *reuse; /* If any memory is packed. */
    bool only_reuse_is_left;

    /* Statistics; they publish nothing. */
    _Atomic uint64_t zero_pages, traced_pages, borrowed_pages, reused_pages;
};

static struct halite_page_set *survey_pages(const struct halite_packer *packer,
                                            struct halite_error *err)
{
    const struct halite_packed_memory *packed = packer->options.packed;
    uint32_t count = packer->machine->page_count;

    if (!packed) {
        return halite_memory_survey(packer->memory, packer->machine, err);
    }
    AUTO_FREE uint64_t *all = halite_bitmap_new(count, err);

    for (uint32_t i = 0; all && i < DIV_UP(count, 64); i++) {
        all[i] = packer->memory->populated[i] | packed->pages[i];
    }
    return all ? halite_memory_survey(&(struct halite_memory){ .populated = all }, packer->machine,
                                      err)
               : NULL;
}

struct halite_packer *halite_packer_new(int fd, const struct halite_machine *machine,
                                        const struct halite_memory *memory,
                                        const struct halite_pack_options *options,
                                        struct halite_error *err)
{
    AUTO(halite_packer) *packer = halite_alloc(1, sizeof(*packer), err);

    if (!packer) {
        return NULL;
    }
    struct halite_layout *layout = &packer->options.layout;

    packer->machine = machine;
    packer->memory = memory;
    packer->options = *options;
    if (!halite_layout_settle(layout, err)) {
        return NULL;
    }
    packer->memory_block_pages = (uint32_t)(layout->memory_block_bytes / HALITE_PAGE_BYTES);
    if (!(packer->pages = survey_pages(packer, err)) ||
        !(packer->pending = halite_bitmap_new(halite_page_set_count(packer->pages), err)) ||
        (options->packed && !(packer->reuse = halite_block_reuse_new(
                                  options->packed, packer->pages, layout, packer->pending, err))) ||
        !(packer->placed = halite_page_set_new(machine->page_count, err)) ||
        !(packer->appender = halite_appender_new(fd, machine, packer->pages, err)) ||
        !(packer->writer =
              halite_writer_new(packer->appender, machine, memory, packer->pages, layout, err)) ||
        (!options->hashes && !halite_writer_begin(packer->writer, err))) {
        return NULL;
    }
    return TAKE(packer);
}

void halite_packer_free(struct halite_packer *packer)
{
    if (packer) {
        halite_writer_free(packer->writer);
        halite_appender_free(packer->appender);
        halite_plan_free(packer->plan);
        free(packer->reuse);
        halite_trace_clear(&packer->trace);
        free(packer->pending);
        halite_page_set_free(packer->placed);
        halite_page_set_free(packer->pages);
        free(packer->next_copy);
        halite_block_refs_clear(&packer->refs);
        free(packer->sources);
        free(packer);
    }
}

bool halite_packer_survey(struct halite_packer *packer, struct halite_error *err)
{
    uint32_t count = halite_page_set_count(packer->pages);

    for (uint32_t rank = 0, page = halite_page_set_next(packer->pages, 0); rank < count;
         rank++, page = halite_page_set_next(packer->pages, page + 1)) {
        if (halite_memory_populated(packer->memory, page)) {
            bit_set(packer->pending, rank);
        }
    }
    packer->zero_pages = halite_machine_ram_pages(packer->machine) - count;
    packer->plan = halite_plan_new(packer->machine, packer->memory, packer->pages,
                                   packer->options.order, packer->memory_block_pages, err);
    return packer->plan;
}

static uint32_t block_start(const struct halite_packer *packer, uint32_t page)
{
    return page & ~(packer->memory_block_pages - 1);
}

static bool is_placed(const struct halite_packer *packer, uint32_t page)
{
    return halite_page_set_has(packer->placed, block_start(packer, page));
}

static bool mark_placed(struct halite_packer *packer, uint32_t page, struct halite_error *err)
{
    return halite_page_set_add(packer->placed, block_start(packer, page), err);
}

/* Gives the writer the memory block that holds `page`, and adds its pages to *count. */
static bool place(struct halite_packer *packer, uint32_t page, struct halite_origin origin,
                  uint64_t *count, struct halite_error *err)
{
    uint32_t pages[HALITE_HUGE_PAGES], found = 0;
    uint32_t first = block_start(packer, page), rank = halite_page_set_rank(packer->pages, first);

    for (page = first; page < first + packer->memory_block_pages; page++) {
        if (!halite_page_set_has(packer->pages, page)) {
            continue;
        }
        if (bit_test(packer->pending, rank)) {
            bit_clear(packer->pending, rank);
            pages[found++] = page;
        }
        rank++;
    }
    *count += found;
    return !found || halite_writer_add(packer->writer, origin, pages, found, err);
}

static bool place_touch(struct halite_packer *packer, struct halite_touch touch,
                        struct halite_error *err)
{
    uint64_t pages = 0;
    bool good = place(packer, touch.page, (struct halite_origin){ HALITE_ORIGIN_ACCESS, touch.cpu },
                      &pages, err);

    packer->traced_pages += pages;
    return good;
}

/* Traced memory has to come first, so it cannot stay in a block with other pages. */
static bool take_out_of_reuse(struct halite_packer *packer, uint32_t page, struct halite_error *err)
{
    uint32_t first = block_start(packer, page);

    for (page = first; page < first + packer->memory_block_pages; page++) {
        if (!halite_block_reuse_take_out(packer->reuse, page, err)) {
            return false;
        }
    }
    return true;
}

bool halite_packer_touch(struct halite_packer *packer, const struct halite_touch *touches,
                         size_t count, struct halite_error *err)
{
    bool waits = packer->options.hashes && !packer->stepping;

    for (size_t i = 0; i < count && packer->options.order == HALITE_ORDER_ACCESS; i++) {
        struct halite_touch touch = touches[i];

        if (!halite_machine_block_of(packer->machine, touch.page) ||
            is_placed(packer, touch.page) ||
            (packer->reuse && packer->stepping &&
             bit_test(packer->options.packed->pages, touch.page))) {
            continue;
        }
        if (packer->reuse && !packer->stepping && !take_out_of_reuse(packer, touch.page, err)) {
            return false;
        }
        touch.cpu = halite_plan_attribute(packer->plan, touch);
        if (!halite_trace_add(&packer->trace, touch, err) ||
            !mark_placed(packer, touch.page, err) || (!waits && !place_touch(packer, touch, err))) {
            return false;
        }
    }
    return true;
}

/* Zero and borrowed pages need no place, and the guest can have them back. */
static void pass_over_unstored(struct halite_packer *packer)
{
    const struct halite_memory *memory = packer->memory;
    uint32_t run[HALITE_HUGE_PAGES], count = 0;

    for (uint32_t rank = 0, page = halite_page_set_next(packer->pages, 0), next;
         page != HALITE_NO_PAGE; rank++, page = next) {
        uint32_t source = packer->sources[rank];

        if (source == HALITE_ZERO_PAGE) {
            packer->zero_pages++;
        } else if (source) {
            packer->borrowed_pages++;
            packer->traced_pages +=
                packer->refs.items[source - 1].record.origin.kind == HALITE_ORIGIN_ACCESS;
        }
        if (source) {
            bit_clear(packer->pending, rank);
            run[count++] = page;
        }
        next = halite_page_set_next(packer->pages, page + 1);
        if (count && next / HALITE_HUGE_PAGES != page / HALITE_HUGE_PAGES) {
            if (memory->release) {
                memory->release(memory->opaque, run, count);
            }
            count = 0;
        }
    }
}

static bool compare_with_parent(struct halite_packer *packer, struct halite_error *err)
{
    const struct halite_pack_options *options = &packer->options;
    struct halite_borrowing request = { options->parent, packer->pages, &packer->trace,
                                        packer->memory_block_pages, packer->reuse };

    options->hashes->image = halite_appender_id(packer->appender);
    packer->sources = halite_compare(packer->memory, options->packed, packer->pages,
                                     options->parent, options->hashes, err);
    if (!packer->sources || !halite_borrow(&request, packer->sources, &packer->refs, err)) {
        return false;
    }
    halite_appender_borrow(packer->appender, &packer->refs, packer->sources);
    if (!halite_writer_begin(packer->writer, err)) {
        return false;
    }
    pass_over_unstored(packer);
    for (size_t i = 0; i < packer->trace.count; i++) {
        if (!place_touch(packer, packer->trace.touches[i], err)) {
            return false;
        }
    }
    return true;
}

static bool drop_duplicates(struct halite_packer *packer, uint32_t *signatures,
                            struct halite_error *err)
{
    uint64_t zero_pages = 0;

    packer->next_copy = halite_duplicates_find(packer->memory, packer->pages, packer->pending,
                                               signatures, &zero_pages, err);
    packer->zero_pages += zero_pages;
    halite_writer_set_copies(packer->writer, packer->next_copy);
    return packer->next_copy;
}

/* The traced blocks go out first. They keep their duplicates, so that they need no other block. */
static bool begin_steps(struct halite_packer *packer, struct halite_error *err)
{
    packer->stepping = true;
    if (!(packer->options.hashes ? compare_with_parent(packer, err)
                                 : halite_block_reuse_choose(packer->reuse, NULL, err)) ||
        !halite_writer_flush(packer->writer, err)) {
        return false;
    }
    if (packer->options.keep_duplicates) {
        return true;
    }
    if (packer->options.order == HALITE_ORDER_PHYSICAL ||
        packer->options.order == HALITE_ORDER_RANDOM ||
        packer->options.layout.codec == HALITE_COMPRESS_NONE) {
        return drop_duplicates(packer, NULL, err);
    }
    AUTO_FREE uint32_t *signatures =
        halite_alloc(halite_page_set_count(packer->pages), sizeof(*signatures), err);

    return signatures && drop_duplicates(packer, signatures, err) &&
           halite_plan_group(packer->plan, signatures, err);
}

static void release_block(const struct halite_memory *memory, const struct halite_block *block)
{
    memory->release(memory->opaque, block->pages, block->page_count);
    for (uint32_t i = 0; i < block->copy_count; i++) {
        memory->release(memory->opaque, &block->copies[i].page, 1);
    }
}

/* They go last: the guest has not wanted them since it was restored. */
static bool reuse_some(struct halite_packer *packer, bool *done, struct halite_error *err)
{
    for (uint64_t bytes = 0; bytes < STEP_PAGES * HALITE_PAGE_BYTES;) {
        AUTO(halite_block) *block = NULL;

        if (!halite_block_reuse_next(packer->reuse, &block, err) ||
            (block && !halite_writer_add_block(packer->writer, block, err))) {
            return false;
        }
        if (!block) {
            *done = true;
            break;
        }
        if (packer->memory->release) {
            release_block(packer->memory, block);
        }
        packer->reused_pages += block->page_count + block->copy_count;
        bytes += packer->options.layout.locality_block_bytes;
    }
    return true;
}

bool halite_packer_step(struct halite_packer *packer, bool *done, struct halite_error *err)
{
    *done = false;
    if (!packer->stepping && !begin_steps(packer, err)) {
        return false;
    }
    if (packer->only_reuse_is_left) {
        return reuse_some(packer, done, err);
    }
    for (uint64_t count = 0; count < STEP_PAGES && !*done;) {
        struct halite_origin origin;
        uint32_t page;

        *done = !halite_plan_next(packer->plan, &page, &origin);
        if (!*done && !is_placed(packer, page) &&
            (!mark_placed(packer, page, err) || !place(packer, page, origin, &count, err))) {
            return false;
        }
    }
    if (*done && packer->reuse) {
        *done = false;
        packer->only_reuse_is_left = true;
        return halite_writer_flush(packer->writer, err);
    }
    return true;
}

bool halite_packer_finish(struct halite_packer *packer, struct halite_error *err)
{
    for (bool done = false; !done;) {
        if (!halite_packer_step(packer, &done, err)) {
            return false;
        }
    }
    return halite_writer_finish(packer->writer, &packer->trace, err);
}

void halite_packer_cancel(struct halite_packer *packer)
{
    halite_writer_cancel(packer->writer);
}

struct halite_pack_stats halite_packer_stats(struct halite_packer *packer)
{

    return (struct halite_pack_stats){
        .total_pages = halite_machine_ram_pages(packer->machine),
        .done_pages =
            packer->zero_pages + packer->borrowed_pages + halite_writer_done_pages(packer->writer),
        .borrowed_pages = packer->borrowed_pages,
        .reused_pages = packer->reused_pages,
        .traced_pages = packer->traced_pages,
        .image_bytes = halite_appender_bytes(packer->appender),
    };
}
