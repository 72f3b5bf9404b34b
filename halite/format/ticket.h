/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A ticket stands where QEMU expects an image, and is exchanged for one (read/fd-server.h). libvirt
 * restores a file only as the domain that its header names, so each clone has a file of its own:
 * a header and a ticket. It is good only while its fd server runs. docs/internals/fd-server.md has
 * the layout.
 */
#ifndef HALITE_TICKET_H
#define HALITE_TICKET_H

#include "halite/format/record.h"

#define HALITE_TICKET_MAGIC "\x89HALTKT\n" /* As long as an image's. */
#define HALITE_TICKET_BYTES 48
#define HALITE_TICKET_MIN_BYTES 32 /* Without a key. */

struct halite_ticket {
    uint8_t id[HALITE_IMAGE_ID_BYTES]; /* Random. */
    bool shares;                       /* The guest is to share its memory with other clones. */
    bool has_key; /* The template is kept for as long as the clone is, and has this key. */
    struct halite_id key;
};

/* Returns its length. */
size_t halite_ticket_encode(const struct halite_ticket *ticket,
                            uint8_t raw[static HALITE_TICKET_BYTES]);
bool halite_ticket_decode(const uint8_t *raw, size_t length, struct halite_ticket *ticket,
                          struct halite_error *err);

#endif
