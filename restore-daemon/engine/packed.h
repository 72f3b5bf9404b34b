/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Memory for the records of blocks that are still packed. It is laid out as the image is, so that
 * records share pages, and a page goes back to the host with the last record in it. For one thread.
 */
#ifndef HALITE_PACKED_H
#define HALITE_PACKED_H

#include "halite/read/reader.h"

/* Borrows `info`. It takes no memory until a record is put in it. */
struct halite_packed;
struct halite_packed *halite_packed_new(const struct halite_image_info *info,
                                        struct halite_error *err);
void halite_packed_free(struct halite_packed *packed);

/* A block is put once and dropped once. In between, any thread may read its record. */
void halite_packed_put(struct halite_packed *packed, uint32_t block, const uint8_t *record);
const uint8_t *halite_packed_record(const struct halite_packed *packed, uint32_t block);
void halite_packed_drop(struct halite_packed *packed, uint32_t block);

uint64_t halite_packed_page_count(const struct halite_packed *packed);

/* Guests that stay packed may outnumber those that the host could hold unpacked. */
bool halite_packed_has_room_to_unpack(uint64_t bytes, struct halite_error *err);

#endif
