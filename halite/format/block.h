/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A locality block: pages that are likely to be used together, in units compressed one by one. */
#ifndef HALITE_BLOCK_H
#define HALITE_BLOCK_H

#include "halite/base/bytes.h"
#include "halite/format/codec.h"
#include "halite/guest/machine.h"

#define HALITE_MAX_BLOCK_PAGES 1024u /* 4 MiB */
#define HALITE_MAX_BLOCK_COPIES 16384u

/* Why a block's pages are together. Stored in images. */
enum halite_origin_kind {
    HALITE_ORIGIN_ACCESS, /* First-touch order; the id is a vCPU or HALITE_UNKNOWN_CPU. */
    HALITE_ORIGIN_USER,   /* A user address space; the id is the address of its root table. */
    HALITE_ORIGIN_KERNEL, /* Kernel virtual order; likewise. */
    HALITE_ORIGIN_PHYSICAL,
    HALITE_ORIGIN_RANDOM,
    HALITE_ORIGIN_KINDS,
};

struct halite_origin {
    enum halite_origin_kind kind;
    uint64_t id;
};

const char *halite_origin_name(enum halite_origin_kind kind);

/* What a directory knows of a block. */
struct halite_block_info {
    uint64_t offset; /* Of its record, from the start of the image. */
    uint32_t bytes;  /* Of its record. */
    uint32_t page_count;
    uint32_t copy_count;
    enum halite_codec codec;
    struct halite_origin origin;
};

/* Its pages and their copies. */
static inline uint32_t halite_block_info_pages(const struct halite_block_info *info)
{
    return info->page_count + info->copy_count;
}

void halite_block_info_encode(const struct halite_block_info *info, struct halite_encoder *out);
/* For a record that starts at *offset; moves that past it. */
struct halite_block_info halite_block_info_decode(struct halite_decoder *in, uint64_t *offset);

struct halite_unit {
    uint32_t first_slot; /* Into the block's pages. */
    uint32_t page_count;
    const uint8_t *stored;
    uint32_t stored_bytes; /* The size of its pages if they are stored as they are. */
};

/* A page that is not stored because it equals the one in `slot`. */
struct halite_copy {
    uint32_t slot;
    uint32_t page;
};

struct halite_block {
    struct halite_origin origin;
    enum halite_codec codec;
    struct halite_unit *units;
    uint32_t unit_count;
    uint32_t
        *pages; /* By slot. HALITE_NO_PAGE where one is hidden, though its copies may not be. */
    uint32_t page_count;
    struct halite_copy *copies; /* In order of slot. */
    uint32_t copy_count;
};

static inline uint32_t halite_block_pages(const struct halite_block *block)
{
    return block->page_count + block->copy_count;
}

/* Goes through a block's pages, and then its copies. */
static inline uint32_t halite_block_member(const struct halite_block *block, uint32_t index)
{
    return index < block->page_count ? block->pages[index]
                                     : block->copies[index - block->page_count].page;
}

/* Of page numbers, for qsort(). */
int halite_page_compare(const void *a, const void *b);

/* The pages of a borrowed block that its borrower does not take from it, ascending. */
struct halite_hidden {
    const uint32_t *pages;
    uint32_t count;
};

/*
 * Decodes the payload of a block record, which the result borrows. Hidden copies are left out, and
 * all the pages that remain are in RAM. With `expected`, it must have those counts before hiding.
 */
struct halite_block *halite_block_decode(struct halite_decoder payload,
                                         const struct halite_machine *machine,
                                         const struct halite_block_info *expected,
                                         struct halite_hidden hidden, struct halite_error *err);
void halite_block_free(struct halite_block *block);
DEFINE_AUTO(halite_block)

/* Appends the payload of a block record. */
void halite_block_encode(const struct halite_block *block, struct halite_encoder *out);

/* The unit that holds a page, or a page's original; NULL if the block does not have it. */
const struct halite_unit *halite_block_find(const struct halite_block *block, uint32_t page,
                                            uint32_t *slot);

#endif
