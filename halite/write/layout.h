/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* How a save is asked to lay an image out. */
#ifndef HALITE_LAYOUT_H
#define HALITE_LAYOUT_H

#include "halite/format/codec.h"
#include "halite/guest/machine.h"

/* The most pages that may be stored as copies of one. */
#define HALITE_MAX_PAGE_COPIES 15u

/* The best source of order to use. Each falls back on the next, down to physical. */
enum halite_order {
    HALITE_ORDER_ACCESS,
    HALITE_ORDER_VIRTUAL,
    HALITE_ORDER_PHYSICAL,
    HALITE_ORDER_RANDOM, /* A fixed shuffle of memory blocks, for comparisons. */
};

/* A field that is 0 takes its default. */
struct halite_layout {
    bool has_codec; /* Else HALITE_COMPRESS_AUTO. */
    enum halite_codec codec;
    unsigned level;
    uint64_t memory_block_bytes;   /* A power of two from 4 KiB to 2 MiB; default 8 KiB. */
    uint64_t locality_block_bytes; /* From 4 KiB to 4 MiB; default 64 KiB. */
};

/* Fills in the defaults, and fails if a value is out of range. */
bool halite_layout_settle(struct halite_layout *layout, struct halite_error *err);

#endif
