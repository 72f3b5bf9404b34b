/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Removes the files of ephemeral clones when they stop. It waits for QEMU's process rather than for
 * libvirt's events, so libvirtd may come and go. One thread makes the calls to libvirt, which can
 * hang.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

#include "halite/ops/history/clone-list.h"
#include "halite/service/work.h"
#include "halite/virt/restore-socket.h"

enum {
    MAX_PAUSE_MS = 5000
};

/* The thread's until it sets `is_done`, and then the main loop's. */
struct check {
    char *path, *uuid;
    int event, outcome;
    struct halite_error err;
    atomic_bool is_done;
};

static GThreadPool *pool;
static GHashTable *checks; /* By UUID. Main loop only. */

/* The thread's. Clones start and stop in batches. */
static virConnect *connection;
static char *connected_uri;

static void disconnect(void)
{
    g_clear_pointer(&connection, virConnectClose);
    g_clear_pointer(&connected_uri, g_free);
}

static int check_clone(const char *path, const char *uuid, struct halite_error *err)
{
    g_autofree char *uri = clone_list_find_uri(path);

    if (!uri) {
        return WORK_DONE;
    }
    if (g_strcmp0(uri, connected_uri) != 0) {
        disconnect();
        if (!(connection = virt_connect(uri, err))) {
            return WORK_FAILED;
        }
        connected_uri = g_steal_pointer(&uri);
    }
    if (!clone_list_settle(connection, uuid)) {
        return WORK_DONE;
    }
    /* libvirt forgets a domain a moment after its QEMU has gone. */
    g_autoptr(virDomain) domain = virt_find(connection, uuid, NULL);
    pid_t pid = domain ? virt_qemu_pid(domain, err) : 0;

    return pid ? work_await_process(pid) : WORK_LATER;
}

static void run_check(void *opaque, G_GNUC_UNUSED void *context)
{
    struct check *check = opaque;
    AUTO_CLOSE int event = check->event;

    check->outcome = check_clone(check->path, check->uuid, &check->err);
    if (!g_thread_pool_unprocessed(pool)) {
        disconnect();
    }
    check->is_done = true;
    eventfd_write(event, 1);
}

/* One call starts a check, and the next takes its outcome. */
static int attend(const char *path, const char *uuid, struct halite_error *err)
{
    if (!pool) {
        pool = g_thread_pool_new(run_check, NULL, 1, false, NULL);
        checks = g_hash_table_new(g_str_hash, g_str_equal);
    }
    struct check *check = g_hash_table_lookup(checks, uuid);

    if (check && !check->is_done) {
        return WORK_LATER;
    }
    if (check) {
        int outcome = check->outcome;

        *err = check->err;
        g_hash_table_remove(checks, uuid);
        g_free(check->path);
        g_free(check->uuid);
        g_free(check);
        return outcome;
    }
    AUTO_CLOSE int event = eventfd(0, EFD_CLOEXEC), copy = fcntl(event, F_DUPFD_CLOEXEC, 0);

    if (copy < 0) {
        halite_error_set_errno(err, errno, "cannot check the clone");
        return WORK_FAILED;
    }
    check = g_new(struct check, 1);
    *check = (struct check){ g_strdup(path), g_strdup(uuid), .event = take_fd(&event) };
    g_hash_table_insert(checks, check->uuid, check);
    g_thread_pool_push(pool, check, NULL);
    return take_fd(&copy);
}

const struct work_kind clone_work = { "clone", clone_list_directory, CLONE_LIST_SUFFIX,
                                      MAX_PAUSE_MS, .attend = attend };
