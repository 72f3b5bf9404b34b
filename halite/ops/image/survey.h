/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * What `halite inspect` finds out about an image, as members of a JSON object. halite-inspect(1)
 * has the schema: members may be added, never changed.
 */
#ifndef HALITE_OPS_IMAGE_SURVEY_H
#define HALITE_OPS_IMAGE_SURVEY_H

#include "halite/ops/transfer/operand.h"

/* It starts with "domain", "uuid" and "checkpoint". */
json_object *survey_new(const struct operand *operand);

bool survey_add_summary(json_object *survey, const struct image_file *image,
                        struct halite_error *err);
/* The block that holds a guest-physical address. */
bool survey_add_address(json_object *survey, struct halite_reader *reader, uint64_t address,
                        struct halite_error *err);
/* What a restore with no read-ahead would read for a trace file. */
bool survey_add_trace(json_object *survey, struct halite_reader *reader, const char *path,
                      struct halite_error *err);

/* One locality block: what the index says of it; and its pages, for which its record is read. */
void survey_add_block(json_object *object, const struct halite_reader *reader, uint32_t number);
bool survey_add_pages(json_object *object, struct halite_reader *reader, uint32_t number,
                      struct halite_error *err);

#endif
