/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/guest/machine.h"

#include <inttypes.h>
#include <string.h>

#include "halite/base/util.h"

static bool set_name(char name[static HALITE_MAX_NAME_BYTES + 1], const char *text,
                     struct halite_error *err)
{
    size_t length = strlen(text);

    if (length > HALITE_MAX_NAME_BYTES) {
        return halite_fail(err, HALITE_UNSUPPORTED, "a name is longer than the limit of %u bytes",
                           HALITE_MAX_NAME_BYTES);
    }
    memcpy(name, text, length + 1);
    return true;
}

struct halite_machine *halite_machine_new(const char *type, struct halite_error *err)
{
    AUTO_FREE struct halite_machine *machine = halite_alloc(1, sizeof(*machine), err);

    return machine && set_name(machine->type, type, err) ? TAKE(machine) : NULL;
}

void halite_machine_free(struct halite_machine *machine)
{
    if (machine) {
        free(machine->blocks);
        free(machine->ranges);
        free(machine->cpus);
        free(machine->state_head.bytes);
        free(machine->state_body.bytes);
        free(machine);
    }
}

/* A table's capacity is at least its count rounded up to a power of two. */
static bool append(void *slot, size_t *count, const void *item, size_t size, unsigned limit,
                   const char *what, struct halite_error *err)
{
    size_t capacity = *count;

    if (*count == limit) {
        return halite_fail(err, HALITE_UNSUPPORTED, "the guest has more than the limit of %u %s",
                           limit, what);
    }
    if (!(*count & (*count - 1)) && !halite_grow(slot, &capacity, MAX(*count * 2, 1), size, err)) {
        return false;
    }
    memcpy(*(uint8_t **)slot + (*count)++ * size, item, size);
    return true;
}

bool halite_machine_add_block(struct halite_machine *machine, const char *name, uint64_t bytes,
                              struct halite_error *err)
{
    struct halite_ram_block block = {
        .first_page = DIV_UP(machine->page_count, HALITE_HUGE_PAGES) * HALITE_HUGE_PAGES,
    };

    if (!bytes || bytes % HALITE_PAGE_BYTES) {
        return halite_fail(err, HALITE_CORRUPT,
                           "a RAM block of %" PRIu64 " bytes is not a whole number of pages",
                           bytes);
    }
    if (bytes / HALITE_PAGE_BYTES > HALITE_MAX_PAGES - block.first_page) {
        return halite_fail(err, HALITE_UNSUPPORTED, "guest RAM is beyond the limit of 8 TiB");
    }
    if (halite_machine_block_named(machine, name)) {
        return halite_fail(err, HALITE_CORRUPT, "two RAM blocks have the same name");
    }
    block.page_count = (uint32_t)(bytes / HALITE_PAGE_BYTES);
    if (!set_name(block.name, name, err) ||
        !append(&machine->blocks, &machine->block_count, &block, sizeof(block),
                HALITE_MAX_RAM_BLOCKS, "RAM blocks", err)) {
        return false;
    }
    machine->page_count = block.first_page + block.page_count;
    return true;
}

bool halite_machine_add_blocks_of(struct halite_machine *machine, const struct halite_machine *from,
                                  struct halite_error *err)
{
    for (size_t i = 0; i < from->block_count; i++) {
        if (!halite_machine_add_block(machine, from->blocks[i].name,
                                      from->blocks[i].page_count * HALITE_PAGE_BYTES, err)) {
            return false;
        }
    }
    return true;
}

bool halite_machine_add_range(struct halite_machine *machine, struct halite_range range,
                              struct halite_error *err)
{
    const struct halite_ram_block *block = halite_machine_block_of(machine, range.first_page);
    size_t count = machine->range_count;

    if (!block || !range.page_count ||
        range.page_count > block->page_count - (range.first_page - block->first_page) ||
        range.address % HALITE_PAGE_BYTES || range.address >> 62 ||
        (count && range.address < halite_range_end(&machine->ranges[count - 1]))) {
        return halite_fail(err, HALITE_CORRUPT,
                           "the guest-physical range at 0x%" PRIx64
                           " is out of order or not in RAM",
                           range.address);
    }
    return append(&machine->ranges, &machine->range_count, &range, sizeof(range), HALITE_MAX_RANGES,
                  "guest-physical ranges", err);
}

bool halite_machine_add_cpu(struct halite_machine *machine, struct halite_cpu cpu,
                            struct halite_error *err)
{
    return append(&machine->cpus, &machine->cpu_count, &cpu, sizeof(cpu), HALITE_MAX_CPUS, "vCPUs",
                  err);
}

bool halite_blob_set(struct halite_blob *blob, const void *bytes, size_t length,
                     struct halite_error *err)
{
    if (length > HALITE_MAX_STATE_BYTES) {
        return halite_fail(err, HALITE_UNSUPPORTED, "device state is beyond the limit of %u MiB",
                           HALITE_MAX_STATE_BYTES >> 20);
    }
    uint8_t *copy = halite_alloc(length, 1, err);

    if (!copy) {
        return false;
    }
    if (length) {
        memcpy(copy, bytes, length);
    }
    free(blob->bytes);
    *blob = (struct halite_blob){ .bytes = copy, .length = length };
    return true;
}

const struct halite_ram_block *halite_machine_block_named(const struct halite_machine *machine,
                                                          const char *name)
{
    for (size_t i = 0; i < machine->block_count; i++) {
        if (strcmp(machine->blocks[i].name, name) == 0) {
            return &machine->blocks[i];
        }
    }
    return NULL;
}

const struct halite_ram_block *halite_machine_block_of(const struct halite_machine *machine,
                                                       uint32_t page)
{
    const struct halite_ram_block *blocks = machine->blocks;
    size_t at =
        LOWER_BOUND(i, machine->block_count, blocks[i].first_page + blocks[i].page_count <= page);

    return at < machine->block_count && blocks[at].first_page <= page ? &blocks[at] : NULL;
}

uint32_t halite_machine_page_at(const struct halite_machine *machine, uint64_t address)
{
    const struct halite_range *ranges = machine->ranges;
    size_t at = LOWER_BOUND(i, machine->range_count, halite_range_end(&ranges[i]) <= address);

    return at < machine->range_count && ranges[at].address <= address
               ? ranges[at].first_page +
                     (uint32_t)((address - ranges[at].address) / HALITE_PAGE_BYTES)
               : HALITE_NO_PAGE;
}

uint32_t halite_machine_page_mapped(const struct halite_machine *machine, const uint64_t *starts,
                                    uint64_t address)
{
    for (size_t i = 0; i < machine->block_count; i++) {
        uint64_t index = (address - starts[i]) / HALITE_PAGE_BYTES;

        if (index < machine->blocks[i].page_count) {
            return machine->blocks[i].first_page + (uint32_t)index;
        }
    }
    return HALITE_NO_PAGE;
}

size_t halite_page_run(const uint32_t *pages, size_t count)
{
    size_t length = 1;

    while (length < count && pages[length] == pages[length - 1] + 1 &&
           pages[length] % HALITE_HUGE_PAGES) {
        length++;
    }
    return length;
}

uint32_t halite_machine_ram_pages(const struct halite_machine *machine)
{
    uint32_t count = 0;

    for (size_t i = 0; i < machine->block_count; i++) {
        count += machine->blocks[i].page_count;
    }
    return count;
}
