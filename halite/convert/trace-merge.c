/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/convert/trace-merge.h"

#include "halite/base/util.h"

struct entry {
    struct halite_touch touch;
    uint32_t memory_block;
    uint32_t trace;
    uint32_t votes;
    size_t position; /* In all the traces, end to end. */
};

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int by_memory_block(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    int order = compare(a->memory_block, b->memory_block);

    return order ? order : compare(a->position, b->position);
}

static int by_votes(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    int order = compare(b->votes, a->votes);

    return order ? order : compare(a->position, b->position);
}

/* Leaves each memory block's first entry, with a vote for each trace. Returns how many are left. */
static size_t count_votes(struct entry *entries, size_t count)
{
    size_t kept = 0;

    qsort(entries, count, sizeof(*entries), by_memory_block);
    for (size_t i = 0; i < count; i++) {
        struct entry *last = kept ? &entries[kept - 1] : NULL;

        if (!last || last->memory_block != entries[i].memory_block) {
            entries[kept++] = entries[i];
        } else if (last->trace != entries[i].trace) {
            last->trace = entries[i].trace;
            last->votes++;
        }
    }
    return kept;
}

bool halite_trace_merge(struct halite_trace *merged, const struct halite_trace *traces,
                        size_t count, uint32_t memory_block_pages, struct halite_error *err)
{
    size_t total = 0;

    for (size_t i = 0; i < count; i++) {
        total += traces[i].count;
    }
    AUTO_FREE struct entry *entries = halite_alloc(total, sizeof(*entries), err);

    if (!entries) {
        return false;
    }
    for (size_t i = 0, position = 0; i < count; i++) {
        for (size_t j = 0; j < traces[i].count; j++, position++) {
            entries[position] = (struct entry){
                .touch = traces[i].touches[j],
                .memory_block = traces[i].touches[j].page / memory_block_pages,
                .trace = (uint32_t)i,
                .position = position,
            };
        }
    }
    total = count_votes(entries, total);
    qsort(entries, total, sizeof(*entries), by_votes);
    for (size_t i = 0; i < total; i++) {
        if (!halite_trace_add(merged, entries[i].touch, err)) {
            return false;
        }
    }
    return true;
}
