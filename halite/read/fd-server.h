/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * How a QEMU that may open no file gets the ancestors of the image that it was given. Whoever
 * starts the restore listens on an abstract socket named after the image, and hands their fds to
 * any process that shows an fd with which it can read that very file, or a memfd that holds the
 * whole image, as one does that was given it through a pipe. The protocol is in
 * docs/internals/fd-server.md.
 */
#ifndef HALITE_READ_FD_SERVER_H
#define HALITE_READ_FD_SERVER_H

#include "halite/base/fds.h"
#include "halite/format/ticket.h"
#include "halite/read/reader.h"

/*
 * Serves from a thread until it is freed. The reader has its ancestors attached, and neither it nor
 * the fd is kept. For an image without ancestors it does nothing.
 */
struct halite_fd_server;
struct halite_fd_server *halite_fd_server_start(int image_fd, const struct halite_reader *reader,
                                                struct halite_error *err);
void halite_fd_server_free(struct halite_fd_server *server);
DEFINE_AUTO(halite_fd_server)

/* The other end: gets the reader's ancestors, if it has any, and attaches them. */
bool halite_fd_server_get_ancestors(int image_fd, struct halite_reader *reader,
                                    struct halite_error *err);

/*
 * The same for an image itself, which goes to whoever can read the file of a ticket. The fd's
 * position is where the image starts. The second returns it, or -1.
 */
struct halite_fd_server *halite_fd_server_start_for_ticket(int ticket_fd,
                                                           const struct halite_ticket *ticket,
                                                           int image_fd, struct halite_error *err);
int halite_fd_server_get_image(int ticket_fd, const struct halite_ticket *ticket,
                               struct halite_error *err);

/* An ancestor travels as an fd whose position is where its image starts. These are borrowed. */
void halite_ancestors_to_fds(const struct halite_reader *reader, struct halite_fds *fds);

struct halite_sources {
    struct halite_source *items[HALITE_MAX_FDS];
    size_t count;
};

/* Appends a source for each of the fds from `first` on. Clear them even on failure. */
bool halite_sources_from_fds(struct halite_sources *sources, const struct halite_fds *fds,
                             unsigned first, uint32_t retry_ms, struct halite_error *err);
void halite_sources_clear(struct halite_sources *sources);
#define HALITE_AUTO_SOURCES __attribute__((cleanup(halite_sources_clear))) struct halite_sources

#endif
