/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/image/survey.h"

#include <inttypes.h>

#include "halite/base/util.h"
#include "halite/guest/page-set.h"

DEFINE_AUTO(halite_page_set)

DEFINE_AUTO(survey)

void tally_add(struct tally *tally, const struct halite_block_info *block)
{
    tally->blocks++;
    tally->memory_bytes += halite_block_info_pages(block) * HALITE_PAGE_BYTES;
    tally->duplicate_bytes += block->copy_count * HALITE_PAGE_BYTES;
    tally->stored_bytes += block->bytes;
}

static int by_origin(const void *left, const void *right, void *blocks)
{
    struct halite_origin a = ((struct halite_block_info *)blocks)[*(const uint32_t *)left].origin;
    struct halite_origin b = ((struct halite_block_info *)blocks)[*(const uint32_t *)right].origin;

    return a.kind != b.kind ? (int)a.kind - (int)b.kind : (a.id > b.id) - (a.id < b.id);
}

static bool tally_blocks(struct survey *survey, struct halite_error *err)
{
    const struct halite_image_info *info = survey->info;
    AUTO_FREE uint32_t *order = halite_alloc(info->block_count, sizeof(*order), err);
    size_t capacity = 0;

    if (!order) {
        return false;
    }
    for (uint32_t i = 0; i < info->block_count; i++) {
        order[i] = i;
    }
    qsort_r(order, info->block_count, sizeof(*order), by_origin, (void *)info->blocks);
    for (uint32_t i = 0; i < info->block_count; i++) {
        const struct halite_block_info *block = &info->blocks[order[i]];

        if (!i || by_origin(&order[i - 1], &order[i], (void *)info->blocks)) {
            if (!halite_grow(&survey->origins, &capacity, survey->origin_count + 1,
                             sizeof(*survey->origins), err)) {
                return false;
            }
            survey->origins[survey->origin_count++] =
                (struct origin_tally){ .origin = block->origin };
        }
        tally_add(&survey->origins[survey->origin_count - 1].tally, block);
        tally_add(&survey->by_kind[block->origin.kind], block);
        tally_add(&survey->by_codec[block->codec], block);
        tally_add(&survey->all, block);
    }
    return true;
}

static bool measure_ram_block(struct survey *survey, size_t index, struct halite_error *err)
{
    const struct halite_ram_block *block = &survey->machine->blocks[index];
    struct halite_extent extent;

    for (uint32_t page = block->first_page, end = page + block->page_count; page < end;) {
        if (!halite_reader_next_extent(survey->image->reader, page, &extent, err)) {
            return false;
        }
        if (extent.first_page >= end) {
            break;
        }
        uint32_t from = MAX(page, extent.first_page);

        page = MIN(end, extent.first_page + extent.page_count);
        survey->data_bytes[index] += (page - from) * HALITE_PAGE_BYTES;
    }
    return true;
}

struct survey *survey_new(const struct image_file *image, struct halite_error *err)
{
    AUTO(survey) *survey = halite_alloc(1, sizeof(*survey), err);

    if (!survey) {
        return NULL;
    }
    survey->image = image;
    survey->machine = halite_reader_machine(image->reader);
    survey->info = halite_reader_info(image->reader);
    survey->ram_bytes = halite_machine_ram_pages(survey->machine) * HALITE_PAGE_BYTES;
    survey->data_bytes = halite_alloc(survey->machine->block_count, sizeof(uint64_t), err);
    if (!survey->data_bytes || !tally_blocks(survey, err)) {
        return NULL;
    }
    for (size_t i = 0; i < survey->machine->block_count; i++) {
        if (!measure_ram_block(survey, i, err)) {
            return NULL;
        }
    }
    return TAKE(survey);
}

void survey_free(struct survey *survey)
{
    if (survey) {
        free(survey->data_bytes);
        free(survey->origins);
        free(survey->costs);
        free(survey);
    }
}

bool survey_ask_address(struct survey *survey, uint64_t address, struct halite_error *err)
{
    struct address_answer *answer = &survey->address;

    survey->has_address = true;
    answer->address = address;
    answer->page = halite_machine_page_at(survey->machine, address);
    if (answer->page == HALITE_NO_PAGE) {
        return halite_fail(err, HALITE_INVALID,
                           "the image has no RAM at guest-physical address 0x%" PRIx64
                           "; --json lists its ranges",
                           address);
    }
    return halite_reader_find(survey->image->reader, answer->page, &answer->block, err);
}

/* Marks the blocks that hold the memory block around `page`. */
static bool charge_touch(const struct survey *survey, uint32_t page, uint64_t *needed,
                         struct trace_cost *cost, struct halite_error *err)
{
    uint32_t count = survey->info->memory_block_pages, first = page - page % count;
    uint64_t used_before = cost->used_bytes;

    for (page = first; page < MIN(first + count, survey->machine->page_count); page++) {
        uint32_t block;

        if (!halite_reader_find(survey->image->reader, page, &block, err)) {
            return false;
        }
        if (block != HALITE_NO_BLOCK) {
            bit_set(needed, block);
            cost->used_bytes += HALITE_PAGE_BYTES;
        }
    }
    cost->touches++;
    cost->zero_touches += cost->used_bytes == used_before;
    return true;
}

static bool price_trace(const struct survey *survey, const struct halite_trace *trace,
                        struct trace_cost *cost, struct halite_error *err)
{
    const struct halite_image_info *info = survey->info;
    AUTO_FREE uint64_t *needed = halite_bitmap_new(info->block_count, err);
    AUTO(halite_page_set) *touched = halite_page_set_new(survey->machine->page_count, err);

    if (!needed || !touched) {
        return false;
    }
    for (size_t i = 0; i < trace->count; i++) {
        uint32_t page = trace->touches[i].page, memory_block = page / info->memory_block_pages;

        if (!halite_page_set_has(touched, memory_block) &&
            (!charge_touch(survey, page, needed, cost, err) ||
             !halite_page_set_add(touched, memory_block, err))) {
            return false;
        }
    }
    for (uint32_t i = 0; i < info->block_count; i++) {
        if (bit_test(needed, i)) {
            tally_add(&cost->read, &info->blocks[i]);
            cost->runs += !i || !bit_test(needed, i - 1);
        }
    }
    return true;
}

bool survey_ask_trace(struct survey *survey, const char *path, struct halite_error *err)
{
    __attribute__((cleanup(halite_trace_clear))) struct halite_trace trace = { 0 };
    struct trace_cost cost = { .path = path };

    if (!trace_load(path, survey->machine, &trace, err) ||
        !price_trace(survey, &trace, &cost, err) ||
        !halite_grow(&survey->costs, &survey->cost_capacity, survey->cost_count + 1, sizeof(cost),
                     err)) {
        return false;
    }
    survey->costs[survey->cost_count++] = cost;
    return true;
}
