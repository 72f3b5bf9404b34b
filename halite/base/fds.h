/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Packets that carry fds, over a SOCK_SEQPACKET Unix socket. */
#ifndef HALITE_FDS_H
#define HALITE_FDS_H

#include <stddef.h>

#include "halite/base/error.h"

#define HALITE_MAX_FDS 20u

/* Fds that come with a packet. */
struct halite_fds {
    int fds[HALITE_MAX_FDS];
    unsigned count;
};

/* Closes those that have not been taken, that is, set to -1. */
void halite_fds_clear(struct halite_fds *fds);
#define HALITE_AUTO_FDS __attribute__((cleanup(halite_fds_clear))) struct halite_fds

/*
 * These two wait for at most `timeout_ms`, then fail with ETIMEDOUT. `fds` may be NULL. *length is
 * the room there is, and then what came, or 0 if that did not fit.
 */
bool halite_packet_send(int socket, const void *bytes, size_t length, const struct halite_fds *fds,
                        int timeout_ms, struct halite_error *err);
bool halite_packet_receive(int socket, void *bytes, size_t *length, struct halite_fds *fds,
                           int timeout_ms, struct halite_error *err);

#endif
