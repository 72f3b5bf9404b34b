/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Finds pages that share much of their contents without being equal, as a file's cache does with a
 * database's buffers. Side by side in one unit, the second takes almost no space or time.
 */
#ifndef HALITE_SIMILAR_H
#define HALITE_SIMILAR_H

#include <stdint.h>

#include "halite/base/error.h"

/*
 * Not 0. Two pages have the same one about as often as the share of their contents that they have
 * in common, even if that is shifted by some words. It can only affect order.
 */
uint32_t halite_page_signature(const uint8_t *bytes);

/* Remembers where signatures were first seen; nearly all, up to `count`. For free(). */
struct halite_sightings;
struct halite_sightings *halite_sightings_new(uint32_t count, struct halite_error *err);

/* The place at which the signature was first seen. If that is now, `place`. */
uint32_t halite_sightings_meet(struct halite_sightings *sightings, uint32_t signature,
                               uint32_t place);

#endif
