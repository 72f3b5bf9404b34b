/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/idle.h"

#include "halite/job/interrupt.h"
#include "halite/virt/definition.h"
#include "halite/virt/monitor.h"
#include "halite/virt/restore-socket.h"

/* QEMU sends no event when huge pages are back, and none at all while its monitor is stuck. */
enum {
    POLL_MS = 50
};

static bool fail_restore(virDomain *domain, const char *what, struct halite_error *err)
{
    return halite_fail(err, HALITE_CORRUPT, "'%s' %s; 'halite status' gives the cause",
                       virDomainGetName(domain), what);
}

bool monitor_await_idle(virDomain *domain, struct halite_error *err)
{
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);

    if (!live || !definition_has_halite(live)) {
        return live;
    }
    for (int wait_ms = 0; interrupt_wait(-1, wait_ms, err); wait_ms = POLL_MS) {
        g_autoptr(json_object) info = restore_socket_query_if_waiting(domain)
                                          ?: monitor_call(domain, "query-halite", NULL, -1, err);
        json_object *restore = json_object_object_get(info, "restore");

        if (!info) {
            return !virt_is_active(domain) && fail_restore(domain, "has stopped", err);
        }
        /* A lost block is tried again for ever, which a script would sit out unawares. */
        if (json_is(restore, "status", "failed") || json_count(restore, "lost-blocks")) {
            return fail_restore(domain, "cannot read all of its memory from its image", err);
        }
        if (!json_is(restore, "status", "active") && !json_flag(info, "collapsing") &&
            !json_is(json_object_object_get(info, "save"), "status", "active")) {
            return true;
        }
    }
    return false;
}
