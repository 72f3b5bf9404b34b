/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds a client's template, by its files or its key. For a worker that is still privileged. */
#ifndef HALITED_TEMPLATE_LOOKUP_H
#define HALITED_TEMPLATE_LOOKUP_H

#include "restore-daemon/halited/template.h"

/*
 * Gives the client on `socket` a connection to the template. The request's listener is ignored. The
 * caller has seen that each of the fds can read its file.
 */
bool template_connect(int socket, struct template_request request, struct halite_error *err);

/* Gives the client the files that the catalogue has on record for a key (host/template-key.h). */
bool template_send_files(int socket, const struct halite_id *key, struct halite_error *err);

#endif
