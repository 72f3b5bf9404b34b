/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/metadata.h"

#include "halite/base/util.h"

/* An optional feature may add fields to the end of the head and the directory. */
static bool ends_well(const struct halite_decoder *in, const struct halite_preamble *preamble)
{
    return !in->failed && (!in->left || preamble->optional_features);
}

void halite_head_encode(const struct halite_machine *machine, uint32_t memory_block_pages,
                        uint32_t locality_block_bytes, struct halite_encoder *out)
{
    halite_put_varint(out, memory_block_pages);
    halite_put_varint(out, locality_block_bytes);
    halite_put_counted(out, machine->type, strlen(machine->type));

    halite_put_varint(out, machine->block_count);
    for (size_t i = 0; i < machine->block_count; i++) {
        halite_put_counted(out, machine->blocks[i].name, strlen(machine->blocks[i].name));
        halite_put_varint(out, machine->blocks[i].page_count);
    }
    halite_put_varint(out, machine->range_count);
    for (size_t i = 0; i < machine->range_count; i++) {
        halite_put_varint(out, machine->ranges[i].address);
        halite_put_varint(out, machine->ranges[i].first_page);
        halite_put_varint(out, machine->ranges[i].page_count);
    }
    halite_put_varint(out, machine->cpu_count);
    for (size_t i = 0; i < machine->cpu_count; i++) {
        halite_put_varint(out, machine->cpus[i].cr0);
        halite_put_varint(out, machine->cpus[i].cr3);
        halite_put_varint(out, machine->cpus[i].cr4);
        halite_put_varint(out, machine->cpus[i].efer);
    }
    halite_put_counted(out, machine->state_head.bytes, machine->state_head.length);
    halite_put_counted(out, machine->state_body.bytes, machine->state_body.length);
}

static void get_name(struct halite_decoder *in, char name[static HALITE_MAX_NAME_BYTES + 1])
{
    size_t length = halite_get_count(in, HALITE_MAX_NAME_BYTES);
    const uint8_t *bytes = halite_get_bytes(in, length);

    if (!bytes || memchr(bytes, 0, length)) {
        in->failed = true;
        name[0] = 0;
        return;
    }
    memcpy(name, bytes, length);
    name[length] = 0;
}

static bool get_blob(struct halite_decoder *in, struct halite_blob *blob, struct halite_error *err)
{
    size_t length = halite_get_count(in, UINT32_MAX);
    const uint8_t *bytes = halite_get_bytes(in, length);

    return !bytes || halite_blob_set(blob, bytes, length, err);
}

/* Fails on what the machine refuses; leaves malformed input to the caller's check of `in`. */
static bool get_tables(struct halite_decoder *in, struct halite_machine *machine,
                       struct halite_error *err)
{
    for (size_t left = halite_get_count(in, UINT32_MAX); left && !in->failed; left--) {
        char name[HALITE_MAX_NAME_BYTES + 1];

        get_name(in, name);
        uint64_t bytes = halite_get_varint(in, UINT64_MAX / HALITE_PAGE_BYTES) * HALITE_PAGE_BYTES;

        if (!in->failed && !halite_machine_add_block(machine, name, bytes, err)) {
            return false;
        }
    }
    for (size_t left = halite_get_count(in, UINT32_MAX); left && !in->failed; left--) {
        struct halite_range range;

        range.address = halite_get_varint(in, UINT64_MAX);
        range.first_page = (uint32_t)halite_get_varint(in, UINT32_MAX);
        range.page_count = (uint32_t)halite_get_varint(in, UINT32_MAX);
        if (!in->failed && !halite_machine_add_range(machine, range, err)) {
            return false;
        }
    }
    for (size_t left = halite_get_count(in, UINT32_MAX); left && !in->failed; left--) {
        struct halite_cpu cpu;

        cpu.cr0 = halite_get_varint(in, UINT64_MAX);
        cpu.cr3 = halite_get_varint(in, UINT64_MAX);
        cpu.cr4 = halite_get_varint(in, UINT64_MAX);
        cpu.efer = halite_get_varint(in, UINT64_MAX);
        if (!halite_machine_add_cpu(machine, cpu, err)) {
            return false;
        }
    }
    return true;
}

bool halite_head_decode(struct halite_decoder *in, const struct halite_preamble *preamble,
                        struct halite_head *head, struct halite_error *err)
{
    char type[HALITE_MAX_NAME_BYTES + 1];
    uint32_t pages = (uint32_t)halite_get_varint(in, HALITE_HUGE_PAGES);

    head->memory_block_pages = pages;
    head->locality_block_bytes = (uint32_t)halite_get_varint(in, UINT32_MAX);
    get_name(in, type);
    head->machine = halite_machine_new(type, err);
    if (!head->machine || !get_tables(in, head->machine, err) ||
        !get_blob(in, &head->machine->state_head, err) ||
        !get_blob(in, &head->machine->state_body, err)) {
        return false;
    }
    if (!ends_well(in, preamble) || !pages || pages & (pages - 1)) {
        return halite_fail_malformed(err, "head");
    }
    return true;
}

void halite_trace_encode(const struct halite_touch *touches, size_t count,
                         struct halite_encoder *out)
{
    uint32_t previous = 0;

    halite_put_varint(out, count);
    for (size_t i = 0; i < count; i++) {
        halite_put_delta(out, &previous, touches[i].page);
        halite_put_varint(out, (uint32_t)(touches[i].cpu + 1));
    }
}

bool halite_trace_decode(struct halite_decoder *in, const struct halite_machine *machine,
                         struct halite_trace *trace, struct halite_error *err)
{
    uint32_t previous = 0;

    for (size_t left = halite_get_count(in, HALITE_MAX_TRACE_TOUCHES); left; left--) {
        struct halite_touch touch;

        touch.page = halite_get_delta(in, &previous);
        touch.cpu = (uint32_t)halite_get_varint(in, HALITE_MAX_CPUS) - 1;
        if (in->failed || !halite_machine_block_of(machine, touch.page)) {
            return halite_fail_malformed(err, "trace");
        }
        if (!halite_trace_add(trace, touch, err)) {
            return false;
        }
    }
    return halite_decoder_done(in) || halite_fail_malformed(err, "trace");
}

bool halite_map_encode(const uint32_t *map, uint32_t page_count, struct halite_encoder *out)
{
    uint32_t extent_count = 0, previous_end = 0, previous_block = 0;

    for (uint32_t i = 0; i < page_count; i++) {
        extent_count += map[i] && (!i || map[i] != map[i - 1]);
    }
    halite_put_varint(out, extent_count);
    for (uint32_t start = 0, end; start < page_count; start = end) {
        for (end = start + 1; end < page_count && map[end] == map[start];) {
            end++;
        }
        if (map[start]) {
            halite_put_varint(out, start - previous_end);
            halite_put_varint(out, end - start);
            halite_put_delta(out, &previous_block, map[start] - 1);
            previous_end = end;
        }
    }
    return extent_count;
}

struct halite_extent *halite_map_decode(struct halite_decoder *in, uint32_t part_number,
                                        uint32_t page_count, uint32_t block_count,
                                        uint32_t *extent_count, struct halite_error *err)
{
    uint32_t page = part_number * HALITE_MAP_PART_PAGES, previous_block = 0;
    uint32_t end = MIN(page + HALITE_MAP_PART_PAGES, page_count);
    size_t count = halite_get_count(in, HALITE_MAP_PART_PAGES);
    AUTO_FREE struct halite_extent *extents = halite_alloc(count, sizeof(*extents), err);
    bool good = count && page < end;

    if (!extents) {
        return NULL;
    }
    for (size_t i = 0; good && i < count; i++) {
        page += (uint32_t)halite_get_varint(in, end - page);
        extents[i].first_page = page;
        extents[i].page_count = (uint32_t)halite_get_varint(in, end - page);
        extents[i].block = halite_get_delta(in, &previous_block);
        page += extents[i].page_count;
        good = extents[i].page_count && extents[i].block < block_count;
    }
    if (!good || !halite_decoder_done(in)) {
        (void)halite_fail_malformed(err, "page map");
        return NULL;
    }
    *extent_count = (uint32_t)count;
    return TAKE(extents);
}

void halite_directory_encode(const struct halite_directory *directory, struct halite_encoder *out)
{
    halite_put_varint(out, directory->block_count);
    for (uint32_t i = 0; i < directory->block_count; i++) {
        halite_block_info_encode(&directory->blocks[i], out);
    }
    halite_put_varint(out, directory->trace_bytes);
    halite_put_varint(out, directory->trace_count);
    halite_put_varint(out, directory->part_count);
    for (uint32_t i = 0; i < directory->part_count; i++) {
        halite_put_varint(out, directory->parts[i].number);
        halite_put_varint(out, directory->parts[i].bytes);
    }
}

bool halite_directory_decode(struct halite_decoder *in, const struct halite_preamble *preamble,
                             uint64_t start, uint64_t end, struct halite_directory *directory,
                             struct halite_error *err)
{
    enum {
        BLOCK_FIELDS = 6,
        PART_LIMIT = HALITE_MAX_PAGES / HALITE_MAP_PART_PAGES
    };
    uint64_t offset = start;

    directory->block_count = (uint32_t)halite_get_count(in, in->left / BLOCK_FIELDS);
    directory->blocks = halite_alloc(directory->block_count, sizeof(*directory->blocks), err);
    if (!directory->blocks) {
        return false;
    }
    for (uint32_t i = 0; i < directory->block_count && !in->failed; i++) {
        directory->blocks[i] = halite_block_info_decode(in, &offset);
    }
    directory->trace_offset = offset;
    directory->trace_bytes = halite_get_record_bytes(in, HALITE_RECORD_TRACE, &offset);
    directory->trace_count = (uint32_t)halite_get_varint(in, HALITE_MAX_TRACE_TOUCHES);

    directory->part_count = (uint32_t)halite_get_count(in, PART_LIMIT);
    directory->parts = halite_alloc(directory->part_count, sizeof(*directory->parts), err);
    if (!directory->parts) {
        return false;
    }
    for (uint32_t i = 0; i < directory->part_count; i++) {
        struct halite_map_part *part = &directory->parts[i];

        part->number = (uint32_t)halite_get_varint(in, PART_LIMIT - 1);
        part->offset = offset;
        part->bytes = halite_get_record_bytes(in, HALITE_RECORD_MAP, &offset);
        in->failed |= i && part->number <= part[-1].number;
    }
    if (preamble->required_features == HALITE_FEATURE_ANCESTORS &&
        !halite_block_refs_decode(in, preamble->optional_features & HALITE_OPTIONAL_TEMPLATE_KEY,
                                  &directory->refs, err)) {
        return false;
    }
    return (ends_well(in, preamble) && offset == end) || halite_fail_malformed(err, "directory");
}

bool halite_directory_list_block_refs(struct halite_directory *directory, uint64_t offset,
                                      struct halite_error *err)
{
    size_t capacity = directory->block_count;

    if (!halite_grow(&directory->blocks, &capacity, capacity + directory->refs.count,
                     sizeof(*directory->blocks), err)) {
        return false;
    }
    for (uint32_t i = 0; i < directory->refs.count; i++) {
        const struct halite_block_ref *ref = &directory->refs.items[i];
        struct halite_block_info block = ref->record;

        /* Only the record tells which hidden pages are copies. The sum is what counts. */
        block.copy_count -= MIN(ref->hidden_count, block.copy_count);
        block.page_count = halite_block_ref_live_pages(ref) - block.copy_count;
        block.offset = offset;
        offset += block.bytes;
        directory->blocks[directory->block_count++] = block;
    }
    return true;
}

void halite_directory_clear(struct halite_directory *directory)
{
    free(directory->blocks);
    free(directory->parts);
    halite_block_refs_clear(&directory->refs);
    *directory = (struct halite_directory){ 0 };
}
