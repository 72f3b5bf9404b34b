/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Finds the template of a client's files, or starts it. For a worker that is still privileged. */
#ifndef HALITED_TEMPLATE_LOOKUP_H
#define HALITED_TEMPLATE_LOOKUP_H

#include "restore-daemon/halited/template.h"

/*
 * Gives the client on `socket` a connection to the template. The request's listener is ignored. The
 * caller has seen that each of the fds can read its file.
 */
bool template_connect(int socket, struct template_request request, struct halite_error *err);

#endif
