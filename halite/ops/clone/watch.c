/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* It waits for QEMU's processes rather than for libvirt's events, so libvirtd may come and go. */
#include "halite/ops/clone/watch.h"

#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>

#include "halite/ops/history/clone-list.h"
#include "halite/virt/restore-socket.h"

enum {
    /* libvirt forgets a domain a moment after its QEMU has gone. */
    RETRY_MS = 100,
    NO_LIBVIRT_RETRY_MS = 1000,
    /* After which the next 'halite clone' has to do it. */
    NO_LIBVIRT_TRIES = 3600,
};

static void detach(G_GNUC_UNUSED void *opaque)
{
    sigset_t none;

    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setsid();
}

bool watch_spawn(virConnect *connection, const GPtrArray *uuids, struct halite_error *err)
{
    g_autoptr(GError) error = NULL;
    g_autofree char *program = g_file_read_link("/proc/self/exe", &error);
    g_autofree char *uri = virConnectGetURI(connection);
    g_autoptr(GStrvBuilder) builder = g_strv_builder_new();

    g_strv_builder_add_many(builder, program, "clone", "--connect", uri, "--watch", NULL);
    for (guint i = 0; i < uuids->len; i++) {
        g_strv_builder_add(builder, uuids->pdata[i]);
    }
    g_auto(GStrv) argv = g_strv_builder_end(builder);

    return (program &&
            g_spawn_async("/", argv, NULL, G_SPAWN_STDOUT_TO_DEV_NULL | G_SPAWN_STDERR_TO_DEV_NULL,
                          detach, NULL, NULL, &error)) ||
           halite_fail(err, HALITE_IO, "cannot start the process that clears up after clones: %s",
                       error->message);
}

/* A pidfd of the domain's QEMU, or -1 if that is not running. */
static int open_qemu(virConnect *connection, const char *uuid)
{
    g_autoptr(virDomain) domain = virDomainLookupByUUIDString(connection, uuid);
    struct halite_error ignored;
    pid_t pid = domain ? virt_qemu_pid(domain, &ignored) : 0;
    AUTO_CLOSE int fd = pid ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;

    return fd >= 0 && poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 0) == 0 ? take_fd(&fd) : -1;
}

/* Looks at each that has no running QEMU, and drops those that are settled. */
static bool look(const char *uri, GPtrArray *uuids, struct pollfd *fds, int *timeout_ms,
                 struct halite_error *err)
{
    g_autoptr(virConnect) connection = virt_connect(uri, err);

    *timeout_ms = connection ? -1 : NO_LIBVIRT_RETRY_MS;
    for (guint i = uuids->len; i-- > 0;) {
        if (fds[i].revents) {
            close_fd(&fds[i].fd);
        }
        if (!connection || fds[i].fd >= 0) {
            continue;
        }
        if (!clone_list_settle(connection, uuids->pdata[i])) {
            fds[i] = fds[uuids->len - 1];
            g_ptr_array_remove_index_fast(uuids, i);
        } else if ((fds[i].fd = open_qemu(connection, uuids->pdata[i])) < 0) {
            *timeout_ms = RETRY_MS;
        }
    }
    return connection;
}

bool watch_run(const char *uri, char **uuids, struct halite_error *err)
{
    g_autoptr(GPtrArray) left = g_ptr_array_new();
    g_autofree struct pollfd *fds = g_new(struct pollfd, g_strv_length(uuids));
    int timeout_ms = 0;

    for (; *uuids; uuids++) {
        if (!g_uuid_string_is_valid(*uuids)) {
            return halite_fail(err, HALITE_INVALID, "--watch takes UUIDs, and '%s' is none",
                               *uuids);
        }
        fds[left->len] = (struct pollfd){ -1, POLLIN, 0 };
        g_ptr_array_add(left, *uuids);
    }
    for (unsigned failures = 0; left->len;) {
        poll(fds, left->len, timeout_ms);
        failures = look(uri, left, fds, &timeout_ms, err) ? 0 : failures + 1;
        if (failures == NO_LIBVIRT_TRIES) {
            return false;
        }
    }
    return true;
}
