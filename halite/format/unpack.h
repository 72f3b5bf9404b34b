/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Decompresses the units of blocks, and hands their pages to an installer. */
#ifndef HALITE_UNPACK_H
#define HALITE_UNPACK_H

#include "halite/format/block.h"
#include "halite/guest/installer.h"

/* For one thread at a time. */
struct halite_unpacker;
struct halite_unpacker *halite_unpacker_new(struct halite_error *err);
void halite_unpacker_free(struct halite_unpacker *unpacker);
DEFINE_AUTO(halite_unpacker)

/* The unit's pages, valid until the unpacker is used again or the payload goes away. */
const uint8_t *halite_unpacker_expand(struct halite_unpacker *unpacker,
                                      const struct halite_block *block,
                                      const struct halite_unit *unit, struct halite_error *err);

/* All its units, into room for their pages by slot. */
bool halite_unpacker_expand_into(struct halite_unpacker *unpacker, const struct halite_block *block,
                                 uint8_t *pages, struct halite_error *err);

/* Gives the installer the unit's pages that are not hidden, from `bytes`, and their copies. */
bool halite_unit_deliver(const struct halite_block *block, const struct halite_unit *unit,
                         const uint8_t *bytes, const struct halite_installer *installer,
                         struct halite_error *err);

/* Expands and delivers every unit. */
bool halite_unpacker_run(struct halite_unpacker *unpacker, const struct halite_block *block,
                         const struct halite_installer *installer, struct halite_error *err);

#endif
