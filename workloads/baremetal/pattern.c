/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What the filled pages hold. Every word follows from the page's owner, index and
 * generation, so a wrong byte, an old copy and another's page are all caught.
 *
 * A page is a header (magic, vCPU, index, generation), then words that do not compress,
 * then one word repeated.
 */
#include "guest.h"

#define MAGIC 0x47504554494c4148UL /* "HALITEPG" */
#define MAX_REPORTS 8

enum {
    AT_MAGIC,
    AT_CPU,
    AT_INDEX,
    AT_GENERATION,
    HEADER_WORDS
};

static inline uint64_t mix(uint64_t x)
{
    x *= 0x9e3779b97f4a7c15UL;
    x ^= x >> 32;
    x *= 0xd6e8feb86659fd93UL;
    return x ^ x >> 32;
}

static uint64_t page_seed(const struct region *region, uint64_t index)
{
    return mix(mix(config.seed << 40 | region->cpu << 32 | index) + region->generations[index]);
}

static void write_page(const struct region *region, uint64_t index)
{
    uint64_t *page = region->base + index * PAGE_WORDS;
    uint64_t seed = page_seed(region, index);
    uint64_t random_words = config.random_words;
    uint64_t word = HEADER_WORDS;

    page[AT_MAGIC] = MAGIC;
    page[AT_CPU] = region->cpu;
    page[AT_INDEX] = index;
    page[AT_GENERATION] = region->generations[index];
    for (; word < random_words; word++) {
        page[word] = mix(seed + word);
    }
    for (; word < PAGE_WORDS; word++) {
        page[word] = seed;
    }
}

static bool page_is_right(const struct region *region, uint64_t index)
{
    const uint64_t *page = region->base + index * PAGE_WORDS;
    uint64_t seed = page_seed(region, index);
    uint64_t word = HEADER_WORDS;
    uint64_t wrong = (page[AT_MAGIC] ^ MAGIC) | (page[AT_CPU] ^ region->cpu) |
                     (page[AT_INDEX] ^ index) | (page[AT_GENERATION] ^ region->generations[index]);

    for (; word < config.random_words; word++) {
        wrong |= page[word] ^ mix(seed + word);
    }
    for (; word < PAGE_WORDS; word++) {
        wrong |= page[word] ^ seed;
    }
    return !wrong;
}

static const char *diagnose(const struct region *region, uint64_t index)
{
    const uint64_t *page = region->base + index * PAGE_WORDS;

    if (!page[AT_MAGIC] && !page[PAGE_WORDS - 1]) {
        return "BAD zeroed page: cpu=% index=%\n";
    }
    if (page[AT_MAGIC] == MAGIC && (page[AT_CPU] != region->cpu || page[AT_INDEX] != index)) {
        return "BAD misplaced page: cpu=% index=%\n";
    }
    if (page[AT_MAGIC] == MAGIC && page[AT_GENERATION] != region->generations[index]) {
        return "BAD stale page: cpu=% index=% generation=% expected=%\n";
    }
    return "BAD damaged page: cpu=% index=%\n";
}

void pattern_fill(struct region *region)
{
    for (uint64_t index = 0; index < config.pages; index++) {
        region->generations[index] = 0;
        write_page(region, index);
    }
}

void pattern_access(struct region *region, uint64_t index, bool rewrite)
{
    if (!page_is_right(region, index) && region->errors++ < MAX_REPORTS) {
        console_print(diagnose(region, index),
                      VALUES(region->cpu, index, region->base[index * PAGE_WORDS + AT_GENERATION],
                             region->generations[index]));
    }
    if (rewrite) {
        region->generations[index]++;
        region->rewrites++;
        write_page(region, index);
    }
}

void pattern_check_all(struct region *region)
{
    uint64_t rewrites = 0;

    for (uint64_t index = 0; index < config.pages; index++) {
        pattern_access(region, index, false);
        rewrites += region->generations[index];
    }
    /* Catches pages that went stale together with their generation counts. */
    if (rewrites != region->rewrites) {
        region->errors++;
        console_print("BAD stale generations: cpu=% sum=% expected=%\n",
                      VALUES(region->cpu, rewrites, region->rewrites));
    }
}
