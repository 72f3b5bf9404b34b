/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Borrowing every unchanged page would make each restore slower than the last, so four rules take
 * some back, in turn:
 *
 * 1. The head of the order is stored again, as far as it takes to match the pages that changed.
 * 2. The rest of the order is borrowed only from traced blocks that are still worth reading first.
 * 3. A block that is less than half alive is given up.
 * 4. So are the ancestors that lend least, if there are too many.
 *
 * A guest that has not changed sets off none of them. Last, a packed block that is copied takes
 * back all its pages (block-reuse.h).
 *
 * A saved clone gets what it borrows from its template's memory, so only rule 4 applies to it.
 */
#include "halite/write/borrow.h"

#include "halite/base/util.h"

/* One of the parent's blocks. */
struct offer {
    uint32_t live, hot; /* Its pages that are to be borrowed, and those of them in the order. */
    uint32_t ref;       /* Plus 1; or 0. */
};

struct deal {
    const struct halite_borrowing *request;
    const struct halite_block_refs *blocks;
    uint32_t *sources;
    struct offer *offers;
};

/* NULL unless the page is to be borrowed. */
static uint32_t *source_of(const struct deal *deal, uint32_t page)
{
    const struct halite_page_set *pages = deal->request->pages;
    uint32_t *source =
        halite_page_set_has(pages, page) ? &deal->sources[halite_page_set_rank(pages, page)] : NULL;

    return source && *source && *source != HALITE_ZERO_PAGE ? source : NULL;
}

/* The same for the pages of the order, counted from 0. */
static uint32_t *ordered_source(const struct deal *deal, size_t index)
{
    uint32_t size = deal->request->memory_block_pages;
    uint32_t page = deal->request->order->touches[index / size].page;

    return source_of(deal, page - page % size + (uint32_t)(index % size));
}

/* Counts the pages of each offer, and returns how many are to be stored. */
static uint32_t count_live(struct deal *deal)
{
    uint32_t stored = 0;

    for (uint32_t i = 0; i < deal->blocks->count; i++) {
        deal->offers[i].live = 0;
    }
    for (uint32_t rank = 0; rank < halite_page_set_count(deal->request->pages); rank++) {
        if (!deal->sources[rank]) {
            stored++;
        } else if (deal->sources[rank] != HALITE_ZERO_PAGE) {
            deal->offers[deal->sources[rank] - 1].live++;
        }
    }
    return stored;
}

static void take_back(struct deal *deal, uint32_t *source)
{
    deal->offers[*source - 1].live--;
    *source = 0;
}

static void settle_order(struct deal *deal, uint32_t changed)
{
    size_t length = deal->request->order->count * deal->request->memory_block_pages;

    for (size_t i = 0; i < length; i++) {
        uint32_t *source = ordered_source(deal, i);

        if (source && changed) {
            take_back(deal, source);
            changed--;
        } else if (source) {
            deal->offers[*source - 1].hot++;
        }
    }
    for (uint32_t i = 0; i < deal->blocks->count; i++) {
        struct offer *offer = &deal->offers[i];

        if (deal->blocks->items[i].record.origin.kind != HALITE_ORIGIN_ACCESS ||
            4 * offer->hot < offer->live) {
            offer->hot = 0;
        }
    }
    for (size_t i = 0; i < length; i++) {
        uint32_t *source = ordered_source(deal, i);

        if (source && !deal->offers[*source - 1].hot) {
            take_back(deal, source);
        }
    }
}

/* What each ancestor lends, in bytes; 0 for one that is not needed. */
static void weigh_ancestors(struct deal *deal, uint64_t bytes[static HALITE_MAX_ANCESTORS + 1])
{
    for (uint32_t i = 0; i < deal->blocks->count; i++) {
        const struct halite_block_ref *block = &deal->blocks->items[i];
        struct offer *offer = &deal->offers[i];

        if (!deal->request->parent->tmpl &&
            2 * offer->live < halite_block_info_pages(&block->record)) {
            offer->live = 0;
        }
        bytes[block->ancestor] += offer->live ? block->record.bytes : 0;
    }
}

/*
 * Giving up only the least would have every later save copy an ancestor, each larger than the last.
 * So the next goes too, for as long as it is no larger than those before it together.
 */
static void limit_ancestors(uint64_t bytes[static HALITE_MAX_ANCESTORS + 1])
{
    for (uint32_t i = 0; i <= HALITE_MAX_ANCESTORS; i++) {
        if (!bytes[i]) {
            return;
        }
    }
    for (uint64_t total = 0;;) {
        uint64_t *least = NULL;

        for (uint32_t i = 0; i <= HALITE_MAX_ANCESTORS; i++) {
            least = bytes[i] && (!least || bytes[i] < *least) ? &bytes[i] : least;
        }
        if (!least || (total && *least > total)) {
            return;
        }
        total += *least;
        *least = 0;
    }
}

/* Takes back the pages of the blocks and ancestors that have been given up. */
static void drop_given_up(struct deal *deal, const uint64_t *ancestor_bytes)
{
    for (uint32_t rank = 0; rank < halite_page_set_count(deal->request->pages); rank++) {
        uint32_t source = deal->sources[rank];

        if (source && source != HALITE_ZERO_PAGE &&
            !(deal->offers[source - 1].live &&
              ancestor_bytes[deal->blocks->items[source - 1].ancestor])) {
            deal->sources[rank] = 0;
        }
    }
}

/* The order in which a restore reads them: traced ones first, and the newest of those. */
static int by_reading_order(const void *a, const void *b, void *opaque)
{
    const struct deal *deal = opaque;
    uint32_t i = *(const uint32_t *)a, j = *(const uint32_t *)b;
    const struct halite_block_ref *left = &deal->blocks->items[i], *right = &deal->blocks->items[j];

    if (!deal->offers[i].hot != !deal->offers[j].hot) {
        return deal->offers[i].hot ? -1 : 1;
    }
    if (left->ancestor != right->ancestor) {
        return left->ancestor > right->ancestor ? -1 : 1;
    }
    return (left->record.offset > right->record.offset) -
           (left->record.offset < right->record.offset);
}

/* Lists the block references, each with room for its hidden pages. */
static bool list_block_refs(struct deal *deal, struct halite_block_refs *refs,
                            struct halite_error *err)
{
    const struct halite_block_refs *blocks = deal->blocks;
    AUTO_FREE uint32_t *chosen = halite_alloc(blocks->count, sizeof(*chosen), err);
    uint32_t new_number[HALITE_MAX_ANCESTORS + 1] = { 0 };
    bool lends[HALITE_MAX_ANCESTORS + 1] = { false };

    if (!chosen || !(refs->items = halite_alloc(blocks->count, sizeof(*refs->items), err))) {
        return false;
    }
    for (uint32_t i = 0; i < blocks->count; i++) {
        if (deal->offers[i].live) {
            chosen[refs->count++] = i;
            lends[blocks->items[i].ancestor] = true;
        }
    }
    for (uint32_t i = 0; i < blocks->ancestor_count; i++) {
        if (lends[i]) {
            new_number[i] = refs->ancestor_count;
            refs->ancestors[refs->ancestor_count++] = blocks->ancestors[i];
        }
    }
    qsort_r(chosen, refs->count, sizeof(*chosen), by_reading_order, deal);
    for (uint32_t i = 0; i < refs->count; i++) {
        const struct halite_block_ref *block = &blocks->items[chosen[i]];
        struct offer *offer = &deal->offers[chosen[i]];
        struct halite_block_ref *ref = &refs->items[i];

        *ref = (struct halite_block_ref){ new_number[block->ancestor], block->record,
                                          refs->hidden_count, 0 };
        if (!offer->hot && ref->record.origin.kind == HALITE_ORIGIN_ACCESS) {
            ref->record.origin = (struct halite_origin){ .kind = HALITE_ORIGIN_PHYSICAL };
        }
        refs->hidden_count += halite_block_ref_live_pages(ref) - offer->live;
        offer->ref = i + 1;
    }
    return (refs->hidden = halite_alloc(refs->hidden_count, sizeof(*refs->hidden), err));
}

static void hide(struct halite_block_refs *refs, const struct offer *offer, uint32_t page)
{
    if (offer->ref) {
        struct halite_block_ref *ref = &refs->items[offer->ref - 1];

        refs->hidden[ref->first_hidden + ref->hidden_count++] = page;
    }
}

/* Hides what the parent hid, and what it had that is not borrowed. */
static void assign_pages(struct deal *deal, struct halite_block_refs *refs)
{
    const struct halite_parent *parent = deal->request->parent;

    for (uint32_t i = 0; i < deal->blocks->count; i++) {
        struct halite_hidden hidden =
            halite_block_ref_hidden(deal->blocks, &deal->blocks->items[i]);

        for (uint32_t j = 0; j < hidden.count; j++) {
            hide(refs, &deal->offers[i], hidden.pages[j]);
        }
    }
    for (size_t i = 0; i < parent->extent_count; i++) {
        struct halite_extent extent = parent->extents[i];

        for (uint32_t page = extent.first_page; page < extent.first_page + extent.page_count;
             page++) {
            uint32_t *source = source_of(deal, page);

            if (source) {
                *source = deal->offers[extent.block].ref;
            } else {
                hide(refs, &deal->offers[extent.block], page);
            }
        }
    }
    for (uint32_t i = 0; i < refs->count; i++) {
        qsort(refs->hidden + refs->items[i].first_hidden, refs->items[i].hidden_count,
              sizeof(*refs->hidden), halite_page_compare);
    }
}

bool halite_borrow(const struct halite_borrowing *request, uint32_t *sources,
                   struct halite_block_refs *refs, struct halite_error *err)
{
    const struct halite_block_refs *blocks = &request->parent->blocks;
    AUTO_FREE struct offer *offers = halite_alloc(blocks->count, sizeof(*offers), err);
    struct deal deal = { request, blocks, NULL, offers };
    uint64_t ancestor_bytes[HALITE_MAX_ANCESTORS + 1] = { 0 };

    if (!offers) {
        return false;
    }
    deal.sources = sources;
    uint32_t changed = count_live(&deal);

    if (request->parent->tmpl) {
        refs->has_template_key = blocks->has_template_key;
        refs->template_key = blocks->template_key;
    } else {
        settle_order(&deal, changed);
    }
    weigh_ancestors(&deal, ancestor_bytes);
    limit_ancestors(ancestor_bytes);
    drop_given_up(&deal, ancestor_bytes);
    if (!halite_block_reuse_choose(request->reuse, sources, err)) {
        return false;
    }
    count_live(&deal);
    if (!list_block_refs(&deal, refs, err)) {
        return false;
    }
    assign_pages(&deal, refs);
    return true;
}
