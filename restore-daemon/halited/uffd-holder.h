/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * A process that holds a guest's userfaultfd, in case QEMU dies with RAM registered.
 *
 * KVM takes faults in kernel workers, which outlive QEMU. Before Linux 6.15 (commit fe4cdc2c4e24),
 * the last close of a userfaultfd waits for a lock that such a worker holds while it retries its
 * fault, for ever. So the holder's close is the last, and it unregisters RAM first.
 */
#ifndef HALITED_UFFD_HOLDER_H
#define HALITED_UFFD_HOLDER_H

#include "restore-daemon/common/protocol.h"
#include "restore-daemon/halited/sandbox.h"

/* For a privileged process with one thread. The holder lasts until the client hangs up or dies. */
bool uffd_holder_start(int socket, int uffd, const struct halite_message *request,
                       struct identity identity, struct halite_error *err);

#endif
