/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/shelf.h"

#include <string.h>
#include <sys/queue.h>

#include "halite/base/util.h"

#define SHELF_PAGES (64 * MIB / HALITE_PAGE_BYTES)

struct entry {
    struct halite_shelved shelved;
    uint32_t number;
    TAILQ_ENTRY(entry) link;
};

struct halite_shelf {
    struct entry **by_number;
    TAILQ_HEAD(, entry) by_age; /* The least recently used first. */
    uint64_t page_count;
};

static void entry_free(struct entry *entry)
{
    if (entry) {
        halite_block_free(entry->shelved.block);
        free(entry->shelved.bytes);
        free(entry);
    }
}
DEFINE_AUTO(entry)

struct halite_shelf *halite_shelf_new(uint32_t block_count, struct halite_error *err)
{
    AUTO_FREE struct halite_shelf *shelf = halite_alloc(1, sizeof(*shelf), err);

    if (!shelf || !(shelf->by_number = halite_alloc(block_count, sizeof(void *), err))) {
        return NULL;
    }
    TAILQ_INIT(&shelf->by_age);
    return TAKE(shelf);
}

static void shrink(struct halite_shelf *shelf, uint64_t page_count)
{
    while (shelf->page_count > page_count) {
        struct entry *entry = TAILQ_FIRST(&shelf->by_age);

        TAILQ_REMOVE(&shelf->by_age, entry, link);
        shelf->by_number[entry->number] = NULL;
        shelf->page_count -= entry->shelved.block->page_count;
        entry_free(entry);
    }
}

void halite_shelf_free(struct halite_shelf *shelf)
{
    if (shelf) {
        shrink(shelf, 0);
        free(shelf->by_number);
        free(shelf);
    }
}

const struct halite_shelved *halite_shelf_find(struct halite_shelf *shelf, uint32_t number)
{
    struct entry *entry = shelf->by_number[number];

    if (!entry) {
        return NULL;
    }
    TAILQ_REMOVE(&shelf->by_age, entry, link);
    TAILQ_INSERT_TAIL(&shelf->by_age, entry, link);
    return &entry->shelved;
}

bool halite_shelf_add(struct halite_shelf *shelf, uint32_t number, struct halite_block *block,
                      struct halite_unpacker *unpacker, struct halite_error *err)
{
    AUTO(entry) *entry = halite_alloc(1, sizeof(*entry), err);

    if (!entry) {
        halite_block_free(block);
        return false;
    }
    shrink(shelf, SHELF_PAGES - block->page_count);
    entry->number = number;
    entry->shelved.block = block;
    entry->shelved.bytes = halite_alloc(block->page_count, HALITE_PAGE_BYTES, err);
    for (uint32_t i = 0; i < block->unit_count; i++) {
        const struct halite_unit *unit = &block->units[i];
        const uint8_t *bytes =
            entry->shelved.bytes ? halite_unpacker_expand(unpacker, block, unit, err) : NULL;

        if (!bytes) {
            return false;
        }
        memcpy(entry->shelved.bytes + unit->first_slot * HALITE_PAGE_BYTES, bytes,
               unit->page_count * HALITE_PAGE_BYTES);
    }
    shelf->page_count += block->page_count;
    TAILQ_INSERT_TAIL(&shelf->by_age, entry, link);
    shelf->by_number[number] = TAKE(entry);
    return true;
}
