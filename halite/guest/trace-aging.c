/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/guest/trace-aging.h"

#include "halite/base/util.h"
#include "halite/guest/page-set.h"

/*
 * An order of this size is read in a moment, and holds what Linux needs for a first answer. Misses
 * may add up to it, and the traces of an idle guest do not wear it down.
 */
#define MODEST_PAGES (32 * MIB / HALITE_PAGE_BYTES)

/* In memory blocks. */
struct splice {
    size_t head;  /* Of the old order, to stay in front of the news. */
    size_t limit; /* Of the result. */
};

struct merge {
    struct halite_trace result;
    struct halite_page_set *seen;
    uint32_t memory_block_pages;
};

static struct splice choose_splice(size_t old, size_t fresh, struct halite_news news)
{
    size_t modest = MODEST_PAGES / news.memory_block_pages;

    if (news.evidence == HALITE_SAW_ALL) {
        size_t worn = MAX(MIN(old, modest), old - old / 4);

        return (struct splice){ 0, MAX(2 * fresh, worn) };
    }
    size_t limit = MAX(3 * fresh, old);

    /* Whatever it works on, a guest that wakes needs the same kernel first. */
    if (news.evidence == HALITE_SAW_MOVE && fresh >= old / 4) {
        return (struct splice){ MIN(old, fresh) / 8, limit };
    }
    /* Nothing tells which of the old is still needed, so stray misses never displace its front. */
    limit = MAX(limit, modest);
    return (struct splice){ old + fresh <= limit ? old : MIN(old, limit / 2), limit };
}

/* Adds the touches of memory blocks that the result lacks, until it is `limit` long. */
static bool merge_in(struct merge *merge, const struct halite_trace *from, size_t limit,
                     struct halite_error *err)
{
    for (size_t i = 0; i < from->count && merge->result.count < limit; i++) {
        uint32_t first = from->touches[i].page & ~(merge->memory_block_pages - 1);

        if (!halite_page_set_has(merge->seen, first) &&
            !(halite_page_set_add(merge->seen, first, err) &&
              halite_trace_add(&merge->result, from->touches[i], err))) {
            return false;
        }
    }
    return true;
}

bool halite_trace_age(struct halite_trace *order, const struct halite_machine *machine,
                      struct halite_news news, struct halite_error *err)
{
    if (!news.touches->count) {
        return true;
    }
    AUTO(halite_page_set) *seen = halite_page_set_new(machine->page_count, err);
    struct splice splice = choose_splice(order->count, news.touches->count, news);
    struct merge merge = { .seen = seen, .memory_block_pages = news.memory_block_pages };
    bool good = seen && merge_in(&merge, order, splice.head, err) &&
                merge_in(&merge, news.touches, splice.limit, err) &&
                merge_in(&merge, order, splice.limit, err);

    if (good) {
        halite_trace_take(order, &merge.result);
    }
    halite_trace_clear(&merge.result);
    return good;
}
