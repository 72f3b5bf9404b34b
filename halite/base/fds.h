/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Unix sockets, and packets that carry fds over those of the type SOCK_SEQPACKET. */
#ifndef HALITE_FDS_H
#define HALITE_FDS_H

#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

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

struct halite_address {
    struct sockaddr_un un;
    socklen_t length;
};

/* A name in the abstract namespace. Any process can take it, so a client has to check its peer. */
struct halite_address halite_abstract_address(const char *format, ...) HALITE_PRINTF(1);
bool halite_socket_address(const char *path, struct halite_address *address,
                           struct halite_error *err);

/* These return a socket that closes on exec, or -1 with errno set. `type` may have flags. */
int halite_socket_listen(struct halite_address address, int type);
int halite_socket_connect(struct halite_address address, int type);

/* Who made the other end. If that cannot be told, the pid is 0 and the ids are nobody's: -1. */
struct ucred halite_socket_peer(int socket);

#endif
