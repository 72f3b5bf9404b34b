/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Reaches a domain's lazy restore without QEMU's monitor, which may be waiting with the guest. */
#ifndef HALITE_VIRT_RESTORE_SOCKET_H
#define HALITE_VIRT_RESTORE_SOCKET_H

#include "halite/virt/connection.h"

/* The domain's QEMU, or 0. It takes the domain's host and, for qemu:///system, root. */
pid_t virt_qemu_pid(virDomain *domain, struct halite_error *err);

/* The "restore" part of query-halite, for as long as the guest needs its image. Else NULL. */
json_object *restore_socket_query(virDomain *domain);

/*
 * If the guest waits for its memory: what query-halite would say. The same, as a failure, if that
 * comes from a bucket and nothing has been fetching it for some seconds. Else NULL.
 */
json_object *restore_socket_query_if_waiting(virDomain *domain);

/* Serves the rest of the restore from another copy of its image. Returns once all is in. */
bool restore_socket_recover(pid_t pid, const char *path, struct halite_error *err);
/* The same for an image that is open. One whose every read is checked need not be verified first.
 */
struct halite_reader;
bool restore_socket_offer(pid_t pid, struct halite_reader *copy, const char *path, bool verifies,
                          struct halite_error *err);

#endif
