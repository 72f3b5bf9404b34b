/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A bitmap in leaves of 16 MiB of RAM, which exist once they have held a page. */
#include "halite/guest/page-set.h"

#include "halite/base/util.h"

#define LEAF_WORDS 64u
#define LEAF_PAGES (64 * LEAF_WORDS)

struct leaf {
    uint64_t words[LEAF_WORDS];
    uint16_t ranks[LEAF_WORDS]; /* Of each word's first page, within the leaf. */
};

struct halite_page_set {
    uint32_t leaf_count;
    struct leaf **leaves;
    uint32_t *ranks; /* Of each leaf's first page; and after them, the count. */
};

struct halite_page_set *halite_page_set_new(uint32_t page_count, struct halite_error *err)
{
    AUTO(halite_page_set) *set = halite_alloc(1, sizeof(*set), err);
    uint32_t count = DIV_UP(page_count, LEAF_PAGES);

    if (!set || !(set->leaves = halite_alloc(count, sizeof(void *), err)) ||
        !(set->ranks = halite_alloc(count + 1, sizeof(*set->ranks), err))) {
        return NULL;
    }
    set->leaf_count = count;
    return TAKE(set);
}

void halite_page_set_free(struct halite_page_set *set)
{
    if (set) {
        for (uint32_t i = 0; i < set->leaf_count; i++) {
            free(set->leaves[i]);
        }
        free(set->leaves);
        free(set->ranks);
        free(set);
    }
}

static struct leaf *leaf_of(const struct halite_page_set *set, uint32_t page)
{
    return page / LEAF_PAGES < set->leaf_count ? set->leaves[page / LEAF_PAGES] : NULL;
}

bool halite_page_set_add(struct halite_page_set *set, uint32_t page, struct halite_error *err)
{
    struct leaf **leaf = &set->leaves[page / LEAF_PAGES];

    if (!*leaf && !(*leaf = halite_alloc(1, sizeof(**leaf), err))) {
        return false;
    }
    bit_set((*leaf)->words, page % LEAF_PAGES);
    return true;
}

void halite_page_set_remove(struct halite_page_set *set, uint32_t page)
{
    struct leaf *leaf = leaf_of(set, page);

    if (leaf) {
        bit_clear(leaf->words, page % LEAF_PAGES);
    }
}

bool halite_page_set_has(const struct halite_page_set *set, uint32_t page)
{
    const struct leaf *leaf = leaf_of(set, page);

    return leaf && bit_test(leaf->words, page % LEAF_PAGES);
}

void halite_page_set_seal(struct halite_page_set *set)
{
    for (uint32_t i = 0; i < set->leaf_count; i++) {
        struct leaf *leaf = set->leaves[i];
        uint16_t count = 0;

        for (uint32_t word = 0; leaf && word < LEAF_WORDS; word++) {
            leaf->ranks[word] = count;
            count += __builtin_popcountll(leaf->words[word]);
        }
        set->ranks[i + 1] = set->ranks[i] + count;
    }
}

uint32_t halite_page_set_count(const struct halite_page_set *set)
{
    return set->ranks[set->leaf_count];
}

uint32_t halite_page_set_rank(const struct halite_page_set *set, uint32_t page)
{
    const struct leaf *leaf = leaf_of(set, page);
    uint32_t rank = set->ranks[MIN(page / LEAF_PAGES, set->leaf_count)];
    uint32_t word = page % LEAF_PAGES / 64;
    uint64_t below = (UINT64_C(1) << page % 64) - 1;

    return leaf ? rank + leaf->ranks[word] + __builtin_popcountll(leaf->words[word] & below) : rank;
}

uint32_t halite_page_set_at(const struct halite_page_set *set, uint32_t rank)
{
    if (rank >= halite_page_set_count(set)) {
        return HALITE_NO_PAGE;
    }
    uint32_t index = LOWER_BOUND(i, set->leaf_count - 1, set->ranks[i + 1] <= rank), word = 0;
    const struct leaf *leaf = set->leaves[index];

    rank -= set->ranks[index];
    for (uint32_t step = LEAF_WORDS / 2; step; step /= 2) {
        word += leaf->ranks[word + step] <= rank ? step : 0;
    }
    uint64_t bits = leaf->words[word];

    for (rank -= leaf->ranks[word]; rank; rank--) {
        bits &= bits - 1;
    }
    return index * LEAF_PAGES + word * 64 + __builtin_ctzll(bits);
}

uint32_t halite_page_set_next(const struct halite_page_set *set, uint32_t page)
{
    const struct leaf *leaf = leaf_of(set, page);
    uint64_t rest = leaf ? leaf->words[page % LEAF_PAGES / 64] >> page % 64 : 0;

    return rest ? page + __builtin_ctzll(rest)
                : halite_page_set_at(set, halite_page_set_rank(set, page));
}
