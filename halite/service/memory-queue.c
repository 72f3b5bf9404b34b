/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/service/memory-queue.h"

#include "halite/text/sizes.h"

#define HOST_RESERVE_BYTES (128 * MIB)

static GMutex mutex;
static GQueue tickets;

bool memory_queue_admit(struct memory_ticket *ticket, uint64_t bytes, uint64_t available,
                        struct halite_error *err)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&mutex);
    uint64_t promised = HOST_RESERVE_BYTES;
    bool is_ahead = true;

    ticket->bytes = bytes;
    if (!g_queue_find(&tickets, ticket)) {
        g_queue_push_tail(&tickets, ticket);
    }
    /* One that would not fit even by itself does not hold up the smaller ones behind it. */
    for (const GList *link = tickets.head; link; link = link->next) {
        const struct memory_ticket *other = link->data;

        is_ahead &= other != ticket;
        if (other->is_admitted || (is_ahead && other->bytes + HOST_RESERVE_BYTES <= available)) {
            promised += other->bytes;
        }
    }
    ticket->is_admitted |= promised + bytes <= available;
    return ticket->is_admitted ||
           halite_fail(err, HALITE_IO,
                       "the host does not have %s of memory free for it; park or stop other guests",
                       format_size(bytes).text);
}

void memory_queue_leave(struct memory_ticket *ticket)
{
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&mutex);

    g_queue_remove(&tickets, ticket);
    ticket->is_admitted = false;
}
