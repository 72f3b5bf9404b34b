/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * An image that another process on this host reads for us, range by range, over a stream socket.
 * It needs no access to any file, which a confined QEMU would be denied.
 */
#ifndef HALITE_SOURCE_PEER_H
#define HALITE_SOURCE_PEER_H

#include "halite/read/source.h"

/* Takes the socket, which must be blocking, even on failure. The peer's bytes are not trusted. */
struct halite_source *halite_source_from_peer(int socket, uint64_t bytes, uint32_t retry_ms,
                                              struct halite_error *err);

/* Stands in while there is none: every read fails, as on storage that may come back. */
struct halite_source *halite_source_from_no_peer(struct halite_error *err);

/* Tells the peer that nothing more is needed. */
void halite_source_release_peer(struct halite_source *source);

/* The other end: answers from `source` until it is released. Fails if it is hung up on instead. */
bool halite_source_serve(struct halite_source *source, int socket, struct halite_error *err);

#endif
