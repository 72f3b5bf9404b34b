/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Where a host's halited and its catalogue are to be found. */
#ifndef HALITE_DAEMON_H
#define HALITE_DAEMON_H

#define HALITE_DEFAULT_SOCKET "/run/halite/halited.sock"
#define HALITE_DEFAULT_ROOT "/var/lib/halite"

#endif
