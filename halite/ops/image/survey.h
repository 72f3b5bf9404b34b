/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* What `halite inspect` finds out from an image's index. */
#ifndef HALITE_OPS_IMAGE_SURVEY_H
#define HALITE_OPS_IMAGE_SURVEY_H

#include <stdio.h>

#include "halite/catalogue/image-file.h"

/* Totals over some blocks. */
struct tally {
    uint64_t blocks;
    uint64_t memory_bytes; /* Duplicates included. */
    uint64_t duplicate_bytes;
    uint64_t stored_bytes;
};

void tally_add(struct tally *tally, const struct halite_block_info *block);

struct origin_tally {
    struct halite_origin origin;
    struct tally tally;
};

/* What a restore with no read-ahead would read for a trace. */
struct trace_cost {
    const char *path;
    uint64_t touches;
    uint64_t zero_touches;
    uint64_t used_bytes; /* Of the touched memory blocks, without their zero pages. */
    uint64_t runs;       /* Of adjacent blocks. */
    struct tally read;
};

struct address_answer {
    uint64_t address;
    uint32_t page;
    uint32_t block; /* Or HALITE_NO_BLOCK. */
};

struct survey {
    const struct image_file *image;
    const struct halite_machine *machine;
    const struct halite_image_info *info;

    uint64_t ram_bytes;
    uint64_t *data_bytes; /* By RAM block: what is not zero. */
    struct tally all;
    struct tally by_codec[HALITE_COMPRESS_AUTO];
    struct tally by_kind[HALITE_ORIGIN_KINDS];
    struct origin_tally *origins; /* By kind, then id. */
    size_t origin_count;

    struct json_object *about; /* An object for the JSON to be added to, or NULL. Borrowed. */

    /* Answers to what the user asked. */
    bool has_address;
    struct address_answer address;
    struct trace_cost *costs;
    size_t cost_count, cost_capacity;
};

struct survey *survey_new(const struct image_file *image, struct halite_error *err);
void survey_free(struct survey *survey);

bool survey_ask_address(struct survey *survey, uint64_t address, struct halite_error *err);
bool survey_ask_trace(struct survey *survey, const char *path, struct halite_error *err);

#endif
