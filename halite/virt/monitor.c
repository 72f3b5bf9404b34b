/* SPDX-License-Identifier: LGPL-2.1-or-later */
#include "halite/virt/monitor.h"

#include <libvirt/libvirt-qemu.h>

#include "halite/job/interrupt.h"
#include "halite/virt/definition.h"
#include "halite/virt/disks.h"
#include "halite/virt/events.h"
#include "halite/virt/restore-socket.h"

bool monitor_require_halite(virDomain *domain, struct halite_error *err)
{
    const char *name = virDomainGetName(domain);
    g_autoptr(xmlDoc) live = xml_of_domain(domain, 0, err);

    if (!live) {
        return false;
    }
    if (!virt_is_active(domain)) {
        return halite_fail(
            err, HALITE_INVALID,
            "'%s' is shut off; use 'virsh start', or 'virsh restore' if it was saved to a file",
            name);
    }
    if (definition_has_halite(live)) {
        return true;
    }
    g_autoptr(xmlDoc) next = xml_of_domain(domain, VIR_DOMAIN_XML_INACTIVE, err);

    return next &&
           halite_fail(err, HALITE_INVALID,
                       "'%s' was started without Halite; %sshut it down and start it again", name,
                       definition_has_halite(next) ? "" : "run 'halite enable', then ");
}

json_object *monitor_call(virDomain *domain, const char *command, json_object *arguments, int fd,
                          struct halite_error *err)
{
    g_autoptr(json_object) request = json_pair("execute", json_object_new_string(command));
    g_autofree char *text = NULL;

    if (arguments) {
        json_object_object_add(request, "arguments", arguments);
    }
    const char *line = json_object_to_json_string(request);
    /* Only a local connection can carry the second form. */
    int result =
        fd < 0 ? virDomainQemuMonitorCommand(domain, line, &text, 0)
               : virDomainQemuMonitorCommandWithFiles(domain, line, 1, &fd, NULL, NULL, &text, 0);

    if (result < 0) {
        return virt_fail_null(err, "cannot send %s to QEMU", command);
    }
    g_autoptr(json_object) reply = json_tokener_parse(text);
    json_object *value = json_object_object_get(reply, "return");
    json_object *error = json_object_object_get(reply, "error");

    if (!value && (json_is(error, "class", "CommandNotFound") ||
                   g_str_has_suffix(json_text(error, "desc"), "' is unexpected"))) {
        halite_error_set(err, HALITE_UNSUPPORTED,
                         "'%s' runs in a QEMU from before Halite was upgraded; save and restore it "
                         "('virsh managedsave', then 'virsh start'), and try again",
                         virDomainGetName(domain));
    } else if (!value) {
        halite_error_set(err, HALITE_IO, "QEMU refuses %s: %s", command, json_text(error, "desc"));
    }
    return json_object_get(value);
}

bool monitor_run(virDomain *domain, const char *command, json_object *arguments, int fd,
                 struct halite_error *err)
{
    g_autoptr(json_object) result = monitor_call(domain, command, arguments, fd, err);

    return result;
}

json_object *monitor_query_save(virDomain *domain, struct halite_error *err)
{
    g_autoptr(json_object) info = monitor_call(domain, "query-halite", NULL, -1, err);
    json_object *value = json_object_object_get(info, "save");

    if (info && !value) {
        halite_error_set(err, HALITE_UNSUPPORTED, "query-halite says nothing of the save");
    }
    return json_object_get(value);
}

/* Returns the figures of the save once it is no longer active. */
static json_object *await_end(virDomain *domain, bool is_interruptible, struct halite_error *err)
{
    AUTO(virt_watch) *watch =
        virt_watch_new(virDomainGetConnect(domain), domain, VIRT_HALITE | VIRT_LIFECYCLE);

    do {
        g_autoptr(json_object) save = monitor_query_save(domain, err);

        if (!json_is(save, "status", "active")) {
            return g_steal_pointer(&save);
        }
    } while (virt_watch_wait(watch, is_interruptible ? err : NULL));
    return NULL;
}

void monitor_cancel_save(virDomain *domain)
{
    if (monitor_run(domain, "halite-cancel", NULL, -1, IGNORE_ERROR)) {
        json_object_put(await_end(domain, false, IGNORE_ERROR));
    }
}

json_object *monitor_await_save(virDomain *domain, struct halite_error *err)
{
    g_autoptr(json_object) save = await_end(domain, true, err);

    if (json_is(save, "status", "completed")) {
        return g_steal_pointer(&save);
    }
    if (save) {
        halite_error_set(err, HALITE_IO, "QEMU could not finish: %s", json_text(save, "cause"));
    } else if (err->code == HALITE_CANCELLED) {
        monitor_cancel_save(domain);
    }
    return NULL;
}

json_object *monitor_trace(virDomain *domain, uint32_t trace_ms, struct halite_error *err)
{
    json_object *arguments = json_pair("trace-ms", json_object_new_int64(trace_ms));

    if (!monitor_run(domain, "halite-trace", arguments, -1, err)) {
        return NULL;
    }
    return monitor_await_save(domain, err);
}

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
            return disks_await_fetch(domain, err);
        }
    }
    return false;
}
