/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * Removes the files of ephemeral clones when they stop. It waits for QEMU's process rather than for
 * libvirt's events, so libvirtd may come and go.
 */
#include "halite/ops/history/clone-list.h"
#include "halite/service/work.h"
#include "halite/virt/restore-socket.h"

enum {
    MAX_PAUSE_MS = 5000
};

/* Clones start and stop in batches. */
static virConnect *connection;
static char *connected_uri;

static void disconnect(void)
{
    g_clear_pointer(&connection, virConnectClose);
    g_clear_pointer(&connected_uri, g_free);
}

static int attend(const char *path, const char *uuid, struct halite_error *err)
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
    g_autoptr(virDomain) domain = virDomainLookupByUUIDString(connection, uuid);
    pid_t pid = domain ? virt_qemu_pid(domain, err) : 0;

    return pid ? work_await_process(pid) : WORK_LATER;
}

const struct work_kind clone_work = {
    "clone", clone_list_directory, CLONE_LIST_SUFFIX, MAX_PAUSE_MS, attend, .rest = disconnect
};
