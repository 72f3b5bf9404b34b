/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A template: the memory of one image in a memfd, which clones map privately. One process fills
 * it, through a mapping that it made before the file was sealed. Nobody else can write to it.
 *
 *   pages, by number | a page for reports of progress | bitmap of data | bitmap of zeros
 *
 * Whoever can map the file can put a page of zeros in a hole, just by reading it. So a page's
 * presence says nothing, and only its bit shows that it has been filled. Bits are never cleared.
 */
#ifndef HALITE_TEMPLATE_H
#define HALITE_TEMPLATE_H

#include <stdatomic.h>

#include "halite/host/ram.h"

/* Of the memfd, and so of its mappings in /proc. */
#define HALITE_TEMPLATE_NAME "halite-template"

/* Constant, and for any thread. */
struct halite_template {
    int fd; /* Read-only. */
    uint32_t page_count;
    void *progress;                /* A page, which the process that fills it can write to. */
    _Atomic uint64_t *data, *zero; /* A data bit publishes its page. */
    uint8_t *pages;                /* That process's, until the last is filled. */
};

struct halite_template *halite_template_create(uint32_t page_count, struct halite_error *err);
/* Takes the fd, even on failure. Fails unless the file is sealed, and of the right size. */
struct halite_template *halite_template_open(int fd, uint32_t page_count, struct halite_error *err);
void halite_template_free(struct halite_template *tmpl);

/* For that process: fills pages, or with NULL notes that they are zero; and ends all filling. */
void halite_template_fill(struct halite_template *tmpl, uint32_t first_page, uint32_t count,
                          const uint8_t *bytes);
void halite_template_finish(struct halite_template *tmpl);

bool halite_template_has_data(const struct halite_template *tmpl, uint32_t page);
/* Whether a page has data, or is known to be zero. */
bool halite_template_knows(const struct halite_template *tmpl, uint32_t page);
/* Whether it has these very bytes for a page, which may lie beyond its last. */
bool halite_template_equals(const struct halite_template *tmpl, uint32_t page,
                            const uint8_t *bytes);

/* Whether a RAM block is worth mapping. Smaller ones may be resized, or lie in the heap. */
bool halite_template_suits(const struct halite_ram_block *block);
/* The same for a block of another image, whose page numbers the template may lack. */
bool halite_template_covers(const struct halite_template *tmpl,
                            const struct halite_ram_block *block);

/* Replaces memory of this process by a private mapping of these pages. */
bool halite_template_map(const struct halite_template *tmpl, uint32_t first_page, uint32_t count,
                         uint8_t *host, struct halite_error *err);

/*
 * The rest put pages at `address`, in a range that is registered with `uffd`, and leave alone those
 * that are present. This one copies what the template has.
 */
bool halite_template_copy(const struct halite_template *tmpl, uint32_t first_page, uint32_t count,
                          int uffd, uint64_t address, struct halite_error *err);

/*
 * For a mapping of the template: puts `bytes` there, sharing each page that equals the template's.
 * With NULL, puts the template's own pages, and zeros where it has none.
 */
bool halite_template_give(const struct halite_template *tmpl, uint32_t first_page, uint32_t count,
                          const uint8_t *bytes, int uffd, uint64_t address,
                          struct halite_error *err);

/*
 * Frees part of such a mapping, which then reads as zeros. Merely discarding it would bring back
 * the template's bytes. It must not be registered, for this registers it for a moment.
 */
void halite_template_discard(int uffd, uint8_t *host, size_t bytes);

#endif
