/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "restore-daemon/engine/discards.h"

#include "halite/base/util.h"

struct halite_discards {
    pthread_rwlock_t lock; /* A discard is its writer. */
    struct filter {
        const struct halite_discards *discards;
        struct halite_installer inner;
    } filters[2];
    uint32_t page_count;
    uint64_t pages[];
};

void halite_discards_block(struct halite_discards *discards)
{
    if (discards) {
        pthread_rwlock_rdlock(&discards->lock);
    }
}

void halite_discards_unblock(struct halite_discards *discards)
{
    if (discards) {
        pthread_rwlock_unlock(&discards->lock);
    }
}

bool halite_discards_find(const struct halite_discards *discards, uint32_t page, uint32_t window,
                          struct halite_extent *run)
{
    uint32_t first = page, end = page + 1;

    if (!discards || !bit_test(discards->pages, page)) {
        return false;
    }
    while (first % window && bit_test(discards->pages, first - 1)) {
        first--;
    }
    while (end % window && end < discards->page_count && bit_test(discards->pages, end)) {
        end++;
    }
    *run = (struct halite_extent){ first, end - first, HALITE_NO_BLOCK };
    return true;
}

static bool put_rest(void *opaque, uint32_t page, uint32_t count, const uint8_t *bytes,
                     struct halite_error *err)
{
    const struct filter *filter = opaque;
    const struct halite_installer *inner = &filter->inner;

    if (!bytes) {
        return inner->put(inner->opaque, page, count, NULL, err);
    }
    for (uint32_t start = 0, end; start < count; start = end + 1) {
        for (end = start; end < count && !bit_test(filter->discards->pages, page + end);) {
            end++;
        }
        if (end > start && !inner->put(inner->opaque, page + start, end - start,
                                       bytes + start * HALITE_PAGE_BYTES, err)) {
            return false;
        }
    }
    return true;
}

struct halite_discards *halite_discards_new(const struct halite_machine *machine,
                                            struct halite_installer *installer,
                                            struct halite_installer *cold_installer,
                                            struct halite_error *err)
{
    struct halite_discards *discards = halite_alloc(
        1, sizeof(*discards) + DIV_UP((size_t)machine->page_count, 64) * sizeof(uint64_t), err);

    if (discards) {
        /* The engine's threads overlap, and would keep a discard waiting until they had ended. */
        discards->lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
        discards->page_count = machine->page_count;
        discards->filters[0] = (struct filter){ discards, *installer };
        discards->filters[1] = (struct filter){ discards, *cold_installer };
        *installer = (struct halite_installer){ put_rest, &discards->filters[0] };
        *cold_installer = (struct halite_installer){ put_rest, &discards->filters[1] };
    }
    return discards;
}

void halite_discards_free(struct halite_discards *discards)
{
    if (discards) {
        pthread_rwlock_destroy(&discards->lock);
        free(discards);
    }
}

void halite_discards_begin(struct halite_discards *discards)
{
    pthread_rwlock_wrlock(&discards->lock);
}

bool halite_discards_add(struct halite_discards *discards, uint32_t page)
{
    bool is_new = !bit_test(discards->pages, page);

    bit_set(discards->pages, page);
    return is_new;
}
