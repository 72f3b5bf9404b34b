/*
 * What QEMU asks of halited outside a restore
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/memory.h"
#include "qemu/main-loop.h"
#include "system/kvm.h"
#include "daemon.h"
#include "error.h"

static int old_pidfd = -1;

struct halite_daemon qemu_halite_daemon_get(const Halite *h)
{
    return (struct halite_daemon) {
        .socket_path = h->daemon,
        .timeout_ms = h->daemon_timeout_ms,
        .wants_uffd_holder = kvm_enabled(),
    };
}

bool qemu_halite_daemon_answers(const Halite *h)
{
    struct halite_daemon daemon = qemu_halite_daemon_get(h);
    struct halite_error ignored;
    struct halite_client *client = halite_client_connect(&daemon, -1, &ignored);
    bool answers = client;

    halite_client_free(client);
    return answers;
}

int qemu_halite_daemon_new_uffd(const Halite *h, Error **errp)
{
    struct halite_daemon daemon = qemu_halite_daemon_get(h);
    struct halite_error err;
    int uffd = halite_client_new_uffd(&daemon, NULL, &err);

    if (uffd < 0) {
        qemu_halite_propagate(errp, &err);
    }
    return uffd;
}

static void old_worker_gone(void *opaque)
{
    qemu_set_fd_handler(old_pidfd, NULL, NULL, NULL);
    close(old_pidfd);
    old_pidfd = -1;
    ram_block_discard_disable(false);
}

void qemu_halite_daemon_watch_old_worker(int pidfd)
{
    assert(old_pidfd < 0);
    if (pidfd >= 0) {
        old_pidfd = pidfd;
        ram_block_discard_disable(true);
        qemu_set_fd_handler(pidfd, old_worker_gone, NULL, NULL);
    }
}

bool qemu_halite_daemon_has_old_worker(void)
{
    GPollFD fd = { .fd = old_pidfd, .events = G_IO_IN };

    if (old_pidfd >= 0 && g_poll(&fd, 1, 0) > 0) {
        old_worker_gone(NULL);
    }
    return old_pidfd >= 0;
}
