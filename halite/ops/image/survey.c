/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/ops/image/survey.h"

#include <inttypes.h>

#include "halite/convert/physical-map.h"
#include "halite/guest/page-set.h"
#include "halite/ops/history/report.h"
#include "halite/ops/transfer/inventory.h"
#include "halite/text/sizes.h"

/* Totals over some blocks. */
struct tally {
    uint64_t blocks;
    uint64_t memory_bytes; /* Duplicates included. */
    uint64_t duplicate_bytes;
    uint64_t stored_bytes;
};

struct trace_cost {
    uint64_t touches;
    uint64_t zero_touches;
    uint64_t used_bytes; /* Of the touched memory blocks, without their zero pages. */
    uint64_t runs;       /* Of adjacent blocks. */
    struct tally read;
};

static void tally_add(struct tally *tally, const struct halite_block_info *block)
{
    tally->blocks++;
    tally->memory_bytes += halite_block_info_pages(block) * HALITE_PAGE_BYTES;
    tally->duplicate_bytes += block->copy_count * HALITE_PAGE_BYTES;
    tally->stored_bytes += block->bytes;
}

static void add_tally(json_object *object, const struct tally *tally)
{
    json_add_number(object, "block_count", tally->blocks);
    json_add_number(object, "memory_bytes", tally->memory_bytes);
    json_add_number(object, "duplicate_bytes", tally->duplicate_bytes);
    json_add_number(object, "stored_bytes", tally->stored_bytes);
}

static void add_origin(json_object *object, struct halite_origin origin)
{
    json_add_text(object, "origin", halite_origin_name(origin.kind));
    if (origin.kind == HALITE_ORIGIN_USER || origin.kind == HALITE_ORIGIN_KERNEL) {
        json_add_number(object, "root", origin.id);
    } else if (origin.kind == HALITE_ORIGIN_ACCESS && origin.id == HALITE_UNKNOWN_CPU) {
        json_add_null(object, "vcpu");
    } else if (origin.kind == HALITE_ORIGIN_ACCESS) {
        json_add_number(object, "vcpu", origin.id);
    }
}

static void add_place(json_object *object, const struct halite_machine *machine, uint32_t page)
{
    const struct halite_ram_block *block = halite_machine_block_of(machine, page);

    json_add_text(object, "ram_block", block->name);
    json_add_number(object, "offset", (page - block->first_page) * HALITE_PAGE_BYTES);
}

static void add_page(json_object *object, const struct halite_machine *machine, uint32_t page)
{
    uint64_t address;

    add_place(object, machine, page);
    if (halite_page_address(machine, page, &address)) {
        json_add_number(object, "address", address);
    } else {
        json_add_null(object, "address");
    }
}

void survey_add_block(json_object *object, const struct halite_reader *reader, uint32_t number)
{
    const struct halite_block_info *block = &halite_reader_info(reader)->blocks[number];

    json_add_number(object, "number", number);
    add_origin(object, block->origin);
    json_add_text(object, "codec", halite_codec_name(block->codec));
    json_add_number(object, "offset", block->offset);
    json_add_number(object, "stored_bytes", block->bytes);
    json_add_number(object, "page_count", block->page_count);
    json_add_number(object, "duplicate_count", block->copy_count);
}

bool survey_add_pages(json_object *object, struct halite_reader *reader, uint32_t number,
                      struct halite_error *err)
{
    const struct halite_machine *machine = halite_reader_machine(reader);
    AUTO_FREE uint8_t *record = halite_reader_read_record(reader, number, err);
    AUTO(halite_block) *block = record ? halite_reader_decode(reader, number, record, err) : NULL;

    if (!block) {
        return false;
    }
    json_add_number(object, "unit_count", block->unit_count);
    json_object *pages = json_add_array(object, "pages");
    json_object *duplicates = json_add_array(object, "duplicates");

    for (uint32_t i = 0; i < block->page_count; i++) {
        if (block->pages[i] == HALITE_NO_PAGE) {
            json_object_array_add(pages, NULL);
        } else {
            add_page(json_append_object(pages), machine, block->pages[i]);
        }
    }
    for (uint32_t i = 0; i < block->copy_count; i++) {
        json_object *duplicate = json_append_object(duplicates);

        add_page(duplicate, machine, block->copies[i].page);
        json_add_number(duplicate, "of", block->copies[i].slot);
    }
    return true;
}

static void add_image(json_object *root, const struct image_file *image)
{
    const struct halite_image_info *info = halite_reader_info(image->reader);
    const struct halite_libvirt_header *header = image->file->libvirt;
    char id[HALITE_ID_TEXT_BYTES];

    halite_id_format(info->id, id);
    json_add_number(root, "format_version", info->version);
    json_add_text(root, "id", id);
    json_add_number(root, "image_bytes", info->image_bytes);
    json_add_number(root, "borrowed_bytes", info->borrowed_bytes);
    json_object *ancestors = json_add_array(root, "ancestors");

    for (uint32_t i = 0; i < info->ancestor_count; i++) {
        halite_id_format(info->ancestors[i].bytes, id);
        json_object_array_add(ancestors, json_object_new_string(id));
    }
    json_add_number(root, "memory_block_bytes", info->memory_block_pages * HALITE_PAGE_BYTES);
    json_add_number(root, "locality_block_bytes", info->locality_block_bytes);
    json_add_text(root, "compressor", image->file->compressor);
    if (!header) {
        json_add_null(root, "libvirt");
        return;
    }
    json_object *libvirt = json_add_object(root, "libvirt");

    json_add_text(libvirt, "format", halite_libvirt_format_name(header->format));
    json_add_flag(libvirt, "was_running", header->was_running);
    json_add_number(libvirt, "payload_offset", halite_libvirt_payload_offset(header));
    json_add_text(libvirt, "xml", header->xml);
}

static void add_machine(json_object *root, const struct halite_machine *machine,
                        const struct halite_image_info *info)
{
    uint64_t ram_bytes = halite_machine_ram_pages(machine) * HALITE_PAGE_BYTES;
    struct tally all = { 0 };

    for (uint32_t i = 0; i < info->block_count; i++) {
        tally_add(&all, &info->blocks[i]);
    }
    json_add_text(root, "machine", machine->type);
    json_add_number(root, "vcpu_count", machine->cpu_count);
    json_add_number(root, "device_state_bytes",
                    machine->state_head.length + machine->state_body.length);
    json_add_number(root, "ram_bytes", ram_bytes);
    json_add_number(root, "zero_bytes", ram_bytes - MIN(all.memory_bytes, ram_bytes));
    add_tally(root, &all);
}

static bool add_ram_block(json_object *object, struct halite_reader *reader,
                          const struct halite_ram_block *block, struct halite_error *err)
{
    uint32_t zero_pages = block->page_count;
    struct halite_extent extent;

    for (uint32_t page = block->first_page, end = page + block->page_count; page < end;) {
        if (!halite_reader_next_extent(reader, page, &extent, err)) {
            return false;
        }
        if (extent.first_page >= end) {
            break;
        }
        uint32_t from = MAX(page, extent.first_page);

        page = MIN(end, extent.first_page + extent.page_count);
        zero_pages -= page - from;
    }
    json_add_text(object, "name", block->name);
    json_add_number(object, "bytes", block->page_count * HALITE_PAGE_BYTES);
    json_add_number(object, "zero_bytes", zero_pages * HALITE_PAGE_BYTES);
    return true;
}

static void add_codecs_and_kinds(json_object *root, const struct halite_image_info *info)
{
    struct tally by_codec[HALITE_COMPRESS_AUTO] = { 0 }, by_kind[HALITE_ORIGIN_KINDS] = { 0 };
    json_object *codecs = json_add_object(root, "codecs");
    json_object *kinds = json_add_object(root, "origins");

    for (uint32_t i = 0; i < info->block_count; i++) {
        tally_add(&by_codec[info->blocks[i].codec], &info->blocks[i]);
        tally_add(&by_kind[info->blocks[i].origin.kind], &info->blocks[i]);
    }
    for (enum halite_codec codec = 0; codec < ARRAY_COUNT(by_codec); codec++) {
        add_tally(json_add_object(codecs, halite_codec_name(codec)), &by_codec[codec]);
    }
    for (enum halite_origin_kind kind = 0; kind < HALITE_ORIGIN_KINDS; kind++) {
        add_tally(json_add_object(kinds, halite_origin_name(kind)), &by_kind[kind]);
    }
}

static int by_origin(const void *left, const void *right, void *blocks)
{
    struct halite_origin a = ((struct halite_block_info *)blocks)[*(const uint32_t *)left].origin;
    struct halite_origin b = ((struct halite_block_info *)blocks)[*(const uint32_t *)right].origin;

    return a.kind != b.kind ? (int)a.kind - (int)b.kind : (a.id > b.id) - (a.id < b.id);
}

static bool add_vcpus_and_spaces(json_object *root, const struct halite_image_info *info,
                                 struct halite_error *err)
{
    AUTO_FREE uint32_t *order = halite_alloc(info->block_count, sizeof(*order), err);
    json_object *trace = json_add_object(root, "trace");
    json_object *spaces = json_add_array(root, "address_spaces");
    struct tally tally = { 0 };

    if (!order) {
        return false;
    }
    json_add_number(trace, "touches", info->trace_count);
    json_object *vcpus = json_add_array(trace, "vcpus");

    for (uint32_t i = 0; i < info->block_count; i++) {
        order[i] = i;
    }
    qsort_r(order, info->block_count, sizeof(*order), by_origin, (void *)info->blocks);
    for (uint32_t i = 0; i < info->block_count; i++) {
        const struct halite_block_info *block = &info->blocks[order[i]];
        bool is_last =
            i + 1 == info->block_count || by_origin(&order[i], &order[i + 1], (void *)info->blocks);

        tally_add(&tally, block);
        if (is_last && block->origin.kind <= HALITE_ORIGIN_KERNEL) {
            json_object *object =
                json_append_object(block->origin.kind == HALITE_ORIGIN_ACCESS ? vcpus : spaces);

            add_origin(object, block->origin);
            add_tally(object, &tally);
            tally = (struct tally){ 0 };
        }
    }
    return true;
}

bool survey_add_summary(json_object *survey, const struct image_file *image,
                        struct halite_error *err)
{
    const struct halite_machine *machine = halite_reader_machine(image->reader);
    const struct halite_image_info *info = halite_reader_info(image->reader);

    add_image(survey, image);
    add_machine(survey, machine, info);
    json_object *blocks = json_add_array(survey, "ram_blocks");
    json_object *ranges = json_add_array(survey, "ranges");

    for (size_t i = 0; i < machine->block_count; i++) {
        if (!add_ram_block(json_append_object(blocks), image->reader, &machine->blocks[i], err)) {
            return false;
        }
    }
    for (size_t i = 0; i < machine->range_count; i++) {
        json_object *range = json_append_object(ranges);

        json_add_number(range, "address", machine->ranges[i].address);
        json_add_number(range, "bytes", machine->ranges[i].page_count * HALITE_PAGE_BYTES);
        add_place(range, machine, machine->ranges[i].first_page);
    }
    add_codecs_and_kinds(survey, info);
    return add_vcpus_and_spaces(survey, info, err);
}

bool survey_add_address(json_object *survey, struct halite_reader *reader, uint64_t address,
                        struct halite_error *err)
{
    uint32_t page = halite_machine_page_at(halite_reader_machine(reader), address), block;

    if (page == HALITE_NO_PAGE) {
        return halite_fail(err, HALITE_INVALID,
                           "the image has no RAM at guest-physical address 0x%" PRIx64
                           "; --json lists its ranges",
                           address);
    }
    if (!halite_reader_find(reader, page, &block, err)) {
        return false;
    }
    json_object *answer = json_add_object(survey, "address");

    json_add_number(answer, "address", address);
    add_place(answer, halite_reader_machine(reader), page);
    if (block == HALITE_NO_BLOCK) {
        json_add_null(answer, "block");
    } else {
        survey_add_block(json_add_object(answer, "block"), reader, block);
    }
    return true;
}

/* Marks the blocks that hold the memory block around `page`. */
static bool charge_touch(struct halite_reader *reader, uint32_t page, uint64_t *needed,
                         struct trace_cost *cost, struct halite_error *err)
{
    uint32_t count = halite_reader_info(reader)->memory_block_pages, first = page - page % count;
    uint64_t used_before = cost->used_bytes;

    for (page = first; page < MIN(first + count, halite_reader_machine(reader)->page_count);
         page++) {
        uint32_t block;

        if (!halite_reader_find(reader, page, &block, err)) {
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

static bool price_trace(struct halite_reader *reader, const struct halite_trace *trace,
                        struct trace_cost *cost, struct halite_error *err)
{
    const struct halite_image_info *info = halite_reader_info(reader);
    AUTO_FREE uint64_t *needed = halite_bitmap_new(info->block_count, err);
    AUTO(halite_page_set) *touched =
        halite_page_set_new(halite_reader_machine(reader)->page_count, err);

    if (!needed || !touched) {
        return false;
    }
    for (size_t i = 0; i < trace->count; i++) {
        uint32_t page = trace->touches[i].page, memory_block = page / info->memory_block_pages;

        if (!halite_page_set_has(touched, memory_block) &&
            (!charge_touch(reader, page, needed, cost, err) ||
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

bool survey_add_trace(json_object *survey, struct halite_reader *reader, const char *path,
                      struct halite_error *err)
{
    __attribute__((cleanup(halite_trace_clear))) struct halite_trace trace = { 0 };
    struct trace_cost cost = { 0 };

    if (!trace_load(path, halite_reader_machine(reader), &trace, err) ||
        !price_trace(reader, &trace, &cost, err)) {
        return false;
    }
    json_object *object = json_append_object(json_object_object_get(survey, "trace_costs")
                                                 ?: json_add_array(survey, "trace_costs"));

    json_add_text(object, "file", path);
    json_add_number(object, "touches", cost.touches);
    json_add_number(object, "zero_touches", cost.zero_touches);
    add_tally(object, &cost.read);
    json_add_number(object, "runs", cost.runs);
    json_add_number(object, "used_bytes", cost.used_bytes);
    json_add_share(object, "used_share", share_of(cost.used_bytes, cost.read.memory_bytes));
    return true;
}

static void add_disk(json_object *object, const struct halite_disk *disk)
{
    json_add_text(object, "target", disk->target);
    json_add_number(object, "capacity_bytes", disk->capacity_bytes);
    json_add_text(object, "digest", disk->digest);
    json_object *layers = json_add_array(object, "layers");

    for (guint i = 0; i < disk->layers->len; i++) {
        const struct halite_layer *layer = disk->layers->pdata[i];
        json_object *entry = json_append_object(layers);

        json_add_text(entry, "path", layer->path);
        json_add_text(entry, "format", layer->format);
    }
}

json_object *survey_new(const struct operand *operand)
{
    const struct halite_checkpoint *checkpoint = operand->checkpoint;
    json_object *about = json_object_new_object();

    json_add_text(about, "domain", operand->domain);
    json_add_text(about, "uuid", operand->uuid);
    if (!checkpoint) {
        json_add_null(about, "checkpoint");
        return about;
    }
    json_object *object = json_add_object(about, "checkpoint");
    /* A file is in no catalogue, and has no parent to find there. */
    g_autoptr(GPtrArray) none = g_ptr_array_new();
    struct halite_catalogue empty = { .checkpoints = none };

    report_checkpoint(object, operand->history ? operand->history->catalogue : &empty, checkpoint);
    if (operand->location) {
        g_autofree char *parent = inventory_find_parent(operand->location, operand->manifest);

        json_add_text(object, "parent", parent);
    }
    if (!checkpoint->created_us) {
        json_add_null(object, "created");
    }
    json_object *disks = json_add_array(object, "disks");

    for (guint i = 0; i < checkpoint->disks->len; i++) {
        add_disk(json_append_object(disks), checkpoint->disks->pdata[i]);
    }
    json_add_texts(object, "left_out", checkpoint->left_out);
    return about;
}
