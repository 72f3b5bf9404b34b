/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* A locality block: pages that are likely to be used together, in units compressed one by one. */
#ifndef HALITE_BLOCK_H
#define HALITE_BLOCK_H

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
    uint32_t *pages; /* By slot. */
    uint32_t page_count;
    struct halite_copy *copies; /* In order of slot. */
    uint32_t copy_count;
};

/* Decodes the payload of a block record, which the result borrows. All its pages are in RAM. */
struct halite_block *halite_block_decode(const uint8_t *payload, size_t length,
                                         const struct halite_machine *machine,
                                         struct halite_error *err);
void halite_block_free(struct halite_block *block);

struct halite_encoder;
/* Appends the payload of a block record. */
void halite_block_encode(const struct halite_block *block, struct halite_encoder *out);

/* The unit that holds a page, or a page's original; NULL if the block does not have it. */
const struct halite_unit *halite_block_find(const struct halite_block *block, uint32_t page,
                                            uint32_t *slot);

#endif
