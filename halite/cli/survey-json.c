/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* `halite inspect --json`. halite-inspect(1) has the schema: members may be added, never changed.
 */
#include <string.h>

#include "halite/base/util.h"
#include "halite/cli/survey-print.h"
#include "halite/convert/physical-map.h"
#include "halite/text/json.h"
#include "halite/text/sizes.h"

DEFINE_AUTO(halite_block)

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

static void add_block(json_object *object, const struct survey *survey, uint32_t number)
{
    const struct halite_block_info *block = &survey->info->blocks[number];

    json_add_number(object, "number", number);
    add_origin(object, block->origin);
    json_add_text(object, "codec", halite_codec_name(block->codec));
    json_add_number(object, "offset", block->offset);
    json_add_number(object, "stored_bytes", block->bytes);
    json_add_number(object, "page_count", block->page_count);
    json_add_number(object, "duplicate_count", block->copy_count);
}

static void add_image(json_object *root, const struct survey *survey)
{
    const struct halite_image_info *info = survey->info;
    const struct halite_libvirt_header *header = survey->image->file->libvirt;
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
    json_add_text(root, "compressor", survey->image->file->compressor);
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

static void add_machine(json_object *root, const struct survey *survey)
{
    const struct halite_machine *machine = survey->machine;

    json_add_text(root, "machine", machine->type);
    json_add_number(root, "vcpu_count", machine->cpu_count);
    json_add_number(root, "device_state_bytes",
                    machine->state_head.length + machine->state_body.length);
    json_add_number(root, "ram_bytes", survey->ram_bytes);
    json_add_number(root, "zero_bytes",
                    survey->ram_bytes - MIN(survey->all.memory_bytes, survey->ram_bytes));
    add_tally(root, &survey->all);

    json_object *blocks = json_add_array(root, "ram_blocks"),
                *ranges = json_add_array(root, "ranges");

    for (size_t i = 0; i < machine->block_count; i++) {
        json_object *block = json_append_object(blocks);
        uint64_t bytes = machine->blocks[i].page_count * HALITE_PAGE_BYTES;

        json_add_text(block, "name", machine->blocks[i].name);
        json_add_number(block, "bytes", bytes);
        json_add_number(block, "zero_bytes", bytes - survey->data_bytes[i]);
    }
    for (size_t i = 0; i < machine->range_count; i++) {
        json_object *range = json_append_object(ranges);

        json_add_number(range, "address", machine->ranges[i].address);
        json_add_number(range, "bytes", machine->ranges[i].page_count * HALITE_PAGE_BYTES);
        add_place(range, machine, machine->ranges[i].first_page);
    }
}

static void add_layout(json_object *root, const struct survey *survey)
{
    json_object *codecs = json_add_object(root, "codecs"),
                *kinds = json_add_object(root, "origins");
    json_object *trace = json_add_object(root, "trace");
    json_object *spaces = json_add_array(root, "address_spaces");

    for (enum halite_codec codec = 0; codec < ARRAY_COUNT(survey->by_codec); codec++) {
        add_tally(json_add_object(codecs, halite_codec_name(codec)), &survey->by_codec[codec]);
    }
    for (enum halite_origin_kind kind = 0; kind < HALITE_ORIGIN_KINDS; kind++) {
        add_tally(json_add_object(kinds, halite_origin_name(kind)), &survey->by_kind[kind]);
    }
    json_add_number(trace, "touches", survey->info->trace_count);
    json_object *vcpus = json_add_array(trace, "vcpus");

    for (size_t i = 0; i < survey->origin_count; i++) {
        const struct origin_tally *entry = &survey->origins[i];

        if (entry->origin.kind <= HALITE_ORIGIN_KERNEL) {
            json_object *object =
                json_append_object(entry->origin.kind == HALITE_ORIGIN_ACCESS ? vcpus : spaces);

            add_origin(object, entry->origin);
            add_tally(object, &entry->tally);
        }
    }
}

static void add_answers(json_object *root, const struct survey *survey)
{
    if (survey->has_address) {
        json_object *answer = json_add_object(root, "address");

        json_add_number(answer, "address", survey->address.address);
        add_place(answer, survey->machine, survey->address.page);
        if (survey->address.block == HALITE_NO_BLOCK) {
            json_add_null(answer, "block");
        } else {
            add_block(json_add_object(answer, "block"), survey, survey->address.block);
        }
    }
    json_object *costs = survey->cost_count ? json_add_array(root, "trace_costs") : NULL;

    for (size_t i = 0; i < survey->cost_count; i++) {
        const struct trace_cost *cost = &survey->costs[i];
        json_object *object = json_append_object(costs);

        json_add_text(object, "file", cost->path);
        json_add_number(object, "touches", cost->touches);
        json_add_number(object, "zero_touches", cost->zero_touches);
        add_tally(object, &cost->read);
        json_add_number(object, "runs", cost->runs);
        json_add_number(object, "used_bytes", cost->used_bytes);
        json_add_share(object, "used_share", share_of(cost->used_bytes, cost->read.memory_bytes));
    }
}

/* Only a block's own record has the order of its pages. */
static bool print_block(const struct survey *survey, uint32_t number, struct halite_error *err)
{
    struct halite_reader *reader = survey->image->reader;
    AUTO_FREE uint8_t *record = halite_reader_read_record(reader, number, err);
    AUTO(halite_block) *block = record ? halite_reader_decode(reader, number, record, err) : NULL;

    if (!block) {
        return false;
    }
    json_object *object = json_object_new_object();

    add_block(object, survey, number);
    json_add_number(object, "unit_count", block->unit_count);
    json_object *pages = json_add_array(object, "pages");
    json_object *duplicates = json_add_array(object, "duplicates");

    for (uint32_t i = 0; i < block->page_count; i++) {
        if (block->pages[i] == HALITE_NO_PAGE) {
            json_object_array_add(pages, NULL);
        } else {
            add_page(json_append_object(pages), survey->machine, block->pages[i]);
        }
    }
    for (uint32_t i = 0; i < block->copy_count; i++) {
        json_object *duplicate = json_append_object(duplicates);

        add_page(duplicate, survey->machine, block->copies[i].page);
        json_add_number(duplicate, "of", block->copies[i].slot);
    }
    printf("%s\n    %s", number ? "," : "", json_format(object, false));
    json_object_put(object);
    return true;
}

bool survey_print_json(const struct survey *survey, bool with_blocks, struct halite_error *err)
{
    json_object *root = json_object_get(survey->about) ?: json_object_new_object();

    add_image(root, survey);
    add_machine(root, survey);
    add_layout(root, survey);
    add_answers(root, survey);

    /* Every page would not fit in memory as JSON, so blocks go in one by one before the last }. */
    const char *text = json_format(root, true);

    fwrite(text, 1, strlen(text) - strlen("\n}"), stdout);
    json_object_put(root);
    if (with_blocks) {
        fputs(",\n  \"blocks\": [", stdout);
        for (uint32_t i = 0; i < survey->info->block_count; i++) {
            if (!print_block(survey, i, err)) {
                return false;
            }
        }
        fputs("\n  ]", stdout);
    }
    puts("\n}");
    return true;
}
