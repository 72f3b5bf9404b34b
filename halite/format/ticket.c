/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/format/ticket.h"

#include "halite/base/bytes.h"

#define TICKET_VERSION 1u
#define FLAG_SHARES 1u
#define FLAG_HAS_KEY 2u

enum {
    AT_VERSION = HALITE_MAGIC_BYTES,
    AT_FLAGS = 12,
    AT_ID = 16,
    AT_KEY = 32,
};

size_t halite_ticket_encode(const struct halite_ticket *ticket,
                            uint8_t raw[static HALITE_TICKET_BYTES])
{
    static const uint8_t magic[HALITE_MAGIC_BYTES] = HALITE_TICKET_MAGIC;

    memcpy(raw, magic, sizeof(magic));
    store_le32(raw + AT_VERSION, TICKET_VERSION);
    store_le32(raw + AT_FLAGS,
               (ticket->shares ? FLAG_SHARES : 0) | (ticket->has_key ? FLAG_HAS_KEY : 0));
    memcpy(raw + AT_ID, ticket->id, sizeof(ticket->id));
    memcpy(raw + AT_KEY, &ticket->key, sizeof(ticket->key));
    return ticket->has_key ? HALITE_TICKET_BYTES : HALITE_TICKET_MIN_BYTES;
}

bool halite_ticket_decode(const uint8_t *raw, size_t length, struct halite_ticket *ticket,
                          struct halite_error *err)
{
    if (length < HALITE_TICKET_MIN_BYTES ||
        memcmp(raw, HALITE_TICKET_MAGIC, HALITE_MAGIC_BYTES) != 0) {
        return halite_fail(err, HALITE_FOREIGN, "this is not a clone's ticket");
    }
    if (load_le32(raw + AT_VERSION) != TICKET_VERSION) {
        return halite_fail(err, HALITE_UNSUPPORTED,
                           "the clone's ticket is of version %u; use the QEMU that came with the "
                           "halite command",
                           load_le32(raw + AT_VERSION));
    }
    ticket->shares = load_le32(raw + AT_FLAGS) & FLAG_SHARES;
    memcpy(ticket->id, raw + AT_ID, sizeof(ticket->id));
    ticket->has_key = load_le32(raw + AT_FLAGS) & FLAG_HAS_KEY && length >= HALITE_TICKET_BYTES;
    if (ticket->has_key) {
        memcpy(&ticket->key, raw + AT_KEY, sizeof(ticket->key));
    }
    return true;
}
