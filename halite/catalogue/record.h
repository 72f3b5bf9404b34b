/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* catalogue.json: text in, structs out, and back. */
#ifndef HALITE_CATALOGUE_RECORD_H
#define HALITE_CATALOGUE_RECORD_H

#include "halite/catalogue/entries.h"

char *halite_catalogue_encode(const struct halite_catalogue *catalogue);

/* Fills in an empty catalogue. */
bool halite_catalogue_decode(struct halite_catalogue *catalogue, const char *text,
                             struct halite_error *err);

#endif
