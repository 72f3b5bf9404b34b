/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Transparent huge pages. A frame is an aligned 2 MiB, whatever backs it. */
#ifndef HALITE_HUGE_H
#define HALITE_HUGE_H

#include "halite/host/ram.h"

/* By the host's administrator, and for this process. */
bool halite_huge_pages_are_allowed(void);

/* Frames of zeros, which get a huge page when first written. No core dump or child sees them. */
uint8_t *halite_frames_map(size_t bytes, struct halite_error *err);
void halite_frames_unmap(uint8_t *frames, size_t bytes);

/* How many pages may be held twice for a while, so that their frames stay whole. */
uint32_t halite_frames_allowance(const struct halite_machine *machine);

/* Frees pages at once, even if that splits a huge page. */
void halite_frame_drop_part(uint8_t *pages, size_t bytes);

#endif
