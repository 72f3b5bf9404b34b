/* SPDX-License-Identifier: LGPL-2.1-or-later */
/* Callbacks run on one thread, which lasts as long as the process, and only count up an eventfd. */
#include "halite/virt/events.h"

#include <libvirt/libvirt-qemu.h>
#include <poll.h>

#include "halite/job/interrupt.h"

enum {
    LONGEST_WAIT_MS = 1000
};

/* By bit of enum virt_event. */
static const int event_ids[] = { VIR_DOMAIN_EVENT_ID_LIFECYCLE, VIR_DOMAIN_EVENT_ID_BLOCK_JOB_2,
                                 VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
                                 VIR_DOMAIN_EVENT_ID_AGENT_LIFECYCLE };

/* Counted, since libvirt may run a callback just after it has been taken off. */
struct virt_watch {
    virConnect *connection;
    int fd;
    int callbacks[G_N_ELEMENTS(event_ids)], monitor_callback; /* Or -1. */
};

static void *take_events(G_GNUC_UNUSED void *opaque)
{
    while (virEventRunDefaultImpl() == 0) {
    }
    return NULL;
}

void virt_events_start(void)
{
    static gsize has_started;

    if (g_once_init_enter(&has_started)) {
        if (virInitialize() == 0 && virEventRegisterDefaultImpl() == 0) {
            g_thread_unref(g_thread_new("libvirt-events", take_events, NULL));
        }
        g_once_init_leave(&has_started, 1);
    }
}

#define CALLBACK(name, ...)                                                                        \
    static void name(G_GNUC_UNUSED virConnect *connection, G_GNUC_UNUSED virDomain *domain,        \
                     __VA_ARGS__, void *watch)                                                     \
    {                                                                                              \
        halite_event_signal(((struct virt_watch *)watch)->fd);                                     \
    }

CALLBACK(on_state, G_GNUC_UNUSED int state, G_GNUC_UNUSED int reason)
CALLBACK(on_block_job, G_GNUC_UNUSED const char *disk, G_GNUC_UNUSED int type,
         G_GNUC_UNUSED int status)
CALLBACK(on_device, G_GNUC_UNUSED const char *alias)
CALLBACK(on_monitor, G_GNUC_UNUSED const char *event, G_GNUC_UNUSED long long seconds,
         G_GNUC_UNUSED unsigned micros, G_GNUC_UNUSED const char *details)

static void clear(void *watch)
{
    close(((struct virt_watch *)watch)->fd);
}

static void release(void *watch)
{
    g_atomic_rc_box_release_full(watch, clear);
}

/* A callback that was refused keeps no reference. */
static int keep(struct virt_watch *watch, int callback)
{
    if (callback >= 0) {
        g_atomic_rc_box_acquire(watch);
    }
    return callback;
}

struct virt_watch *virt_watch_new(virConnect *connection, virDomain *domain, unsigned events)
{
    const virConnectDomainEventGenericCallback handlers[] = {
        VIR_DOMAIN_EVENT_CALLBACK(on_state), VIR_DOMAIN_EVENT_CALLBACK(on_block_job),
        VIR_DOMAIN_EVENT_CALLBACK(on_device), VIR_DOMAIN_EVENT_CALLBACK(on_state)
    };
    struct virt_watch *watch = g_atomic_rc_box_new0(struct virt_watch);

    virConnectRef(connection);
    watch->connection = connection;
    watch->fd = halite_event_new(IGNORE_ERROR);
    for (unsigned i = 0; i < G_N_ELEMENTS(event_ids); i++) {
        watch->callbacks[i] =
            events & 1u << i
                ? keep(watch, virConnectDomainEventRegisterAny(connection, domain, event_ids[i],
                                                               handlers[i], watch, release))
                : -1;
    }
    watch->monitor_callback =
        events & VIRT_HALITE
            ? keep(watch, virConnectDomainQemuMonitorEventRegister(
                              connection, domain, "^HALITE_", on_monitor, watch, release,
                              VIR_CONNECT_DOMAIN_QEMU_MONITOR_EVENT_REGISTER_REGEX))
            : -1;
    return watch;
}

void virt_watch_free(struct virt_watch *watch)
{
    if (!watch) {
        return;
    }
    for (unsigned i = 0; i < G_N_ELEMENTS(event_ids); i++) {
        if (watch->callbacks[i] >= 0) {
            virConnectDomainEventDeregisterAny(watch->connection, watch->callbacks[i]);
        }
    }
    if (watch->monitor_callback >= 0) {
        virConnectDomainQemuMonitorEventDeregister(watch->connection, watch->monitor_callback);
    }
    virConnectClose(watch->connection);
    release(watch);
}

bool virt_watch_wait(struct virt_watch *watch, struct halite_error *err)
{
    if (!err) {
        poll(&(struct pollfd){ watch->fd, POLLIN, 0 }, 1, LONGEST_WAIT_MS);
    } else if (!interrupt_wait(watch->fd, LONGEST_WAIT_MS, err)) {
        return false;
    }
    halite_event_clear(watch->fd);
    return true;
}
