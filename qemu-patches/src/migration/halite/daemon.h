/*
 * What QEMU asks of halited outside a restore
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QEMU_MIGRATION_HALITE_DAEMON_H
#define QEMU_MIGRATION_HALITE_DAEMON_H

#include "object.h"

#include <restore-daemon/client/client.h>

struct halite_daemon qemu_halite_daemon_get(const Halite *h);
bool qemu_halite_daemon_answers(const Halite *h);

/* Returns a userfaultfd, with the daemon's help if it takes that; or -1. */
int qemu_halite_daemon_new_uffd(const Halite *h, Error **errp);

/*
 * A worker that was given up on can write to RAM until it has gone.  Keep
 * discarding disabled, as it must be already, until then.  Takes @pidfd,
 * which is -1 if there is no such worker.
 */
void qemu_halite_daemon_watch_old_worker(int pidfd);
bool qemu_halite_daemon_has_old_worker(void);

#endif
